"""Starting, watching and replacing a compute process."""

import json
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from typing import Any

import psutil

from service.failures import failure
from service.settings import GIB, Settings
from service.workers.compute import STOP, serve_steps
from service.workers.limits import thread_limit, usable_memory

WATCH_SECONDS = 0.1
Ask = Callable[[dict[str, Any]], dict[str, Any]]
logger = logging.getLogger(__name__)


class StepFailed(Exception):
    def __init__(self, error: dict[str, str], retry: bool) -> None:
        super().__init__(error["detail"])
        self.error = error
        self.retry = retry


class Interrupted(Exception):
    """The task is no longer this worker's to run."""


class ComputeProcess:
    """Each process is forked from a server that has only imported the engine, so a fresh one costs no torch import."""

    def __init__(self, settings: Settings, device: str) -> None:
        self._arguments = (settings.engine, device, settings.compute_threads or thread_limit())
        self._max_bytes = settings.max_compute_bytes or int(0.9 * usable_memory())
        self._connection: Connection | None = None
        # The safe path keeps a user's own search.py or pruning.py, in the working directory, from being imported.
        os.environ.update(PYTHONSAFEPATH="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
        forkserver.set_forkserver_preload([serve_steps.__module__, f"{settings.engine}.steps"])
        forkserver.ensure_running()

    def call(
        self,
        step: str,
        arguments: dict[str, Any],
        seconds: float,
        interrupted: threading.Event,
        on_line: Callable[[str], None] = lambda line: None,
        stop: threading.Event | None = None,
        ask_device: Ask | None = None,
    ) -> dict[str, Any]:
        """Run a step of the engine. Unless it ends in a result or a refusal of its input, the process is killed."""
        try:
            connection = self._connect()
            request = {"step": step, "arguments": arguments, "has_device": ask_device is not None}
            connection.send_bytes(json.dumps(request, default=os.fspath).encode())
            reply = self._await_reply(connection, seconds, interrupted, on_line, stop, ask_device)
        except (EOFError, OSError, psutil.NoSuchProcess):
            raise StepFailed(self._crash(), retry=True) from None
        except BaseException:
            self.stop()
            raise
        if "value" in reply:
            return reply["value"]
        retry = reply["error"]["kind"] != "input"
        if retry:
            logger.error("A step failed\n%s", reply["traceback"], extra={"step": step})
            self.stop()
        raise StepFailed(reply["error"], retry)

    def stop(self) -> None:
        """The next call starts a fresh process."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None
            # macOS refuses to signal a group in which only a zombie is left, as one is after the first kill.
            with suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
                self._watched.kill()
                os.killpg(self._watched.pid, signal.SIGKILL)
            self._process.join(10)

    def _connect(self) -> Connection:
        # An idle process sends nothing, so a readable connection means that it has died.
        if self._connection is not None and self._connection.poll():
            self.stop()
        if self._connection is None:
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                context = multiprocessing.get_context("forkserver")
                self._process = context.Process(target=serve_steps, args=(theirs, *self._arguments))
                self._process.start()
            self._watched = psutil.Process(self._process.pid)
            self._connection = ours
        return self._connection

    def _await_reply(
        self,
        connection: Connection,
        seconds: float,
        interrupted: threading.Event,
        on_line: Callable[[str], None],
        stop: threading.Event | None,
        ask_device: Ask | None,
    ) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        while not interrupted.is_set():
            if stop and stop.is_set():
                connection.send_bytes(json.dumps(STOP).encode())
                stop = None
            if connection.poll(WATCH_SECONDS):
                message = json.loads(connection.recv_bytes())
                if "line" in message:
                    on_line(message["line"])
                elif "order" in message and ask_device:
                    asked = time.monotonic()
                    connection.send_bytes(json.dumps({"answer": ask_device(message["order"])}).encode())
                    deadline += time.monotonic() - asked
                else:
                    return message
            if time.monotonic() > deadline:
                remedy = "Use less data or a smaller model, or raise PRUNERY_MAX_STEP_SECONDS or _ANALYSIS_SECONDS."
                raise StepFailed(failure("time_limit", f"The step took over {seconds:g} s.", remedy), retry=False)
            # An address-space limit would break CUDA, which reserves far more than it uses.
            memory = self._watched.memory_info()
            # Linux counts mapped files as shared, and can drop those pages whenever it likes.
            if memory.rss - getattr(memory, "shared", 0) > self._max_bytes:
                detail = f"The step needed over {self._max_bytes / GIB:.2g} GiB of memory."
                remedy = "Use less data or a smaller model, or raise PRUNERY_MAX_COMPUTE_BYTES."
                raise StepFailed(failure("memory_limit", detail, remedy), retry=False)
        raise Interrupted

    def _crash(self) -> dict[str, str]:
        started = self._connection is not None
        self.stop()
        code = self._process.exitcode if started else None
        how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
        remedy = "If it was killed, the machine may be short of memory. Otherwise see the worker's log."
        return failure("compute_crashed", f"The compute process died ({how}).", remedy)
