"""Random inputs that a model accepts."""

import torch
from torch import Tensor

from pruning.graph.network import Dynamic, Signature, TensorInfo


def sample_inputs(signature: Signature, batch: int | None = None, seed: int = 0) -> tuple[Tensor, ...]:
    """Inputs of the export's example sizes, with `batch` rows where the batch is dynamic."""
    resized = {} if batch is None else dict.fromkeys(_batch_symbols(signature), batch)
    generator = torch.Generator().manual_seed(seed)
    return tuple(_sample(name, info, resized, generator) for name, info in signature.inputs.items())


def _batch_symbols(signature: Signature) -> set[str]:
    """Export gives each input a batch symbol of its own unless an operator shows them to be equal."""
    leading = [info.shape[0] for info in signature.inputs.values() if info.shape]
    if not leading or not isinstance(batch := leading[0], Dynamic):
        return set()
    return {size.expression for size in leading if isinstance(size, Dynamic) and size.hint == batch.hint}


def _sample(name: str, info: TensorInfo, resized: dict[str, int], generator: torch.Generator) -> Tensor:
    sizes = [resized.get(size.expression, size.hint) if isinstance(size, Dynamic) else size for size in info.shape]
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
