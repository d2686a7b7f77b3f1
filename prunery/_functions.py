"""The user's own metric and loss. They stay in the user's process, and a worker calls them there over a Unix socket.

So any function works, whatever it closes over or imports, and no code is ever sent or stored. The job's task is the
socket's name, which only the workers that were started for this call know.
"""

import io
import math
import os
import queue
import secrets
import socket
import socketserver
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunery._custom_task import TASK_PREFIX
from prunery._export import first_lines, tensors_in
from prunery._torch_internals import pytree
from prunery.errors import InputError

SOCKET_VARIABLE = "PRUNERY_FUNCTIONS_SOCKET"
CALL_SECONDS = 120.0
"""After this one call counts as hung. A metric half as slow would need hours for each interval's resamples."""
INTERRUPTED_CALL_SECONDS = 5.0
"""The same after Ctrl-C, when all that is left to score is a fine-tune's last slice."""
_STOP_POLL_SECONDS = 0.1
_REMEDIES = {
    "metric": "metric(outputs, targets) gets all rows on the CPU, and returns one number.",
    "loss": "loss(outputs, targets) gets a batch on the CPU, and returns a scalar tensor computed from the outputs.",
}

Metric = Callable[[Any, Any], float | Tensor]
Loss = Callable[[Any, Any], Tensor]


@dataclass
class Functions:
    metric: Metric | None
    loss: Loss | None
    task: str | None
    """The task that the user named, if any."""
    failure: InputError | None = None
    """The first one, or the fatal one. Its cause has the user's traceback."""
    is_broken: bool = False
    """A function has hung or exited, so neither is called again."""
    on_broken: Callable[[], object] = lambda: None
    seconds_per_call: float = field(default_factory=lambda: CALL_SECONDS)
    _called_at: float = 0.0
    _calls: queue.SimpleQueue[tuple[Future, str, tuple] | None] = field(default_factory=queue.SimpleQueue)

    def answer(self, name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
        if name == "describe":
            return {"value": {"metric": _name_of(self.metric), "loss": _name_of(self.loss), "task": self.task}}
        if self.is_broken:
            return {"error": self.failure and self.failure.args}
        if name == "report":
            return self._fail(InputError(*arguments))
        result: Future[Any] = Future()
        self._called_at = time.monotonic()
        self._calls.put((result, name, arguments))
        while not wait([result], _STOP_POLL_SECONDS).done:
            if time.monotonic() - self._called_at > self.seconds_per_call:
                detail = f"Your {name} did not return within {self.seconds_per_call:g} s."
                remedy = "See that it waits for nothing, and load what it needs before you call prunery.prune."
                return self._fail(InputError(f"{name}_failed", detail, remedy), is_fatal=True)
        if (error := result.exception()) is None:
            return {"value": result.result()}
        cause = f"{type(error).__name__}: {first_lines(error)}" if isinstance(error, Exception) else repr(error)
        failure = InputError(f"{name}_failed", f"Your {name} failed with {cause}", _REMEDIES[name])
        failure.__cause__ = error
        return self._fail(failure, is_fatal=not isinstance(error, Exception))

    def hurry(self) -> None:
        self.seconds_per_call = min(self.seconds_per_call, INTERRUPTED_CALL_SECONDS)

    @contextmanager
    def running(self) -> Iterator[None]:
        """They run on one thread, which nothing waits for in the end: a thread that hangs cannot be stopped."""
        threading.Thread(target=self._run_calls, daemon=True).start()
        try:
            yield
        finally:
            self._calls.put(None)
            self.on_broken, self.seconds_per_call = lambda: None, 0

    def _run_calls(self) -> None:
        for result, name, arguments in iter(self._calls.get, None):
            try:
                result.set_result(self._score(*arguments) if name == "metric" else self._differentiate(*arguments))
            except BaseException as error:  # sys.exit raises no Exception.
                result.set_exception(error)

    def _fail(self, failure: InputError, is_fatal: bool = False) -> dict[str, Any]:
        if is_fatal or not self.failure:
            self.failure = failure
        if is_fatal:
            self.is_broken = True
            self.on_broken()
        return {"error": failure.args}

    @torch.no_grad()
    def _score(self, outputs: Any, targets: Tensor | None, draws: Tensor | None) -> list[float]:
        """The metric, or with `draws` (how often each row was drawn) the metric of each resample."""
        assert self.metric is not None
        if draws is None:
            return [float(self.metric(outputs, targets))]
        scores = [math.nan] * len(draws)
        for place, counts in enumerate(draws):
            drawn = pytree.tree_map_only(Tensor, itemgetter(torch.repeat_interleave(counts)), (outputs, targets))
            self._called_at = time.monotonic()
            # A resample may lack a class, without which a metric such as AUC is undefined.
            with suppress(ValueError, ZeroDivisionError):
                scores[place] = float(self.metric(*drawn))
        return scores

    def _differentiate(self, outputs: Any, targets: Tensor | None) -> tuple[Tensor, list[Tensor | None]]:
        """The loss, and its gradient for each output."""
        assert self.loss is not None
        leaves = [output.requires_grad_(output.is_floating_point()) for output in tensors_in(outputs)]
        # The copies let a loss work in place.
        value = self.loss(pytree.tree_map_only(Tensor, torch.clone, outputs), targets)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise TypeError("it did not return a scalar tensor with a gradient")
        value.backward(inputs=[leaf for leaf in leaves if leaf.requires_grad])
        return value.detach().cpu().reshape(()), [leaf.grad for leaf in leaves]


@contextmanager
def serving(functions: Functions) -> Iterator[Path]:
    """Answer calls at the path given, in a folder that only this user can enter."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            # A cancelled trial's process is killed, at any point of a call.
            with suppress(OSError, EOFError, RuntimeError):
                self.wfile.write(_encode(functions.answer(*_decode(self.rfile.read()))))

    with tempfile.TemporaryDirectory(prefix="prunery-") as folder:
        address = Path(folder, TASK_PREFIX + secrets.token_hex(4))
        with socketserver.UnixStreamServer(str(address), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(_STOP_POLL_SECONDS,), daemon=True).start()
            try:
                with functions.running():
                    yield address
            finally:
                server.shutdown()


def call(task: str, name: str, *arguments: Any) -> Any:
    """The worker's end."""
    address = Path(os.environ.get(SOCKET_VARIABLE, ""))
    if address.name != task:
        raise InputError(
            "functions_missing",
            "This job needs the metric or loss that was passed to prunery.prune, and only that call can run it.",
            "Call prunery.prune with them again, or start a job without this task.",
        )
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.connect(str(address))
        connection.sendall(_encode((name, arguments)))
        connection.shutdown(socket.SHUT_WR)
        reply = _decode(replies.read())
    if "error" in reply:
        raise InputError(*reply["error"])
    return reply["value"]


def _name_of(function: Callable[..., Any] | None) -> str | None:
    if function is None:
        return None
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "metric"


def _encode(message: Any) -> bytes:
    torch.save(message, buffer := io.BytesIO())
    return buffer.getvalue()


def _decode(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
