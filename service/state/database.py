"""Connections, transactions and migrations, on SQLite or PostgreSQL."""

import fcntl
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from dbos import DBOS
from sqlalchemy.orm import Session

from prunery.errors import InputError, ServerError
from service.settings import Settings

# What a restart, a lock held too long or a full disk raises. Waiting and trying again is the remedy for each.
OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)


class Database:
    def __init__(self, settings: Settings, connections: int) -> None:
        self.url = _url(settings)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = _sqlite(self.url) if self.is_sqlite else _postgresql(self.url, settings, connections)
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
        except sa.exc.DBAPIError as error:
            raise ServerError(
                "database_unavailable",
                f"The database {self.url} cannot be opened: {error.orig}",
                "Check PRUNERY_DATABASE_URL or --home, and that the database is running.",
            ) from error

    @contextmanager
    def _migration_lock(self) -> Iterator[None]:
        if self.is_sqlite:
            with open(f"{self.url.database}.lock", "w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                with self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                yield
            return
        key = _lock_key("migrate")
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            # Poll: a blocked statement would hold a snapshot, and deadlock with DBOS's concurrent index builds.
            while not connection.scalar(sa.select(sa.func.pg_try_advisory_lock(key))):
                time.sleep(0.1)
            try:
                yield
            finally:
                connection.execute(sa.select(sa.func.pg_advisory_unlock(key)))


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


def advisory_lock(db: Session, name: str) -> None:
    """Exclude other write transactions that lock this name, where there is no row to lock."""
    if not _is_sqlite(db):
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_lock_key(name))))


def _is_sqlite(db: Session) -> bool:
    return db.get_bind().dialect.name == "sqlite"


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


def _postgresql(url: sa.URL, settings: Settings, connections: int) -> sa.Engine:
    # A process that freezes inside a transaction must not keep its locks once it counts as lost.
    options = f"-c idle_in_transaction_session_timeout={round(max(settings.lost_after_seconds, 10) * 1000)}"
    try:
        return sa.create_engine(
            url,
            pool_size=connections,
            max_overflow=4,
            pool_pre_ping=True,
            connect_args={"connect_timeout": 10, "options": options, "application_name": "prunery"},
        )
    except ImportError as error:
        remedy = "Install it with: pip install 'prunery[postgres]'"
        raise InputError("missing_extra", "PostgreSQL needs the postgres extra.", remedy) from error
