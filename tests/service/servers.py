"""Servers and workers as real processes on loopback, for tests and benchmarks that stop and kill them."""

import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from service.settings import Settings

PRELUDE = "from service.launch import serve, work; from service.settings import Settings"


def fake_settings(home: Path, **more: Any) -> Settings:
    return Settings(**{"home": home, "engine": "tests.service.fake_engine", "heartbeat_seconds": 0.3} | more)


def wait_for(condition: Callable[[], Any], seconds: float = 90) -> Any:
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"still waiting after {seconds} s"
        # Answering twenty requests a second takes a third of a core from the work that is awaited.
        time.sleep(min(0.05 + waited / 5, 0.3))
    return value


def free_port() -> int:
    """Below the range that the system gives to outgoing connections, so that it is still free after a restart."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    """A process that can be started again after it is stopped. Its output goes to `log`."""

    stop_signal = signal.SIGTERM

    def __init__(self, command: list[str], log: Path, **options: Any) -> None:
        self.command, self.log, self._options = command, log, options
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, wait: bool = True) -> Self:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self._options)
        if wait:
            self.await_ready()
        return self

    def await_ready(self) -> None:
        def ready() -> bool:
            assert self.process.poll() is None, f"{self.command} ended:\n{self.log.read_text()[-3000:]}"
            return self.is_ready()

        try:
            wait_for(ready)
        except BaseException:
            self.kill()
            raise

    def is_ready(self) -> bool:
        return True

    def family(self) -> list[psutil.Process]:
        """The process and all that descend from it."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def stop(self) -> None:
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(self.stop_signal)
            try:
                self.process.wait(60)
            finally:
                self.kill()

    def kill(self) -> None:
        """SIGKILL to this process alone: its children must notice for themselves."""
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class Server(Program):
    def __init__(self, settings: Settings, workers: int = 1) -> None:
        self.settings = settings.model_copy(update={"port": free_port()})
        self.url = f"http://127.0.0.1:{self.settings.port}"
        command = [sys.executable, "-P", "-c", f"{PRELUDE}; serve(Settings(), {workers})"]
        super().__init__(command, settings.home / "server.log", env=self.settings.environment())

    def is_ready(self) -> bool:
        with suppress(OSError, httpx.TransportError):
            socket.create_connection(("127.0.0.1", self.settings.port)).close()
            return httpx.get(f"{self.url}/healthz", verify=False, trust_env=False).is_success
        return False


class Worker(Program):
    def __init__(self, settings: Settings, device: str = "cpu", **variables: str) -> None:
        command = [sys.executable, "-P", "-c", f"{PRELUDE}; work(Settings(), {device!r})"]
        super().__init__(command, settings.home / "worker.log", env=settings.environment() | variables)
