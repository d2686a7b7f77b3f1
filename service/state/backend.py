"""Everything that an API process or a worker is connected to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from service.disk_space import require_room
from service.logs import quieten_dbos
from service.settings import Settings
from service.state.database import Database
from service.state.files import Files
from service.state.queues import Queues
from service.state.scratch import scratch_folder
from service.state.store import Store, store_errors


@dataclass(frozen=True)
class Backend:
    settings: Settings
    database: Database
    store: Store
    files: Files
    queues: Queues
    scratch: Path
    owner: str | None = None
    """The id of the private server that this process belongs to. Its workers serve only what its API was given."""

    def require_room(self) -> None:
        """Raises if a disk of this machine that is written to is full."""
        for folder in filter(None, (self.settings.home, self.database.folder, self.store.folder)):
            require_room(folder)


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
def open_backend(settings: Settings, connections: int = 2, owner: str | None = None) -> Iterator[Backend]:
    """It opens on a full disk too, or nobody could delete anything."""
    with open_database(settings, connections) as database, ExitStack() as stack:
        store = Store(settings)
        with database.even_if_full(), store_errors():
            scratch = stack.enter_context(scratch_folder(settings.home))
            store.create()
        yield Backend(settings, database, store, Files(database, store), Queues(database), scratch, owner)
