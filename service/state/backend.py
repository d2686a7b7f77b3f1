"""Everything that an API process or a worker is connected to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from service.logs import quieten_dbos
from service.settings import Settings
from service.state.database import Database
from service.state.files import Files
from service.state.queues import Queues
from service.state.scratch import scratch_folder
from service.state.store import Store


@dataclass(frozen=True)
class Backend:
    settings: Settings
    database: Database
    store: Store
    files: Files
    queues: Queues
    scratch: Path


@contextmanager
def open_database(settings: Settings, connections: int = 2) -> Iterator[Database]:
    settings.make_home()
    quieten_dbos()
    database = Database(settings, connections)
    try:
        database.migrate()
        yield database
    finally:
        database.engine.dispose()


@contextmanager
def open_backend(settings: Settings, connections: int = 2) -> Iterator[Backend]:
    with open_database(settings, connections) as database, scratch_folder(settings.home) as scratch:
        store = Store(settings)
        store.create()
        yield Backend(settings, database, store, Files(database, store), Queues(database), scratch)
