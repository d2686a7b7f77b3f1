"""Reference counting and garbage collection for stored objects.

A writer reserves an object with an ownerless row, writes it, then gives the row an owner. Releasing clears the owner,
and the garbage collector deletes an object together with its last row. A crash at any point therefore leaves neither
a listed file without its object nor an object that is never deleted.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import ColumnElement, Select, delete, select, update
from sqlalchemy.orm import Session, aliased

from service.records import File
from service.state.database import OUTAGES, Database, advisory_lock, now
from service.state.store import Store, sha256_of
from service.state.tables import FileRow, new_id

RESERVATION_SECONDS = 24 * 3600
HOLD_SECONDS = 120
"""How long the hold of a backup that was killed keeps space from being freed."""
_HOLD = "hold"
"""The `sha256` of a row that names no object, and stops garbage collection until it expires."""


class Files:
    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    def reserve(self, files: Collection[File]) -> list[str]:
        """Protect objects that are about to be written from garbage collection. Returns the ids for `set_owner`."""
        rows = [FileRow(id=new_id(), **file.model_dump()) for file in files]
        if rows:
            with self._database.write() as db:
                for row in sorted(rows, key=lambda row: row.sha256):
                    advisory_lock(db, row.sha256)
                    row.expires_at = now(db) + RESERVATION_SECONDS
                db.add_all(rows)
        return [row.id for row in rows]

    def fetch(self, owner_id: str, folder: Path, *only: ColumnElement[bool]) -> list[Path]:
        """Put a copy of each of an owner's files under `folder`."""
        with self._database.read() as db:
            files = files_of(db, [owner_id], *only)[owner_id]
        for file in files:
            self._store.get(file.sha256, folder / file.name)
        return [folder / file.name for file in files]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Meanwhile no process removes an object, so a backup finds all that its copy of the database names."""
        hold_id, stop = new_id(), threading.Event()

        def hold_for(seconds: float) -> None:
            with self._database.even_if_full(), self._database.write() as db:
                db.merge(FileRow(id=hold_id, name="backup", size=0, sha256=_HOLD, expires_at=now(db) + seconds))

        def renew() -> None:
            while not stop.wait(HOLD_SECONDS / 4):
                with suppress(*OUTAGES):
                    hold_for(HOLD_SECONDS)

        hold_for(HOLD_SECONDS)
        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            stop.set()
            renewing.join()
            with suppress(*OUTAGES):
                hold_for(-1)

    def collect(self, limit: int | None = None) -> None:
        """Remove the objects that no row names any more."""
        with self._database.read() as db:
            hold = aliased(FileRow)
            is_held = select(hold.id).where(hold.sha256 == _HOLD, hold.expires_at >= now(db)).exists()
            expired = (FileRow.expires_at < now(db)) & ~is_held
            checksums = set(db.scalars(select(FileRow.sha256).where(expired).limit(limit)))
        for sha256 in checksums:
            with self._database.write() as db:
                advisory_lock(db, sha256)
                db.execute(delete(FileRow).where(FileRow.sha256 == sha256, expired))
                if db.scalar(select(FileRow.id).where(FileRow.sha256 == sha256).limit(1)) is None:
                    self._store.remove(sha256)


def describe_folder(folder: Path) -> list[File]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return [
        File(name=path.relative_to(folder).as_posix(), size=path.stat().st_size, sha256=sha256_of(path))
        for path in paths
    ]


def set_owner(db: Session, reserved: Collection[str], owner_id: str | None) -> None:
    """Give reserved files their owner, or with None mark them as garbage."""
    if reserved:
        ownerless = update(FileRow).where(FileRow.id.in_(reserved), FileRow.owner_id.is_(None))
        db.execute(ownerless.values(owner_id=owner_id, expires_at=None if owner_id else 0))


def share_files(
    db: Session, owner_id: str | None, new_owner_id: str, *only: ColumnElement[bool], folder: str = ""
) -> int:
    """Returns how many. The caller must keep the first owner from being deleted meanwhile."""
    files = files_of(db, [owner_id], *only)[owner_id]
    db.add_all(
        FileRow(id=new_id(), owner_id=new_owner_id, name=folder + file.name, size=file.size, sha256=file.sha256)
        for file in files
    )
    return len(files)


def unshared_bytes(db: Session, owner_ids: Collection[str]) -> int:
    """The size of the objects that only these owners name."""
    leaving, sizes, staying = set(owner_ids), {}, set()
    owned = select(FileRow.owner_id, FileRow.sha256, FileRow.size).where(FileRow.owner_id.is_not(None))
    for owner_id, sha256, size in db.execute(owned):
        if owner_id in leaving:
            sizes[sha256] = size
        else:
            staying.add(sha256)
    return sum(size for sha256, size in sizes.items() if sha256 not in staying)


def release_files(db: Session, owner_ids: Collection[str] | Select[str], *only: ColumnElement[bool]) -> None:
    db.execute(update(FileRow).where(FileRow.owner_id.in_(owner_ids), *only).values(owner_id=None, expires_at=0))


def files_of(
    db: Session, owner_ids: Iterable[str | None], *only: ColumnElement[bool]
) -> defaultdict[str | None, list[File]]:
    found: defaultdict[str | None, list[File]] = defaultdict(list)
    if owners := [owner_id for owner_id in owner_ids if owner_id]:
        columns = select(FileRow.owner_id, FileRow.name, FileRow.size, FileRow.sha256)
        for owner_id, name, size, sha256 in db.execute(
            columns.where(FileRow.owner_id.in_(owners), *only).order_by(FileRow.name)
        ):
            found[owner_id].append(File(name=name, size=size, sha256=sha256))
    return found
