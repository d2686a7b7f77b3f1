"""A worker process, from start to stop."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from dbos import DBOS, DBOSPortableJSONSerializer

from prunery.errors import ServerError
from service.state.backend import Backend
from service.state.database import OUTAGES
from service.state.queues import APPLICATION, APPLICATION_VERSION, JOB_QUEUE, POLL_SECONDS
from service.state.store import StoreError
from service.workers.registration import Registration
from service.workers.runner import Runner
from service.workers.supervisor import ComputeProcess, Interrupted, StepFailed
from service.workers.watchdog import Watchdog
from service.workers.workflows import register_workflows

logger = logging.getLogger(__name__)


def run_worker(backend: Backend, compute: ComputeProcess, device: str, stop: threading.Event) -> None:
    """Pull and run tasks until `stop` is set, then hand back the one in progress."""
    try:
        hardware = compute.call("describe_hardware", {}, backend.settings.max_analysis_seconds, stop)
    except Interrupted:
        return
    except StepFailed as failed:
        remedy = f"{failed.error['remedy']} Or give another device with --device."
        raise ServerError("device_unavailable", f"The device {device} cannot be used: {failed}", remedy) from None
    registration = Registration(backend.settings, device, hardware, backend.owner)
    runner = Runner(backend, registration, compute)
    with backend.database.even_if_full():
        runner.heartbeat()
        _launch_dbos(backend, registration, runner)
    logger.info("Worker started", extra={"worker": registration.id, "device": device})

    interval = backend.settings.heartbeat_seconds
    threads = [
        _repeat(runner.heartbeat, interval, stop),
        _repeat(Watchdog(backend, registration).watch, interval, stop),
        _repeat(runner.free_idle_resources, 3 * interval, stop),
        _repeat(lambda: backend.files.collect(limit=1000), 5 * interval, stop),
    ]
    while not stop.wait(0.1):
        pass

    runner.interrupt()
    for thread in threads:
        thread.join(2)
    DBOS.destroy()
    runner.release()
    # With its row gone, the next worker to look puts its pending workflows back on their queues.
    with suppress(*OUTAGES), backend.database.even_if_full():
        with backend.database.write() as db:
            registration.leave(db)
        if backend.owner:
            backend.queues.unregister(registration.queue)
    logger.info("Worker stopped", extra={"worker": registration.id})


def _launch_dbos(backend: Backend, registration: Registration, runner: Runner) -> None:
    DBOS(
        config={
            "name": APPLICATION,
            "application_version": APPLICATION_VERSION,
            "executor_id": registration.id,
            "system_database_url": backend.database.url.render_as_string(hide_password=False),
            "system_database_engine": backend.database.engine,
            "serializer": DBOSPortableJSONSerializer(),
            "run_migrations": False,
            "use_listen_notify": False,
            "notification_listener_polling_interval_sec": POLL_SECONDS,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    register_workflows(backend, runner, registration.queue)
    backend.queues.register(registration.queue)
    DBOS.listen_queues([JOB_QUEUE, registration.queue])
    DBOS.launch()


def _repeat(action: Callable[[], None], seconds: float, stop: threading.Event) -> threading.Thread:
    def loop() -> None:
        while not stop.is_set():
            try:
                action()
            except (*OUTAGES, StoreError) as error:
                logger.warning("The database or the store is unavailable: %s", getattr(error, "orig", error))
            except Exception:
                logger.exception("A periodic duty failed")
            stop.wait(seconds)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread
