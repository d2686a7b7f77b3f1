"""Tensors from raw bytes, and the shapes that the file records for the graph's values."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pruning.archive.container import Container
from pruning.archive.grammar import check_tensor_names, size_expression
from pruning.archive.refusals import damaged, expect, quote, too_large, unsupported, variant
from pruning.graph.network import Dynamic, TensorInfo

DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    9: torch.complex32,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
    28: torch.uint16,
    29: torch.float8_e4m3fn,
    30: torch.float8_e5m2,
    34: torch.uint32,
    35: torch.uint64,
}
STRIDED = 7
MAX_RANK = 64
# A size that depends on the input's values, such as the length of `nonzero`, has no example.
UNKNOWN_SIZE_HINT = 2


@dataclass(frozen=True)
class _View:
    """Where a tensor lies in its member. Names with equal views of one member are tied."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def read_dtype(code: Any) -> torch.dtype:
    if expect(code, int) not in DTYPES:
        raise unsupported(f"The model uses an unknown data type (code {code}).", "Export it in float32.")
    return DTYPES[code]


def read_info(meta: Any) -> TensorInfo:
    if meta["layout"] != STRIDED:
        raise unsupported("The model holds sparse or mkldnn tensors.", "Call to_dense() on them and export it again.")
    if len(expect(meta["sizes"], list)) > MAX_RANK:
        raise damaged(f"a tensor has more than {MAX_RANK} axes")
    return TensorInfo(tuple(map(_read_size, meta["sizes"])), read_dtype(meta["dtype"]))


def read_tensors(container: Container, model: str) -> dict[str, Tensor]:
    """Parameters, buffers and constants on the CPU, whatever device they were saved from."""
    members: dict[str, dict[str, Any]] = defaultdict(dict)
    for kind in ("weights", "constants"):
        for name, entry in container.read_json(f"data/{kind}/{model}_{kind}_config.json")["config"].items():
            if entry["use_pickle"]:
                raise unsupported(
                    f"{quote(name)} is stored as a pickle, as quantised tensors and custom objects are. "
                    "Prunery never loads one.",
                    "Export the model with plain tensors, and quantise after pruning.",
                )
            members[f"data/{kind}/{expect(entry['path_name'], str)}"][name] = entry
    views = {name: _read_view(entry["tensor_meta"]) for entries in members.values() for name, entry in entries.items()}
    check_tensor_names(views)
    if sum(math.prod(view.sizes) * view.dtype.itemsize for view in views.values()) > container.byte_limit:
        cause = f"its tensors are far larger than the bytes that it holds, and the limit is {container.byte_limit:,}"
        raise too_large(cause, "Call contiguous() on expanded buffers, and export the model again.")

    tensors = {}
    for member, entries in members.items():
        storage, built = container.read_storage(member), dict[_View, Tensor]()
        # Parameters first, so that a tensor that is also known as a buffer stays trainable.
        for name, entry in sorted(entries.items(), key=lambda item: not item[1]["is_param"]):
            view = views[name]
            if view not in built:
                values = _materialise(name, view, storage)
                trains = expect(entry["tensor_meta"]["requires_grad"], bool)
                built[view] = nn.Parameter(values, trains) if entry["is_param"] else values
            tensors[name] = built[view]
    return tensors


def _read_size(size: Any) -> int | Dynamic:
    kind, value = variant(size)
    if kind == "as_int":
        return _count(value)
    text, factor = size_expression(expect(value["expr_str"], str))
    return Dynamic(text, UNKNOWN_SIZE_HINT if value.get("hint") is None else _count(value["hint"]["as_int"]), factor)


def _count(value: Any) -> int:
    if not 0 <= expect(value, int) < 2**63:
        raise damaged(f"{quote(value)} cannot be a size")
    return value


def _read_view(meta: Any) -> _View:
    info = read_info(meta)
    strides = tuple(_count(stride["as_int"]) for stride in meta["strides"])
    if info.sizes != info.shape or len(strides) != len(info.shape):
        raise damaged("a stored tensor has no definite shape")
    return _View(info.dtype, info.sizes, strides, _count(meta["storage_offset"]["as_int"]))


def _materialise(name: str, view: _View, storage: Tensor) -> Tensor:
    if 0 in view.sizes:
        return torch.empty(view.sizes, dtype=view.dtype)
    if not len(storage):
        raise unsupported(
            f"The file holds no values for {quote(name)}, as when a model is exported from the meta device.",
            "Load the weights, then export the model again.",
        )
    last = view.offset + sum((size - 1) * stride for size, stride in zip(view.sizes, view.strides, strict=True))
    needed = (last + 1) * view.dtype.itemsize
    if needed > len(storage):
        raise damaged(f"{quote(name)} needs {needed:,} bytes and has {len(storage):,}")
    # The clone keeps the memory format, and lets go of the rest of a storage that the tensor was a slice of.
    return storage[:needed].view(view.dtype).as_strided(view.sizes, view.strides, view.offset).clone()
