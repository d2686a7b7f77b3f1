"""The MODEL argument, where it names code to run on this machine."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

from prunery._packing import existing, pack_model
from prunery._progress import open_display
from prunery.errors import InputError
from prunery.libraries import yolo
from service.cli.output import echo_stderr
from service.cli.specs import split_numbers


def resolve_model(model: str, scratch: Path, input_shape: str | None, data: Path | None = None) -> Path | str:
    """One file, made in `scratch` if `model` names a factory or a folder. A hub name or `yolo:` stays text."""
    if yolo.checkpoint_of(model):
        return model
    file, _, factory = model.rpartition(":")
    if file.endswith(".py") and factory.isidentifier():
        shape = _parse_shape(input_shape) if input_shape else _shape_in(data)
        return _export(existing(file), factory, scratch / f"{factory}.pt2", shape)
    if model.endswith(".py"):
        raise InputError("bad_factory", f"{model} names no factory.", f"Add the function's name: {model}:build.")
    with open_display(Path(model).is_dir()) as display:
        return pack_model(model, scratch, display)


def export_yolo(checkpoint: Path, out: Path, input_shape: str | None) -> Path:
    echo_stderr(f"Exporting {checkpoint.name}")
    yolo.export(checkpoint, out, input_shape and _parse_shape(input_shape)[-2:])
    return out


def _export(file: Path, factory: str, out: Path, shape: list[int] | None) -> Path:
    echo_stderr(f"Exporting {file.name}:{factory}")
    command = [sys.executable, "-P", "-m", "prunery._factory", file.absolute(), factory, out, json.dumps(shape)]
    # What the user's code prints must not mix with our results.
    status = subprocess.run(command, stdout=sys.__stderr__, check=False).returncode  # type: ignore[arg-type]
    if (refusal := out.with_suffix(".error")).exists():
        raise InputError(*json.loads(refusal.read_text()))
    if not out.exists():
        raise InputError(
            "factory_failed",
            f"{file.name} ended with status {status} before the model was exported.",
            'Keep whatever else the file does under `if __name__ == "__main__":`.',
        )
    return out


def _parse_shape(text: str) -> list[int]:
    sizes = split_numbers(text)
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise InputError("invalid_spec", f"--input-shape {text} is no shape.", "Write it like 3,224,224.")
    return list(map(int, sizes))


def _shape_in(data: Path | None) -> list[int] | None:
    """The shape of a sample in an `.npz` whose `x` is ready for the model."""
    from numpy.lib import format as npy

    if data is None or data.suffix.lower() != ".npz":
        return None
    try:
        with zipfile.ZipFile(data) as archive, archive.open("x.npy") as member:
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(member)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):
        return None
    return list(shape[1:]) if dtype.kind == "f" else None
