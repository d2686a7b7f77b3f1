"""A backup that is whole while jobs run: the database at one moment, and every stored file that it names."""

import os
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError

from prunery.errors import InputError, ServerError
from service.settings import Settings
from service.state.database import Database
from service.state.files import Files
from service.state.privacy import private_file, private_folder
from service.state.store import Store, flush_to_disk
from service.state.tables import FileRow, new_id

_NAMED_FILES = select(FileRow.sha256).where(FileRow.owner_id.is_not(None)).distinct()


def back_up(settings: Settings, folder: Path) -> int:
    """Returns how many files it holds. An earlier backup in `folder` stays whole until this one is."""
    # It is not migrated, so that a backup can still be taken for the version that wrote it.
    database, store = Database(settings, connections=2), Store(settings)
    if database.is_sqlite and not Path(str(database.url.database)).is_file():
        raise InputError("not_found", f"There is no database {database.url.database}.", "Check --home.")
    if any((folder / name).exists() for name in ("scratch", "prunery.db.lock", "prunery.db-wal")):
        raise InputError("out_not_empty", f"{folder} is in use as a home.", "Give a new folder, or an earlier backup.")
    name, save = ("prunery.db", _copy_sqlite) if database.is_sqlite else ("prunery.dump", _dump_postgresql)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with Files(database, store).held(), _replacing(folder / name) as partial:
            checksums = save(database, partial)
            for sha256 in checksums:
                if not (copy := folder / "store" / sha256[:2] / sha256).exists():
                    private_folder(copy.parent)
                    with _replacing(copy) as arriving:
                        store.copy(sha256, arriving)
    except (DBAPIError, sqlite3.Error, OSError) as error:
        detail = f"The backup into {folder} failed: {getattr(error, 'orig', error)}"
        raise ServerError("backup_failed", detail, "Put that right, and run it again.") from error
    finally:
        database.engine.dispose()
    return len(checksums)


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    partial = private_file(target.with_name(f"{target.name}.{new_id()}.partial"))
    try:
        yield partial
        flush_to_disk(partial)
        partial.replace(target)
        flush_to_disk(target.parent)
    finally:
        partial.unlink(missing_ok=True)


def _copy_sqlite(database: Database, target: Path) -> list[str]:
    with closing(sqlite3.connect(str(database.url.database), 60)) as source, closing(sqlite3.connect(target)) as copy:
        # In one step. A copy made in several starts over whenever a worker writes.
        source.backup(copy)
        # So that looking into the backup leaves no log beside it.
        copy.execute("PRAGMA journal_mode=DELETE")
        return [sha256 for (sha256,) in copy.execute(str(_NAMED_FILES))]


def _dump_postgresql(database: Database, target: Path) -> list[str]:
    if not shutil.which("pg_dump"):
        raise InputError("missing_program", "Backing up PostgreSQL needs pg_dump.", "Install PostgreSQL's client.")
    # The password stays off the command line, which every user can read.
    url = database.url.difference_update_query(["password"])._replace(drivername="postgresql", password=None)
    password = database.url.password or database.url.query.get("password")
    environment = os.environ | ({"PGPASSWORD": str(password)} if password else {})
    with database.engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
        snapshot = connection.scalar(text("SELECT pg_export_snapshot()"))
        command = ["pg_dump", "--format=custom", f"--snapshot={snapshot}", f"--file={target}", url.render_as_string()]
        dump = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if dump.returncode:
            raise OSError(dump.stderr.strip())
        return list(connection.scalars(_NAMED_FILES))
