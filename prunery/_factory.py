"""Export `file.py:factory`. The CLI runs this in a process of its own, where the user's imports meet none of ours.

Usage: python -P -m prunery._factory FILE FACTORY OUT SHAPE_AS_JSON
A refusal is written as JSON to OUT with the suffix `.error`.
"""

import importlib.util
import json
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from prunery._export import export, first_lines, save_program
from prunery.errors import InputError

RETURN_FORMS = "Return (model, example_inputs), or return the model and pass --input-shape, such as 3,224,224."


def export_factory(file: Path, name: str, out: Path, shape: list[int] | None) -> None:
    built = _call(file, name)
    if isinstance(built, torch.export.ExportedProgram):
        save_program(built, out, {})
        return
    if isinstance(built, torch.nn.Module):
        if shape is None:
            raise InputError("example_needed", f"{name}() returns a model without an example input.", RETURN_FORMS)
        dtype = next((tensor.dtype for tensor in built.parameters()), torch.float32)
        built = built, torch.randn(2, *shape).to(dtype)
    match built:
        case (torch.nn.Module() as model, Mapping() as kwargs):
            export(model, (), out, kwargs=kwargs)
        case (torch.nn.Module() as model, torch.Tensor() | tuple() | list() as args):
            export(model, args, out)
        case _:
            raise InputError("bad_factory", f"{name}() returns a {type(built).__name__}.", RETURN_FORMS)


def _call(file: Path, name: str) -> Any:
    # As `python file.py` and `python -m` would have it, and without the arguments that were meant for us.
    sys.path[:0] = [str(file.parent), str(Path.cwd())]
    sys.argv = [str(file)]
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    try:
        spec.loader.exec_module(module)
        factory = getattr(module, name, None)
        if callable(factory):
            return factory()
    except Exception as error:
        traceback.print_exc()
        detail = f"{file.name} raised {type(error).__name__}: {first_lines(error)}"
        raise InputError("factory_failed", detail, f"Make {name}() work without arguments.") from error
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
    raise InputError(
        "bad_factory", f"{file.name} has no function {name!r}.", f"It defines: {', '.join(own) or 'none'}."
    )


if __name__ == "__main__":
    _, source, function, target, sample_shape = sys.argv
    try:
        export_factory(Path(source), function, Path(target), json.loads(sample_shape))
    except InputError as refusal:
        Path(target).with_suffix(".error").write_text(json.dumps(refusal.args))
        sys.exit(2)
