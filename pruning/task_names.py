"""The names of the tasks, for whoever must check one without importing torch."""

from collections.abc import Collection
from difflib import get_close_matches
from importlib.metadata import entry_points

from prunery._custom_task import TASK_PREFIX
from prunery.errors import InputError

ENTRY_POINT_GROUP = "prunery.tasks"
BUILT_IN_TASKS = (
    *("classification", "multi-label", "regression", "segmentation", "detection", "image-to-image", "ctc"),
    *("embedding", "similarity", "old-index", "ranking", "token-classification", "question-answering"),
    *("language-modelling", "text-to-text", "speech-recognition"),
    *("agreement", "output-agreement", "detection-agreement", "ranking-agreement", "next-token-agreement"),
    *("text-agreement", "transcript-agreement"),
)


def installed_tasks() -> list[str]:
    """Those that an operator has added to this machine."""
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def check_task(name: str | None, installed: Collection[str]) -> None:
    if name is not None and name not in (*BUILT_IN_TASKS, *installed) and not name.startswith(TASK_PREFIX):
        raise unknown_task(name, installed)


def unknown_task(name: str, installed: Collection[str]) -> InputError:
    names = sorted({*BUILT_IN_TASKS, *installed})
    near = "".join(f"Did you mean {each!r}? " for each in get_close_matches(name, names, n=1))
    return InputError("unknown_task", f"There is no task {name!r}.", f"{near}The tasks are: {', '.join(names)}.")
