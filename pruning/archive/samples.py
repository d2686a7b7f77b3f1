"""Inputs that a model accepts: random, but for the integers that its export's example gave."""

import torch
from torch import Tensor

from prunery._other_sizes import resized
from pruning.graph.network import Dynamic, Signature, TensorInfo


def sample_inputs(signature: Signature, batch: int | None = None, seed: int = 0) -> tuple[Tensor, ...]:
    """Inputs of the export's example sizes, with `batch` rows where the batch is dynamic."""
    symbols = {} if batch is None else dict.fromkeys(_batch_symbols(signature), batch)
    generator = torch.Generator().manual_seed(seed)
    return tuple(
        _sample(name, info, symbols, signature.examples.get(name), generator) for name, info in signature.inputs.items()
    )


def _batch_symbols(signature: Signature) -> set[str]:
    """Export gives each input a batch symbol of its own unless an operator shows them to be equal."""
    pairs = zip(signature.inputs.values(), signature.input_axes, strict=True)
    sizes = (info.shape[axis] for info, axis in pairs if axis is not None)
    return {size.expression for size in sizes if isinstance(size, Dynamic)}


def _sample(
    name: str, info: TensorInfo, symbols: dict[str, int], example: Tensor | None, generator: torch.Generator
) -> Tensor:
    sizes = [symbols.get(size.expression, size.hint) if isinstance(size, Dynamic) else size for size in info.shape]
    # A matrix of zeros is a placeholder, on which the proofs could not tell one position from another.
    if example is not None and (example.ndim < 2 or example.any()):
        for axis, size in enumerate(sizes):
            example = resized(example, axis, size)
        return example.clone()
    # A row that is masked out entirely turns attention into NaN.
    if "mask" in name:
        return torch.full(sizes, "padding" not in name, dtype=info.dtype)
    if info.dtype.is_floating_point or info.dtype.is_complex:
        return torch.randn(sizes, generator=generator).to(info.dtype)
    # Some models have a single token type.
    if "type_ids" in name:
        return torch.zeros(sizes, dtype=info.dtype)
    is_image = info.dtype == torch.uint8 and len(sizes) > 3
    return torch.randint(256 if is_image else 2, sizes, generator=generator).to(info.dtype)
