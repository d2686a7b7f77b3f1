"""Which rows name which stored objects.

A writer first holds an object with an ownerless row, then writes it, then gives the row an owner. Letting go takes the
owner away again, and the collector removes an object with its last row. A crash at any point therefore leaves neither
a listed file without its object nor an object that is never removed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from sqlalchemy import Select, delete, select, update
from sqlalchemy.orm import Session

from service.schemas import File
from service.state.database import Database, lock_name, now
from service.state.store import Store, sha256_of
from service.state.tables import FileRow, new_id

HOLD_SECONDS = 24 * 3600


class Files:
    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    def hold(self, files: Collection[File]) -> list[str]:
        """Keep the collector away from objects that are about to be written. Returns the ids for `adopt`."""
        rows = [FileRow(id=new_id(), **file.model_dump()) for file in files]
        if rows:
            with self._database.write() as db:
                for row in sorted(rows, key=lambda row: row.sha256):
                    lock_name(db, row.sha256)
                    row.expires_at = now(db) + HOLD_SECONDS
                db.add_all(rows)
        return [row.id for row in rows]

    def fetch(self, owner_id: str, folder: Path) -> list[Path]:
        """Put a copy of each of an owner's files under `folder`."""
        with self._database.read() as db:
            files = files_of(db, [owner_id])[owner_id]
        for file in files:
            self._store.get(file.sha256, folder / file.name)
        return [folder / file.name for file in files]

    def collect(self, limit: int | None = None) -> None:
        """Remove the objects that no row names any more."""
        with self._database.read() as db:
            expired = FileRow.expires_at < now(db)
            checksums = set(db.scalars(select(FileRow.sha256).where(expired).limit(limit)))
        for sha256 in checksums:
            with self._database.write() as db:
                lock_name(db, sha256)
                db.execute(delete(FileRow).where(FileRow.sha256 == sha256, expired))
                if db.scalar(select(FileRow.id).where(FileRow.sha256 == sha256).limit(1)) is None:
                    self._store.remove(sha256)


def describe_folder(folder: Path) -> list[File]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return [
        File(name=path.relative_to(folder).as_posix(), size=path.stat().st_size, sha256=sha256_of(path))
        for path in paths
    ]


def adopt(db: Session, held: Collection[str], owner_id: str | None) -> None:
    """Give held files their owner, or with None hand them to the collector."""
    if held:
        ownerless = update(FileRow).where(FileRow.id.in_(held), FileRow.owner_id.is_(None))
        db.execute(ownerless.values(owner_id=owner_id, expires_at=None if owner_id else 0))


def let_go(db: Session, owner_ids: Collection[str] | Select[str]) -> None:
    db.execute(update(FileRow).where(FileRow.owner_id.in_(owner_ids)).values(owner_id=None, expires_at=0))


def files_of(db: Session, owner_ids: Iterable[str | None]) -> defaultdict[str | None, list[File]]:
    found: defaultdict[str | None, list[File]] = defaultdict(list)
    if owners := [owner_id for owner_id in owner_ids if owner_id]:
        columns = select(FileRow.owner_id, FileRow.name, FileRow.size, FileRow.sha256)
        for owner_id, name, size, sha256 in db.execute(
            columns.where(FileRow.owner_id.in_(owners)).order_by(FileRow.name)
        ):
            found[owner_id].append(File(name=name, size=size, sha256=sha256))
    return found
