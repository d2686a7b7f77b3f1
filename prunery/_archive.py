"""A result's model, through the reader that uploads go through. This is the API's one import of the engine."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from prunery.errors import InputError

if TYPE_CHECKING:
    from pruning.archive.as_called import AsCalled

_ROOT = Path(__file__).parents[1]


def read_model(path: Path) -> "AsCalled":
    """`path` is a result's folder or its model.pt2. Nothing in the file is unpickled, evaluated or imported."""
    file = path / "model.pt2" if path.is_dir() else path
    if not file.is_file():
        raise InputError("file_not_found", f"There is no file {file}.", "Give the folder that a result went into.")
    try:
        return _reader()(file)
    except InputError as error:
        remedy = "Download it again. A result from a newer Prunery may need that version."
        raise InputError("model_damaged", f"Prunery cannot load {file}. {error.detail}", remedy) from error


@cache
def _reader() -> Callable[[Path], "AsCalled"]:
    with _our_pruning_package():
        from pruning.archive.as_called import read_as_called
    return read_as_called


@contextmanager
def _our_pruning_package() -> Iterator[None]:
    """This runs in the user's process, where `pruning` may well be a module of their own. It is theirs again after."""
    found = find_spec("pruning")
    if found and found.origin and Path(found.origin).parent.resolve() == (_ROOT / "pruning").resolve():
        yield
        return

    def take_out() -> dict:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "pruning"}

    theirs = take_out()
    sys.path.insert(0, str(_ROOT))
    try:
        yield
    finally:
        sys.path.remove(str(_ROOT))
        take_out()
        sys.modules.update(theirs)
