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
from service.workers.presence import Presence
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
        remedy = "Check that torch imports and sees this device, or give another with --device."
        raise ServerError("device_unavailable", f"The device {device} cannot be used: {failed}", remedy) from None
    presence = Presence(backend.settings, device, hardware)
    runner = Runner(backend, presence, compute)
    runner.beat()
    _launch_dbos(backend, presence, runner)
    logger.info("Worker started", extra={"worker": presence.id, "device": device})

    beat = backend.settings.heartbeat_seconds
    duties = [
        _repeat(runner.beat, beat, stop),
        _repeat(Watchdog(backend, presence).watch, beat, stop),
        _repeat(runner.tidy, 3 * beat, stop),
        _repeat(lambda: backend.files.collect(limit=1000), 5 * beat, stop),
    ]
    while not stop.wait(0.1):
        pass

    runner.interrupt()
    for duty in duties:
        duty.join(2)
    DBOS.destroy()
    runner.release()
    # With its row gone, the next worker to look puts its pending workflows back on their queues.
    with suppress(*OUTAGES), backend.database.write() as db:
        presence.leave(db)
    logger.info("Worker stopped", extra={"worker": presence.id})


def _launch_dbos(backend: Backend, presence: Presence, runner: Runner) -> None:
    DBOS(
        config={
            "name": APPLICATION,
            "application_version": APPLICATION_VERSION,
            "executor_id": presence.id,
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
    register_workflows(backend, runner, presence.queue)
    backend.queues.register(presence.queue)
    DBOS.listen_queues([JOB_QUEUE, presence.queue])
    DBOS.launch()


def _repeat(duty: Callable[[], None], seconds: float, stop: threading.Event) -> threading.Thread:
    def loop() -> None:
        while not stop.is_set():
            try:
                duty()
            except (*OUTAGES, StoreError) as error:
                logger.warning("The database or the store is unavailable: %s", getattr(error, "orig", error))
            except Exception:
                logger.exception("A periodic duty failed")
            stop.wait(seconds)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread
