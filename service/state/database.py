"""Connections, transactions and migrations, on SQLite or PostgreSQL."""

import fcntl
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from dbos import DBOS
from sqlalchemy.orm import Session

from prunery.errors import InputError, ServerError
from service.disk_space import disk_full, has_room, is_disk_full
from service.settings import Settings
from service.state.mounts import network_file_system
from service.state.privacy import keep_private, private_file
from service.state.reserve import Reserve

# What a restart, a lock held too long or a full disk raises. Waiting and trying again is the remedy for each.
OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)


class Database:
    def __init__(self, settings: Settings, connections: int) -> None:
        self.url = _url(settings)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = _sqlite(self.url) if self.is_sqlite else _postgresql(self.url, settings, connections)
        self.folder = _folder(self.url)
        self._reserve = Reserve(Path(f"{self.url.database}.reserve")) if self.is_sqlite else None
        # SQLite's waiting writers sleep and retry in no order, so this process's threads queue on a lock first.
        self._writer: AbstractContextManager[Any] = threading.Lock() if self.is_sqlite else nullcontext()

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as db:
            yield db

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction. On SQLite it holds the one write lock throughout, which stands in for every row lock."""
        with self._writer, Session(self.engine, expire_on_commit=False) as db, db.begin():
            if self.is_sqlite:
                db.execute(sa.text("BEGIN IMMEDIATE"))
            yield db

    def even_if_full(self) -> AbstractContextManager[bool]:
        """Makes room on SQLite's disk for the few writes that must work when it is full. Yields whether it is."""
        return (
            nullcontext(False) if self._reserve is None or self._reserve.is_unneeded() else self._alone_with_reserve()
        )

    @contextmanager
    def _alone_with_reserve(self) -> Iterator[bool]:
        assert self._reserve
        with private_file(Path(f"{self.url.database}.lock")).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with self._reserve.lent() as is_lent:
                try:
                    yield is_lent
                finally:
                    if is_lent:
                        # Emptying the log gives the reserve its space back.
                        with suppress(*OUTAGES), self.engine.connect() as connection:
                            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def shrink(self) -> None:
        """Give SQLite's empty pages back to the disk, if they are many. It is no harm if others are using it."""
        if not self.is_sqlite:
            return
        with suppress(*OUTAGES), self._writer, self.engine.connect() as connection:
            free, pages = (
                connection.exec_driver_sql(f"PRAGMA {name}_count").scalar_one() for name in ("freelist", "page")
            )
            if free > pages / 10:
                connection.exec_driver_sql("VACUUM")
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def blame_disk(self, error: BaseException) -> ServerError | None:
        """The error to give if a full disk is why the database failed. SQLite often says only "disk I/O error"."""
        is_full = is_disk_full(error) or (self.folder is not None and not has_room(self.folder))
        return disk_full(self.folder) if is_full else None

    def migrate(self) -> None:
        """Bring our tables and those of DBOS up to date. Any number of processes may do so at once."""
        try:
            with self._migration_lock():
                with self.write() as db:
                    command.upgrade(alembic_config(db), "head")
                DBOS.migrate(self.url.render_as_string(hide_password=False))
        except CommandError as error:
            raise ServerError(
                "database_too_new",
                f"The database {self.url} was written by a later version of Prunery ({error}).",
                "Upgrade Prunery, or restore the backup taken before the upgrade.",
            ) from error
        except (sa.exc.DBAPIError, OSError) as error:
            raise self.blame_disk(error) or ServerError(
                "database_unavailable",
                f"The database {self.url} cannot be opened: {getattr(error, 'orig', error)}",
                "Check PRUNERY_DATABASE_URL or --home, and that the database is running.",
            ) from error

    def _require_local_disk(self) -> None:
        """SQLite's write-ahead log needs shared memory, so a second host that opened the database would corrupt it."""
        if self.folder and (kind := network_file_system(self.folder)):
            raise InputError(
                "network_home",
                f"{self.folder} is on a network file system ({kind}), where a SQLite database can be corrupted.",
                "Give a folder on a local disk with --home or PRUNERY_HOME, and move any earlier jobs' home there. "
                "Or set PRUNERY_DATABASE_URL to a PostgreSQL database.",
            )

    @contextmanager
    def _migration_lock(self) -> Iterator[None]:
        if self.is_sqlite:
            self._require_local_disk()
            with self._alone_with_reserve():
                # SQLite gives a new log the mode of its database.
                private_file(Path(str(self.url.database)))
                for log in ("wal", "shm"):
                    keep_private(Path(f"{self.url.database}-{log}"))
                with self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                yield
            return
        # The lock is a transaction's, since PgBouncer may give each transaction another session. Each try has its
        # own: DBOS's concurrent index builds wait for open transactions, so one that waited here would deadlock.
        while True:
            with self.engine.begin() as connection:
                if connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_lock_key("migrate")))):
                    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                    yield
                    return
            time.sleep(0.1)


def alembic_config(db: Session) -> Config:
    package = Path(__file__).parents[1]
    shipped = package / "migrations"
    scripts = shipped if shipped.is_dir() else package.parent / "alembic"
    config = Config(attributes={"connection": db.connection()})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    return config


def now(db: Session) -> float:
    """The database's clock, read once a transaction, since those of several machines disagree."""
    if "now" not in db.info:
        clock = sa.select(sa.extract("epoch", sa.func.clock_timestamp()))
        db.info["now"] = time.time() if _is_sqlite(db) else float(db.execute(clock).scalar_one())
    return db.info["now"]


def full_disk_notice(db: Session) -> str | None:
    """What to tell users while SQLite's disk is full, when nothing can be written down. Probed once a transaction."""
    if "full" not in db.info:
        folder = _folder(db.get_bind().engine.url)
        db.info["full"] = None if folder is None or has_room(folder) else disk_full(folder).detail
    return db.info["full"]


def advisory_lock(db: Session, name: str) -> None:
    """Exclude other write transactions that lock this name, where there is no row to lock."""
    if not _is_sqlite(db):
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_lock_key(name))))


def _is_sqlite(db: Session) -> bool:
    return db.get_bind().dialect.name == "sqlite"


def _folder(url: sa.URL) -> Path | None:
    return Path(url.database).parent if url.database and url.get_backend_name() == "sqlite" else None


def _lock_key(name: str) -> int:
    return zlib.crc32(f"prunery {name}".encode())


def _url(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(settings.home / "prunery.db"))
    scheme, _, rest = settings.database_url.partition("://")
    try:
        if scheme in ("postgres", "postgresql", "postgresql+psycopg"):
            return sa.make_url(f"postgresql+psycopg://{rest}")
        if scheme == "sqlite" and rest.startswith("//"):
            return sa.make_url(settings.database_url)
    except (ValueError, sa.exc.ArgumentError):
        pass
    raise InputError(
        "bad_setting",
        "PRUNERY_DATABASE_URL is not the address of a PostgreSQL or SQLite database.",
        "Write it as postgresql://user:password@host:5432/name, or leave it unset for SQLite in the home folder.",
    )


def _sqlite(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 60, "isolation_level": "IMMEDIATE"}, max_overflow=-1)

    @sa.event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys=ON")

    return engine


@sa.event.listens_for(sa.Engine, "do_connect")
def _prepare_no_statements(dialect: sa.Dialect, _record: object, _arguments: object, options: dict[str, Any]) -> None:
    """For every engine, since DBOS migrates on one of its own."""
    if dialect.driver == "psycopg":
        options["prepare_threshold"] = None


def _postgresql(url: sa.URL, settings: Settings, connections: int) -> sa.Engine:
    """Nothing is kept in the session, neither a setting nor a prepared statement, so that PgBouncer may share it."""
    try:
        engine = sa.create_engine(
            url,
            pool_size=connections,
            max_overflow=4,
            pool_pre_ping=True,
            connect_args={"connect_timeout": 10, "application_name": "prunery"},
        )
    except ImportError as error:
        remedy = "Install it with: pip install 'prunery[postgres]'"
        raise InputError("missing_extra", "PostgreSQL needs the postgres extra.", remedy) from error

    # A process that freezes inside a transaction must not keep its locks once it counts as lost.
    milliseconds = round(max(settings.lost_after_seconds, 10) * 1000)

    @sa.event.listens_for(engine, "begin")
    def limit_idle_time(connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {milliseconds}")

    return engine
