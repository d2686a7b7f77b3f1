"""From a library's model to a `.pt2` with dynamic sizes wherever the model allows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import prunery
from prunery._export import first_lines
from prunery.errors import InputError, ServerError
from pruning.archive.reader import read
from pruning.data.preprocessing import PREPROCESSING_FILE, TOKENIZER_FILE, Preprocessing
from pruning.data.shapes import fits
from pruning.graph.batch_axes import as_original
from pruning.libraries.parity import Probe, compare
from pruning.origin.record import ORIGIN_FILE, Origin

_LARGE_SIDE = 256
EXPORT_IT = "Load the model in your own code and export it with prunery.export."


@dataclass(frozen=True)
class LoadedModel:
    model: nn.Module
    example: dict[str, Tensor]
    """By argument name."""
    other_size: dict[str, Tensor]
    """The same call at another length or image size."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    tokenizer: str | None = None
    keywords: bool = False
    smaller: dict[str, Tensor] | None = None
    """Stands in for a large example while sizes are dynamic, since exporting runs the model many times."""
    origin: Origin | None = None
    varying: dict[str, list[int]] | None = None
    """The axes whose size may change, if not those of text or images."""
    probes: list[Probe] = field(default_factory=list)


def export_loaded(loaded: LoadedModel, path: Path) -> None:
    """Write the `.pt2`, and compare it with the library."""
    extras = {PREPROCESSING_FILE: loaded.preprocessing.as_text()}
    extras |= {TOKENIZER_FILE: loaded.tokenizer} if loaded.tokenizer else {}
    _export(loaded, path, extras | {ORIGIN_FILE: loaded.origin.model_dump_json()} if loaded.origin else extras)
    if loaded.origin and (mismatch := compare(read(path), loaded.probes)):
        if mismatch.stage == "outputs":
            raise mismatch.error()
        origin = loaded.origin.model_copy(update={"mismatch": mismatch})
        _export(loaded, path, extras | {ORIGIN_FILE: origin.model_dump_json()})


def _export(loaded: LoadedModel, path: Path, extras: dict[str, str]) -> None:
    varying = loaded.varying or {name: _size_axes(tensor) for name, tensor in loaded.example.items()}
    if (expected := _at_other_size(loaded)) is not None:
        args, kwargs = _call(loaded, loaded.smaller or loaded.example)
        try:
            prunery.export(loaded.model, args, path, kwargs=kwargs, dynamic=varying, extras=extras)
            if _reproduces(path, loaded.other_size, expected):
                return
        except InputError:
            pass  # Tracing pinned a size, which the plain export below accepts.
    args, kwargs = _call(loaded, loaded.example)
    prunery.export(loaded.model, args, path, kwargs=kwargs, extras=extras)


def random_images(channels: int, height: int, width: int) -> Tensor:
    return torch.randn(2, channels, height, width, generator=torch.Generator().manual_seed(0))


def other_images(channels: int, height: int, width: int) -> Tensor:
    return random_images(channels, min(height, _LARGE_SIDE) + 32, min(width, _LARGE_SIDE) + 96)


def smaller_images(channels: int, height: int, width: int) -> Tensor:
    large = max(height, width) > 2 * _LARGE_SIDE
    return random_images(channels, *((_LARGE_SIDE, _LARGE_SIDE + 64) if large else (height, width)))


def imagenet_ids(labels: list[str]) -> list[str]:
    """The WordNet ids that name ImageNet's folders, if these are its thousand classes and timm is installed."""
    if len(labels) != 1000 or not (labels[0].startswith("tench") and labels[-1].startswith("toilet tissue")):
        return []
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        return []
    return list(ImageNetInfo().label_names())


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Report a missing model as an InputError, and an unreachable hub as a ServerError."""
    try:
        yield
    except prunery.PruneryError:
        raise
    except Exception as error:  # Each library, and each HTTP client under it, has its own exceptions.
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in _causes(error)}
        said = str(error).strip().partition("\n")[0][:300]
        if statuses & {401, 403, 404}:
            what = "the name and the revision" if "@" in name else "the name"
            remedy = (
                f"Check {what}. For a private or gated model, log in with `hf auth login`. A server does not use "
                "that login: give it the model's folder, or have its operator set PRUNERY_HUB_TOKEN."
            )
            raise InputError("model_not_found", f"The hub does not offer {name}.", remedy) from error
        if isinstance(error, OSError) or type(error).__module__.startswith("http"):
            remedy = "Check the worker's network, or export the model yourself and upload the .pt2."
            raise ServerError("hub_unreachable", f"{name} could not be downloaded: {said}", remedy) from error
        raise InputError("model_unsupported", f"{name} could not be loaded: {said}", EXPORT_IT) from error


@contextmanager
def loading(title: str) -> Iterator[None]:
    """Report what a library makes of files that it cannot use as an InputError."""
    try:
        yield
    except (prunery.PruneryError, MemoryError):
        raise
    except Exception as error:  # Libraries raise nearly every kind on settings and weights that are off.
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(
            "model_unsupported", f"{title} could not be loaded: {first_lines(error)}", EXPORT_IT
        ) from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _size_axes(tensor: Tensor) -> list[int]:
    """The length of tokens, or the height and width of images and their masks."""
    return [1] if tensor.ndim == 2 else [tensor.ndim - 2, tensor.ndim - 1]


def _call(loaded: LoadedModel, inputs: dict[str, Tensor]) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    return ((), inputs) if loaded.keywords else (tuple(inputs.values()), {})


def first_output(loaded: LoadedModel, inputs: dict[str, Tensor]) -> Tensor:
    args, kwargs = _call(loaded, inputs)
    with torch.no_grad():
        result = loaded.model.eval()(*args, **kwargs)
    while not isinstance(result, Tensor):
        result = next(iter(result.values() if isinstance(result, dict) else result))
    return result


def _at_other_size(loaded: LoadedModel) -> Tensor | None:
    """None if the model takes one size only."""
    try:
        return first_output(loaded, loaded.other_size)
    except (AssertionError, RuntimeError, ValueError):
        return None


def _reproduces(path: Path, inputs: dict[str, Tensor], expected: Tensor) -> bool:
    """Whether the export reproduces `expected` at another size. Tracing can silently specialise on a size."""
    network = as_original(read(path))
    signature = network.signature
    if not all(fits(inputs[name].shape[1:], info, signature) for name, info in signature.inputs.items()):
        return False
    try:
        with torch.no_grad():
            got = network(*(inputs[name] for name in signature.inputs))[0]
    except (RuntimeError, IndexError):
        return False
    return got.shape == expected.shape and bool((got - expected).abs().max() <= 1e-3 * expected.abs().max())
