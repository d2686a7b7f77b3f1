"""From an Ultralytics checkpoint to a `.pt2` file, and from a result back to a checkpoint.

It unpickles the checkpoint, so only `prunery.libraries.yolo` runs it, on the user's side.
"""

import json
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import ANY

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import prunery
from prunery._export import first_lines, tensors_in
from prunery._resizing import assign, find, run_first_half
from prunery.errors import InputError
from prunery.libraries.yolo import SETTINGS_FILE
from pruning.archive.reader import read
from pruning.data.preprocessing import PREPROCESSING_FILE, Preprocessing
from pruning.libraries.parity import compare, image_probes
from pruning.libraries.processors import measure

DEFAULT_SIZE = 640
_ONE_HEAD = "Warning: the model's one-to-one head is left out. The result has its one-to-many head, and needs NMS."
_REBUILDING = (
    "This model is pruned, and train() would rebuild it dense. "
    "Pass trainer=keep_cut(model), or any trainer whose get_model returns its weights argument"
)


def export(checkpoint: str, out: str, size: Any) -> dict[str, Any]:
    yolo = _open(checkpoint)
    from ultralytics.nn.modules import Detect

    model, head = yolo.model, yolo.model.model[-1]
    stride, channels = int(model.stride.max()), model.yaml.get("channels", 3)
    shape = _image_size(size or yolo.overrides.get("imgsz") or DEFAULT_SIZE, stride)
    if _drop_one_to_one(head):
        print(_ONE_HEAD, file=sys.stderr)
    end_to_end = bool(getattr(head, "end2end", False))
    metadata = {
        "task": yolo.task,
        "head": type(head).__name__,
        "stride": stride,
        "batch": 1,
        "imgsz": shape,
        "channels": channels,
        "names": yolo.names,
        "end2end": end_to_end,
        # Ultralytics would take a dynamic batch for a dynamic image size.
        "args": {"dynamic": False},
        **({"kpt_shape": list(head.kpt_shape)} if hasattr(head, "kpt_shape") else {}),
    }
    predictor = _predictor(checkpoint, shape)
    preprocessing = _preprocessing(predictor, shape).model_copy(update={"labels": list(yolo.names.values())})
    extras = {
        PREPROCESSING_FILE: preprocessing.as_text(),
        SETTINGS_FILE: json.dumps({name: str(value) for name, value in metadata.items()}),
    }
    with _as_exported(model, shape) as images:
        prunery.export(model, images, out, extras=extras)
    # A head that ranks its boxes orders those of nearly equal score by rounding, so its outputs cannot be compared.
    _compare(Path(out), predictor, outputs=yolo.task == "classify" or (isinstance(head, Detect) and not end_to_end))
    return {
        **({"box_format": "yolov8"} if isinstance(head, Detect) and not end_to_end else {}),
        **({} if yolo.task in ("detect", "classify") else {"task": "agreement"}),
    }


def write_back(checkpoint: str, folder: str) -> None:
    yolo = _open(checkpoint)
    from ultralytics.nn.modules import C2f

    model = yolo.model
    _drop_one_to_one(model.model[-1])
    weighted = {module for module in model.modules() if _has_weights(module)}
    size = json.loads(Path(folder, PREPROCESSING_FILE).read_text("utf-8"))["size"]
    with _as_exported(model, size) as images:
        prunery.apply_recipe(model, folder)
        _replace_stand_ins(model, weighted, images)
    for block in model.modules():
        # Only Ultralytics' exporter reads this.
        if isinstance(block, C2f):
            block.c = block.cv1.conv.out_channels // 2
    _put_first_halves_in_front(model)
    # A trainer builds its model from this, and would undo the cut in silence. Now it stops at the first layer's name.
    model.yaml = {**model.yaml, "backbone": [[-1, 1, _REBUILDING, []]]}
    tensors = model.state_dict().values()
    # Ultralytics stores float16, and the result must not be the larger file.
    if sum(tensor.nbytes for tensor in tensors) > Path(checkpoint).stat().st_size and all(map(_fits_half, tensors)):
        model.half()
    # Otherwise the trainer warns of every frozen parameter.
    model.requires_grad_(True)
    settings = {**yolo.ckpt.get("train_args", {}), "task": yolo.task, "imgsz": max(size)}
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        torch.save({"model": model, "train_args": settings}, Path(scratch, "model.pt"))
        Path(scratch, "model.pt").replace(Path(folder, "model.pt"))


def _put_first_halves_in_front(model: Any) -> None:
    """A checkpoint may name only torch's and Ultralytics' code, so a factorised layer becomes a `Sequential`."""
    from ultralytics.nn.modules import Conv

    for path, layer in list(model.named_modules()):
        if run_first_half in layer._forward_pre_hooks.values():
            layer._forward_pre_hooks.clear()
            # A Conv stays whole, so that its norm can still be fused.
            place = owner if isinstance(find(model, owner := path.rpartition(".")[0]), Conv) else path
            pair = torch.nn.Sequential(layer._modules.pop("first"), second := find(model, place))
            vars(pair).update({name: value for name, value in vars(second).items() if name in ("i", "f", "type", "np")})
            assign(model, place, pair)


def _open(checkpoint: str) -> Any:
    if not find_spec("ultralytics"):
        detail = "A yolo: model is opened by Ultralytics, which is not installed."
        raise InputError("library_missing", detail, "Install it beside Prunery: pip install ultralytics.")
    from ultralytics import YOLO

    try:
        return YOLO(checkpoint)
    except Exception as error:  # Unpickling raises nearly every kind.
        detail = f"Ultralytics cannot open {checkpoint}: {first_lines(error)}"
        raise InputError("model_unsupported", detail, "Give a checkpoint that YOLO(path) loads.") from error


def _predictor(checkpoint: str, shape: list[int]) -> Any:
    """Ultralytics' own, for images of one size. It fuses layers, so it has a model of its own."""
    yolo = _open(checkpoint)
    _drop_one_to_one(yolo.model.model[-1])
    black = np.zeros((*shape, yolo.model.yaml.get("channels", 3)), np.uint8)
    yolo.predict(black, imgsz=shape, rect=False, conf=1.0, device="cpu", save=False, verbose=False)
    return yolo.predictor


def _pixels(predictor: Any, image: Image.Image) -> Tensor:
    """A predictor takes images as OpenCV reads them, with blue first."""
    pixels = np.asarray(image.convert("L") if predictor.model.channels == 1 else image)
    return predictor.preprocess([np.atleast_3d(pixels)[..., ::-1].copy()])


def _preprocessing(predictor: Any, shape: list[int]) -> Preprocessing:
    if predictor.args.task == "classify":
        # A classifier's checkpoint holds the transforms that it was trained with.
        return measure(lambda image: _pixels(predictor, image)[0].numpy(), "bilinear", None)
    stretches = getattr(predictor, "scale_fill", False)
    return Preprocessing(size=(shape[0], shape[1]), resize="stretch" if stretches else "pad", mean=[0], std=[1])


@torch.no_grad()
def _compare(archive: Path, predictor: Any, outputs: bool) -> None:
    if predictor.model.channels not in (1, 3):
        return
    network = read(archive)
    (name,) = network.signature.inputs

    def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = tensors_in(predictor.inference(inputs[name])) if outputs else []
        return dict(zip(network.signature.outputs, results, strict=False))

    if mismatch := compare(network, list(image_probes(lambda image: {name: _pixels(predictor, image)}, run))):
        remedy = "Export the module with prunery.export, and give an .npz of images that Ultralytics has prepared."
        raise InputError("library_mismatch", mismatch.error().detail, remedy)


def _image_size(size: Any, stride: int) -> list[int]:
    sides = size if isinstance(size, list | tuple) else [size]
    if len(sides) > 2 or not all(isinstance(side, int) and side > 0 and side % stride == 0 for side in sides):
        detail = f"The image size {size} does not suit the model, whose stride is {stride}."
        raise InputError("data_shape", detail, f"Set size to one or two multiples of {stride}.")
    return [sides[0], sides[-1]]


def _drop_one_to_one(head: Any) -> bool:
    """Of two heads only one is in the graph, and the other would not follow the cut. This one cannot train alone."""
    names = [name for name, _ in head.named_children() if name.startswith("one2one_")]
    if not names or head.cv2 is None:
        return False
    head.end2end = False
    for name in names:
        delattr(head, name)
    return True


@contextmanager
def _as_exported(model: Any, size: list[int]) -> Iterator[Tensor]:
    """Gives example images. The head leaves out what only a loss needs, and its anchors are constants."""
    head, images = model.model[-1], torch.rand(1, model.yaml.get("channels", 3), *size)
    head.export, head.shape = True, None
    with torch.no_grad():
        model(images)
    # It makes the anchors again whenever its input has another shape than this, even in the batch alone.
    head.shape = ANY
    try:
        yield images
    finally:
        head.export, head.shape = False, None


@torch.no_grad()
def _replace_stand_ins(model: nn.Module, weighted: set[nn.Module], images: Tensor) -> None:
    """A pickle names its classes, so what is left of a dropped branch must be made of torch's own."""
    calls: dict[nn.Module, tuple[Any, Any]] = {}
    hooks = [
        module.register_forward_hook(lambda module, args, result: calls.update({module: (args, result)}))
        for module in model.modules()
        if not _has_weights(module)
    ]
    model(images)
    for hook in hooks:
        hook.remove()

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in list(parent.named_children()):
            is_ours = type(child).__module__.startswith("prunery.")
            if (is_ours or child in weighted) and child in calls and (plain := _plain_module(*calls[child])):
                # Ultralytics routes tensors by attributes of its top-level layers.
                vars(plain).update({key: vars(child)[key] for key in ("i", "f", "type", "np") if key in vars(child)})
                setattr(parent, name, plain)
            elif is_ours:
                detail = f"The dropped branch at {prefix}{name} cannot be written with torch's layers alone."
                raise InputError("recipe_needs_code", detail, "Search again with --no-depth.")
            else:
                visit(child, f"{prefix}{name}.")

    visit(model, "")


def _plain_module(args: tuple[Any, ...], result: Any) -> nn.Module | None:
    if len(args) != 1 or not all(isinstance(x, Tensor) for x in (*args, result)) or args[0].shape != result.shape:
        return None
    if not result.any():
        # It gives zeros, and has no `inplace` for Ultralytics to switch on.
        return nn.Hardshrink(math.inf)
    return nn.Identity() if torch.equal(args[0], result) else None


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _fits_half(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.half().isfinite().all())


if __name__ == "__main__":
    step, reply, *arguments = json.loads(sys.argv[1])
    answer: dict[str, Any]
    try:
        answer = {"value": (export if step == "export" else write_back)(*arguments)}
    except InputError as refusal:
        answer = {"error": refusal.args}
    Path(reply).write_text(json.dumps(answer))
