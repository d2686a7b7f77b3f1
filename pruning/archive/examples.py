"""The values of the example's inputs: invented offsets or indices may be invalid, and pixels show their scale.

The file holds its example as `torch.save` wrote it: a zip of a pickle, which stays shut, and one member of raw bytes
for each tensor, numbered in the order of the inputs.
"""

import io
import math
import zipfile
from collections.abc import Mapping

import torch
from torch import Tensor

from pruning.archive.container import MAX_TEXT_BYTES, Container
from pruning.graph.network import TensorInfo

_MAX_VALUES = 2**20


def read_examples(
    container: Container, model: str, inputs: Mapping[str, TensorInfo]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The integer inputs, and some values of each float input. None where the bytes cannot be matched to the inputs.

    The bytes of a view are those of the larger tensor: of no use as indices, but as good a sample of pixels.
    """
    member = f"data/sample_inputs/{model}.pt"
    is_wanted = any(_holds_indices(info) or _holds_pixels(info) for info in inputs.values())
    if not is_wanted or member not in container or container.size_of(member) > MAX_TEXT_BYTES:
        return {}, {}
    content = io.BytesIO(container.read_bytes(member))
    if not zipfile.is_zipfile(content):
        return {}, {}
    example = Container(content, len(content.getbuffer()))
    stored = {name: example.size_of(f"data/{name}") for name in example.names_under("data/")}
    whole = {str(at): math.prod(info.sizes) * info.dtype.itemsize for at, info in enumerate(inputs.values())}
    if stored.keys() != whole.keys():
        return {}, {}
    indices, pixels = {}, {}
    for at, (name, info) in enumerate(inputs.items()):
        if _holds_indices(info) and stored == whole:
            indices[name] = example.read_storage(f"data/{at}").view(info.dtype).view(info.sizes)
        elif _holds_pixels(info) and stored[str(at)]:
            pixels[name] = (
                example.read_storage(f"data/{at}").view(info.dtype)[:_MAX_VALUES].to(torch.float32, copy=True)
            )
    return indices, pixels


def _holds_pixels(info: TensorInfo) -> bool:
    return info.dtype.is_floating_point and len(info.shape) > 1


def _holds_indices(info: TensorInfo) -> bool:
    return info.dtype in (torch.int16, torch.int32, torch.int64) and 0 < math.prod(info.sizes) <= _MAX_VALUES
