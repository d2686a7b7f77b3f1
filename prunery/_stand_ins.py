"""Choose the modules that a dropped branch's stand-ins replace, from one run of the dense model."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunery._export import tensors_in
from prunery._layer_sizes import CONVOLUTIONS
from prunery._reference import Reference
from prunery._resizing import Edits, find


@dataclass(frozen=True)
class _Zeros:
    """A module that gave zeros, once the dropped weights were zero. One that also adds the shortcut does not."""

    given: tuple[int, ...]
    made: tuple[int, ...]
    tuple_length: int


class DenseRun:
    def __init__(self, model: nn.Module, called: str, dropped: Collection[str], reference: Reference) -> None:
        """Zeroes the dropped tensors, and leaves hooks behind: give it a copy."""
        self.inputs: dict[str, list[tuple[int, ...]]] = {}
        self._zeros: dict[str, _Zeros] = {}
        self._dropped = dropped
        for name, parameter in model.named_parameters():
            if name in dropped:
                parameter.detach().zero_()
        for path, module in model.named_modules():
            module.register_forward_hook(partial(self._record, path), with_kwargs=True)
        reference.call(find(model, called))

    def stand_ins(self, model: nn.Module, whole: bool) -> tuple[Edits, dict[str, int]]:
        """Also the widths that their zeros may need. `whole` replaces the largest parts, and not layer by layer."""
        edits, widths = Edits(dropped=list(self._parts(model, "", whole))), {}
        for path in edits.dropped:
            if isinstance(table := find(model, path), nn.Embedding) and path in self.inputs:
                edits.attributes[f"{path}.zeros_axis"], widths[path] = len(self.inputs[path][0]), table.embedding_dim
            zeros = self._zeros.get(path)
            if zeros is None:
                continue
            is_image = any(isinstance(inner, CONVOLUTIONS) for inner in find(model, path).modules())
            axis = 1 if is_image and len(zeros.made) > 2 else -1
            if zeros.tuple_length:
                edits.attributes[f"{path}.tuple_length"] = zeros.tuple_length
            if axis == 1 and (stride := round(zeros.given[-1] / zeros.made[-1])) > 1:
                edits.attributes[f"{path}.zeros_stride"] = stride
            # Layer by layer, the code in between still runs and expects the dense widths. A norm follows its input.
            keeps_width = not whole and any(weight.ndim > 1 for weight in find(model, path).parameters())
            if zeros.given[axis] != zeros.made[axis] or keeps_width:
                edits.attributes[f"{path}.zeros_axis"], widths[path] = axis, zeros.made[axis]
            if keeps_width:
                edits.attributes[f"{path}.zeros_width"] = zeros.made[axis]
        return edits, widths

    def _record(self, path: str, _module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        shapes = self.inputs.setdefault(path, [tuple(tensor.shape) for tensor in tensors_in((args, kwargs))])
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and shapes and len(shapes[0]) == first.ndim > 0 and not first.any():
            self._zeros[path] = _Zeros(shapes[0], tuple(first.shape), len(result) if first is not result else 0)

    def _parts(self, module: nn.Module, prefix: str, whole: bool) -> Iterator[str]:
        # A branch's own scale, such as ConvNeXt's, now multiplies zeros.
        yield from (
            prefix + name for name, _ in module.named_parameters(recurse=False) if prefix + name in self._dropped
        )
        for name, child in module.named_children():
            gone = [f"{prefix}{name}.{inner}" in self._dropped for inner, _ in child.named_parameters()]
            is_layer = not any(True for inner in child.children() for _ in inner.parameters())
            if gone and all(gone) and (is_layer or (whole and prefix + name in self._zeros)):
                yield prefix + name
            elif any(gone):
                yield from self._parts(child, f"{prefix}{name}.", whole)
