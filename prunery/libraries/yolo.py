"""`yolo:FILE.pt`, in and out.

The file is a pickle and Ultralytics is AGPL, so both stay in a child process on the user's side.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from prunery._destination import Destination
from prunery.errors import InputError, PruneryError

__all__ = ["keep_cut", "write_back"]

PREFIX = "yolo:"
SETTINGS_FILE = "ultralytics.json"
"""In the archive. It holds the metadata for model.onnx, and tells the search that the code must run unchanged."""
_QUIET = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


def checkpoint_of(model: Any) -> Path | None:
    if any(kind.__module__ == "ultralytics.engine.model" for kind in type(model).__mro__):
        detail = f"The model is Ultralytics' {type(model).__name__}, which is a predictor and a trainer."
        raise InputError("not_a_module", detail, 'Pass its checkpoint, as "yolo:FILE.pt".')
    if not (isinstance(model, str) and model.startswith(PREFIX)):
        return None
    path = Path(model.removeprefix(PREFIX)).expanduser()
    if path.suffix != ".pt" or not os.path.isfile(path):
        remedy = "Give one that is on this machine, such as yolo:runs/detect/train/weights/best.pt."
        raise InputError("file_not_found", f"There is no .pt file {path}.", remedy)
    return path.absolute()


def export(checkpoint: Path, out: Path, size: Any = None) -> dict[str, Any]:
    """Write the `.pt2`, for images of `size` or else as trained. Returns the data options that suit the model."""
    return _in_child("export", checkpoint, out, size)


def write_back(checkpoint: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Add `model.pt` to the result in `folder`, given the dense `.pt` file that was pruned."""
    dense = checkpoint_of(f"{PREFIX}{checkpoint}")
    try:
        with Destination(folder, overwrite=True, inputs=[dense]).adding("model.pt"):
            _in_child("write_back", dense, Path(folder))
    except PruneryError as error:
        again = f"prunery.libraries.yolo.write_back({str(dense)!r}, {str(folder)!r})"
        remedy = f"{error.remedy}\nThe other files are in {folder}. To try again: {again}"
        raise type(error)(error.code, f"model.pt was not written. {error.detail}", remedy) from error
    return Path(folder, "model.pt")


def keep_cut(model: Any) -> type:
    """The `trainer` for `model.train`. Ultralytics' own would build the model again from its YAML, at dense widths."""

    class KeepCut(model.task_map[model.task]["trainer"]):  # type: ignore[misc]
        def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
            if len(weights.names) != self.data["nc"]:
                detail = f"The pruned model has {len(weights.names)} classes, and the data has {self.data['nc']}."
                raise InputError("label_range", detail, "Train the dense model on these classes, and prune that.")
            return weights

    return KeepCut


def _in_child(step: str, *arguments: Any) -> Any:
    """The working folder is on its path, since a checkpoint may name the user's own layers."""
    with tempfile.TemporaryDirectory(prefix="prunery-") as scratch:
        reply = Path(scratch, "reply.json")
        request = json.dumps([step, reply, *arguments], default=os.fspath)
        command = [sys.executable, "-m", "pruning.libraries.from_ultralytics", request]
        variables = {**os.environ, **_QUIET, "YOLO_CONFIG_DIR": scratch}
        status = subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=False).returncode
        if not reply.exists():
            detail = f"The process that opens the checkpoint ended with status {status}."
            raise PruneryError("yolo_failed", detail, "See its traceback on standard error.")
        answer = json.loads(reply.read_text())
    if "error" in answer:
        raise InputError(*answer["error"])
    return answer["value"]
