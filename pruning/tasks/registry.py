"""The registry of tasks, with those that an operator installed under the entry point group `prunery.tasks`."""

import functools
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TypeVar

from prunery.errors import InputError, PruneryError
from pruning.task_names import ENTRY_POINT_GROUP, installed_tasks, unknown_task
from pruning.tasks.base import Evidence, Task

TASKS: dict[str, tuple[int, type[Task]]] = {}
T = TypeVar("T", bound=type[Task])


def task(rank: int) -> Callable[[T], T]:
    """Register a task. When the user names none, the lowest rank that suits the model and data is taken."""

    def register(kind: T) -> T:
        TASKS[kind.name] = rank, kind
        return kind

    return register


def task_named(name: str) -> type[Task]:
    if name in TASKS:
        return TASKS[name][1]
    if name in (installed := installed_tasks()):
        return _load(name)
    raise unknown_task(name, installed)


def choose_task(evidence: Evidence) -> Task:
    asked = evidence.options.task
    ranked = [kind for _, kind in sorted(TASKS.values(), key=lambda entry: entry[0])]
    for kind in [task_named(asked)] if asked else ranked:
        if (found := kind.configure(evidence)) is not None:
            return found
    outputs = ", ".join(f"{name} {list(x.shape[1:])}" for name, x in list(evidence.outputs.items())[:6])
    labels = evidence.labels.get("validation")
    given = f"its labels are {labels.kind} of shape {list(labels.first().shape[1:])}" if labels else "it has no label"
    facts = f"For one sample the model gives {outputs}, and {given}."
    if asked:
        detail = f"The task {asked} needs {task_named(asked).needs}. {facts}"
        raise InputError("task_mismatch", detail, "Leave the task out to have it inferred, or correct the labels.")
    remedy = "Correct the labels' shape, name the right output with the output option, or set the task to agreement."
    if labels and labels.first().ndim == 2 and evidence.prediction.ndim == 3:
        remedy += " If they are CTC labels, the model does not read them: check their numbering and the inputs."
    raise InputError("task_mismatch", f"No task fits the model and the labels. {facts}", remedy)


@functools.cache
def _load(name: str) -> type[Task]:
    kind = entry_points(group=ENTRY_POINT_GROUP)[name].load()
    if not (isinstance(kind, type) and issubclass(kind, Task) and getattr(kind, "name", None) == name):
        detail = f"The installed entry point {name!r} is not a Task whose name is {name!r}."
        raise PruneryError("bad_task_plugin", detail, "Ask the operator to correct the package that provides it.")
    return kind
