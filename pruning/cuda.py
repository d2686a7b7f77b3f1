"""Asking a GPU what it is, and whether it works. `python -m pruning.cuda` prints that as JSON, for every card."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import conv2d

from prunery._export import first_lines
from prunery.errors import PruneryError
from pruning.cards import Card
from pruning.out_of_memory import is_out_of_memory

_DOCS = "docs/gpu.md lists the drivers and cards that work."


def card_at(device: str) -> Card | None:
    if not device.startswith("cuda"):
        return None
    card = torch.cuda.get_device_properties(device)
    return Card.of(card.total_memory, card.multi_processor_count, (card.major, card.minor))


def card_id(device: str) -> str:
    """The same in every process and container, which an index under CUDA_VISIBLE_DEVICES is not."""
    return str(torch.cuda.get_device_properties(device).uuid)


def check_card(device: str) -> Card:
    """Run real kernels on it, since torch also counts cards that it has no code for. The error says why it cannot."""
    count, index = _count_cards(), torch.device(device).index or 0
    if index >= count:
        raise _unusable(
            f"torch sees {count} GPU{'s' * (count != 1)}.", f"Give a device from cuda:0 to cuda:{count - 1}."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_right = _computes_right(device)
    except Exception as error:  # Triton's errors, and those of the compiler that it starts, share no base class.
        raise _explain(device, error) from error
    if not is_right:
        raise _unusable("Its test gave wrong numbers.", "Check the card and its driver with nvidia-smi.")
    card = card_at(device)
    assert card
    return card


def survey() -> list[dict[str, Any]]:
    """For each card its `device`, with its `id` or its `problem`. If none can be reached, one problem says why."""
    try:
        devices = [f"cuda:{index}" for index in range(_count_cards())]
    except PruneryError as error:
        return [{"device": "cuda", "problem": f"{error.detail} {error.remedy}"}]
    found = []
    for device in devices:
        try:
            check_card(device)
            found.append({"device": device, "id": card_id(device)})
        except PruneryError as error:
            found.append({"device": device, "problem": f"{error.detail} {error.remedy}"})
    return found


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN rounds the inputs of float32 convolutions and recurrent layers to 10 bits."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def has_tf32(device: str) -> bool:
    return device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 0)


def _count_cards() -> int:
    if torch.version.cuda is None and torch.version.hip is None:
        raise _unusable(f"torch {torch.__version__} was built without CUDA.", "Install a CUDA build of torch.")
    try:
        # `is_available` would answer only no. This raises the driver's own reason.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.init()
    except RuntimeError as error:
        remedy = f"This torch needs an NVIDIA driver for CUDA {torch.version.cuda}. {_DOCS}"
        raise _unusable(f"CUDA does not start: {_sentence(error)}", remedy) from error
    return torch.cuda.device_count()


def _computes_right(device: str) -> bool:
    """A kernel each of cuBLAS, cuDNN and torch itself, and an outer product, which torch 2.14 compiles with Triton."""

    def compute(x: torch.Tensor) -> torch.Tensor:
        images = conv2d((x @ x).view(1, 4, 16, 16), x[:4, :4].reshape(4, 4, 1, 1)).relu()
        return torch.bmm(images.reshape(2, -1, 1), x[:2, None]).cpu()

    values = torch.rand(32, 32, generator=torch.Generator().manual_seed(0))
    return torch.allclose(compute(values.to(device)), compute(values), rtol=1e-2)


def _explain(device: str, error: Exception) -> PruneryError:
    if is_out_of_memory(error):
        return _unusable("Its memory is full.", "End the programs that nvidia-smi shows on it, or give another card.")
    major, minor = torch.cuda.get_device_capability(device)
    built_for = torch.cuda.get_arch_list()
    # Code for one compute capability also runs on the later ones of its generation.
    if not {f"sm_{major}{earlier}" for earlier in range(minor + 1)} & {name.rstrip("af") for name in built_for}:
        detail = (
            f"{torch.cuda.get_device_name(device)} is sm_{major}{minor}, "
            f"and torch {torch.__version__} has kernels only for {', '.join(built_for)}."
        )
        return _unusable(detail, f"Install a build of torch that has them. {_DOCS}")
    return _unusable(f"A test kernel failed: {_sentence(error)}", f"Check the driver, and that gcc is there. {_DOCS}")


def _sentence(error: Exception) -> str:
    return first_lines(error).rstrip(".") + "."


def _unusable(detail: str, remedy: str) -> PruneryError:
    return PruneryError("device_unavailable", detail, remedy)


if __name__ == "__main__":
    print(json.dumps(survey()))
