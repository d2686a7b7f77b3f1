"""What the pruned graph computes on one call, for telling where a resized module first departs from it."""

import inspect
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunery._export import agree, first_lines, plain, tensors_in
from prunery._torch_internals import pytree

_SAMPLES = 64
"""The elements by which a tensor is recognised. Keeping every tensor whole would take gigabytes."""
_GOLDEN_RATIO = 1.6180339887
_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(__file__).parent)


class Watch(TorchFunctionMode):
    """Shows `see` each float tensor that a torch function returns."""

    def __init__(self, see: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in floats_in(result):
            self._see(tensor)
        return result


class Reference:
    def __init__(self, graph: Callable[..., Any], args: tuple, kwargs: dict[str, Any], names: Collection[str]) -> None:
        """`names` are those of the graph's arguments."""
        self._args, self._kwargs, self._names = args, kwargs, names
        seen: dict[torch.Size, list[Tensor]] = defaultdict(list)
        args, kwargs = cloned((args, kwargs))
        for tensor in floats_in((args, kwargs)):
            seen[tensor.shape].append(_sample(tensor))
        with torch.no_grad(), Watch(lambda tensor: seen[tensor.shape].append(_sample(tensor))):
            self._outputs = tensors_in(graph(*args, **kwargs))
        self._seen = {shape: torch.stack(samples) for shape, samples in seen.items()}

    @torch.no_grad()
    def call(self, model: nn.Module) -> Any:
        args, kwargs = cloned((self._args, self._kwargs))
        # Arguments go by name where they can, since an export of a wrapper may have had them in another order.
        by_name = set(self._names) <= inspect.signature(model.forward).parameters.keys()
        named = dict(zip(self._names, args, strict=False)) if by_name else {}
        return model(*args[len(named) :], **named, **kwargs)

    def has(self, tensor: Tensor) -> bool:
        """Whether the graph computes this tensor anywhere."""
        if tensor.shape not in self._seen:
            return False
        sample, tolerance = _sample(tensor), max(1e-3, 4 * torch.finfo(tensor.dtype).eps)
        return bool((self._seen[tensor.shape] - sample).abs().amax(1).min() <= tolerance * sample.abs().max())

    def compare(self, model: nn.Module) -> str | None:
        """What went wrong, if anything. The model may return more than the export kept."""
        try:
            outputs = tensors_in(plain(self.call(model)))
        except Exception as error:
            return f"fails with {type(error).__name__}{f': {first_lines(error)}' if str(error) else ''}"
        found = [any(agree(wanted, got.to(wanted.dtype)) for got in outputs) for wanted in self._outputs]
        # The export may be of a wrapper that goes on from the model's output, as pooling does.
        known = [bool(got.any()) and self.has(got) for got in floats_in(outputs)]
        is_inside = any(known[:1]) and (all(known) or not any(found))
        return None if all(found) or is_inside else "gives other outputs than model.pt2"

    def line_at_fault(self, model: nn.Module, suspects: Collection[str]) -> traceback.FrameSummary | None:
        """The first of the `suspects`, by their text, that computes something else; or else the line that raises."""
        wrong: list[traceback.FrameSummary] = []

        def see(tensor: Tensor) -> None:
            if not wrong and tensor.any() and not self.has(tensor):
                line = _last_line(traceback.extract_stack(limit=8))
                wrong.extend([line] if line and line.line in suspects else [])

        try:
            with Watch(see):
                self.call(model)
        except Exception as error:
            return wrong[0] if wrong else _last_line(traceback.extract_tb(error.__traceback__))
        return wrong[0] if wrong else None


def floats_in(nesting: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(nesting) if tensor.is_floating_point() and tensor.numel()]


def cloned(nesting: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, nesting)


def _last_line(frames: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, _NOT_THE_MODEL))]
    return own[-1] if own else None


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().take(_places(tensor.numel()).to(tensor.device)).float().nan_to_num(0, 0, 0)


@cache
def _places(count: int) -> Tensor:
    """Spread evenly, and in step with no axis."""
    return (torch.arange(1, _SAMPLES + 1, dtype=torch.float64) * _GOLDEN_RATIO % 1 * count).long()
