"""The compute process: the only one that holds torch or opens an upload. It talks to its worker in JSON."""

import gc
import json
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel, TypeAdapter

from pruning.cards import Cards
from pruning.plan import Plan
from search.records import Preparation
from search.runs import Run, Step
from search.spec import JobSpec
from service.disk_space import disk_full, has_room
from service.failures import failure_of

STOP = "stop"
"""Asks the step that is running to save what it has and return, if it can."""
ARGUMENT_PARSERS: dict[str, Callable[[Any], Any]] = {
    "spec": JobSpec.model_validate,
    "cards": Cards.model_validate,
    "preparation": Preparation.model_validate,
    "plan": Plan.model_validate,
    "step": TypeAdapter(Step).validate_python,
    "runs": lambda runs: [Run.model_validate(run) for run in runs],
    **dict.fromkeys(
        ("model", "data", "validation", "test", "prepared", "inherited", "source", "resumed", "files", "path", "out"),
        Path,
    ),
}


def serve_steps(connection: Connection, engine: str, device: str, threads: int | None) -> None:
    os.setsid()
    # The garbage collector then skips what the fork server imported, so those pages stay shared (copy-on-write).
    gc.freeze()
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    stop = threading.Event()
    threading.Thread(target=_receive, args=(connection, requests, stop), daemon=True).start()
    sending = threading.Lock()

    def send(**message: Any) -> None:
        with sending:
            connection.send_bytes(json.dumps(message).encode())

    def ask_device(order: dict[str, Any]) -> dict[str, Any]:
        send(order=order)
        return requests.get()["answer"]

    while True:
        request = requests.get()
        try:
            steps = import_module(f"{engine}.steps")
            context = steps.StepContext(
                device=device,
                threads=threads,
                progress=lambda line: send(line=line),
                should_stop=stop.is_set,
                ask_device=ask_device if request["has_device"] else None,
            )
            send(value=_call(steps, request["step"], request["arguments"], context))
        except Exception as error:
            send(error=failure_of(_full_disk(request["arguments"]) or error), traceback=traceback.format_exc())


def _full_disk(arguments: dict[str, Any]) -> Exception | None:
    """Native writers such as torch's do not say why a write failed, so look at the disk that a step writes to."""
    folder = Path(arguments["out"]).parent if "out" in arguments else None
    return disk_full(folder) if folder and not has_room(folder) else None


def _receive(connection: Connection, requests: queue.SimpleQueue[dict[str, Any]], stop: threading.Event) -> None:
    """The connection closes when the worker dies, however it dies, and this process must not outlive it."""
    try:
        while True:
            message = json.loads(connection.recv_bytes())
            if message == STOP:
                stop.set()
                continue
            if "step" in message:
                stop.clear()
            requests.put(message)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _call(steps: ModuleType, step: str, arguments: dict[str, Any], context: Any) -> Any:
    if step == "describe_hardware":
        card = {} if context.device == "cpu" else {"card": steps.check_card(context.device).model_dump()}
        return card | {name.partition(":")[0]: steps.describe_hardware(name) for name in {"cpu", context.device}}
    values = {
        name: ARGUMENT_PARSERS[name](value) if name in ARGUMENT_PARSERS and value is not None else value
        for name, value in arguments.items()
    }
    result = getattr(steps, step)(**values, context=context)
    return result.model_dump() if isinstance(result, BaseModel) else result
