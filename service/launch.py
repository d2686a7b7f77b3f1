"""Starting a server or a worker.

The heavy imports are inside the functions, so that child processes are already importing torch meanwhile.
"""

import logging
import re
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prunery.errors import InputError, ServerError
from pruning.libraries.login import use_service_login
from service.api.one_time import OneTimeSecrets
from service.api.peers import can_tell_users_apart
from service.disk_space import disk_full, has_room, require_room
from service.logs import configure_logs
from service.settings import Settings
from service.state.privacy import private_file, private_folder
from service.workers.cards import claimed
from service.workers.embedded import choose_devices, embedded_workers
from service.workers.supervisor import ComputeProcess

if TYPE_CHECKING:
    from prunery import Client
    from service.state.backend import Backend

API_CONNECTIONS = 8
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrivateServer:
    url: str
    secrets: OneTimeSecrets

    def client(self) -> "Client":
        from prunery import Client

        return Client(self.url, token=self.secrets.token)


def serve(settings: Settings, workers: int | None = None, on_ready: Callable[[str], None] | None = None) -> None:
    """Run the API, the dashboard and `workers` workers until a signal stops it. None means one per GPU, or one."""
    configure_logs(settings)
    with (
        _stop_on_signals() as stop,
        _listen(settings.host, settings.port) as listener,
        embedded_workers(settings, choose_devices(workers)),
        _api(settings, listener),
    ):
        logger.info("Serving", extra={"url": _url(listener), "needs_token": settings.needs_token})
        if not (settings.needs_token or can_tell_users_apart()):
            logger.warning("Every user of this machine can reach the server. PRUNERY_REQUIRE_TOKEN=1 keeps them out.")
        if not has_room(settings.home):
            logger.warning("%s Jobs wait, and can be deleted.", disk_full(settings.home).detail)
        if on_ready:
            on_ready(_url(listener))
        while not stop.wait(0.1):
            pass


def work(settings: Settings, device: str = "cpu", owner: str | None = None) -> None:
    """Run one worker until a signal stops it, and then hand its work back. `owner` is its private server, if any."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError("bad_device", f"There is no device {device!r}.", "Give cpu, cuda or cuda:N.")
    configure_logs(settings)
    settings.make_home()
    require_room(settings.home)
    if owner is None:
        use_service_login(settings.hub_token, private_folder(settings.home / "hub"))
    with _stop_on_signals() as stop, ExitStack() as stack:
        device = stack.enter_context(claimed(device))
        compute = ComputeProcess(settings, device)
        stack.callback(compute.stop)

        from service.state.backend import open_backend
        from service.workers.worker import run_worker

        run_worker(stack.enter_context(open_backend(settings, owner=owner)), compute, device, stop)


@contextmanager
def running_server(settings: Settings, workers: int | None = 1) -> Iterator[PrivateServer]:
    """A private server on a free loopback port, given once its workers are up. They log to worker.log in the home.

    They serve only the jobs that are submitted to this server, and any of those left unfinished are cancelled with it.
    """
    settings = settings.model_copy(update={"host": "127.0.0.1"})
    settings.make_home()
    log, owner, one_time = settings.home / "worker.log", secrets.token_hex(6), OneTimeSecrets()
    if workers != 0:
        require_room(settings.home)
    with (
        _listen(settings.host, 0) as listener,
        nullcontext() if workers == 0 else private_file(log).open("ab") as output,
        embedded_workers(settings, choose_devices(workers), output, owner) as processes,
        _api(settings, listener, owner, one_time) as backend,
    ):
        if not _await_workers(backend, processes):
            # On a full disk the worker could not write down why.
            backend.require_room()
            log_tail = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            raise ServerError("worker_failed", f"A worker could not start:\n{log_tail}", f"See {log} for more.")
        try:
            yield PrivateServer(_url(listener), one_time)
        finally:
            _cancel_own_jobs(backend)


@contextmanager
def _api(
    settings: Settings, listener: socket.socket, owner: str | None = None, one_time: OneTimeSecrets | None = None
) -> Iterator["Backend"]:
    import uvicorn

    from service.api.app import create_app
    from service.state.backend import open_backend

    with open_backend(settings, API_CONNECTIONS, owner) as backend:
        app = create_app(backend, one_time)
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=10)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise ServerError("server_failed", "The API could not start.", "See the log above.")
                time.sleep(0.01)
            yield backend
        finally:
            app.state.closing = server.should_exit = True
            thread.join()


def _cancel_own_jobs(backend: "Backend") -> None:
    from sqlalchemy import select

    from service.jobs.actions import cancel
    from service.state.database import OUTAGES
    from service.state.tables import OPEN, JobRow

    try:
        with backend.database.read() as db:
            own = db.scalars(select(JobRow.id).where(JobRow.status.in_(OPEN), JobRow.owner == backend.owner)).all()
        for job_id in own:
            cancel(backend, job_id)
    except OUTAGES as error:
        logger.warning("The job could not be cancelled: %s", getattr(error, "orig", error))


def _await_workers(backend: "Backend", processes: list[subprocess.Popen[bytes]]) -> bool:
    from service.state.fleet import live_workers

    while all(process.poll() is None for process in processes):
        with backend.database.read() as db:
            if {process.pid for process in processes} <= {worker.pid for worker in live_workers(db)}:
                return True
        time.sleep(0.05)
    return False


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        remedy = "Stop whatever uses that address, or give another with --host or --port."
        raise InputError("cannot_listen", f"Cannot listen on {host}:{port}: {error.strerror}.", remedy) from error
    # asyncio sets this only on sockets that it made itself, and without it each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    stop = threading.Event()

    def handle(*_: object) -> None:
        # The handler runs on the main thread, which may at that moment hold the event's lock.
        threading.Thread(target=stop.set).start()

    # `nohup` asks for SIGHUP to be ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM, *hangup)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
