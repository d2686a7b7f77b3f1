"""The values of the example's integer inputs, since invented offsets, lengths or indices may be invalid.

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


def read_examples(container: Container, model: str, inputs: Mapping[str, TensorInfo]) -> dict[str, Tensor]:
    """None where the bytes cannot be matched to the inputs, as when one is a view into a larger tensor."""
    member = f"data/sample_inputs/{model}.pt"
    wanted = {name for name, info in inputs.items() if _holds_indices(info)}
    if not wanted or member not in container or container.size_of(member) > MAX_TEXT_BYTES:
        return {}
    content = io.BytesIO(container.read_bytes(member))
    if not zipfile.is_zipfile(content):
        return {}
    example = Container(zipfile.ZipFile(content), len(content.getbuffer()))
    stored = {name: example.size_of(f"data/{name}") for name in example.names_under("data/")}
    if stored != {str(at): math.prod(info.sizes) * info.dtype.itemsize for at, info in enumerate(inputs.values())}:
        return {}
    return {
        name: example.read_storage(f"data/{at}").view(info.dtype).view(info.sizes)
        for at, (name, info) in enumerate(inputs.items())
        if name in wanted
    }


def _holds_indices(info: TensorInfo) -> bool:
    return info.dtype in (torch.int16, torch.int32, torch.int64) and 0 < math.prod(info.sizes) <= _MAX_VALUES
