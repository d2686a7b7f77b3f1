"""Replaying the training step from a CUDA graph, once a first replay has been shown to equal an eager step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prunery._export import first_lines
from pruning import cuda_graphs
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.skips import note_skip
from pruning.training.step import StepInputs, TrainingStep

_TOLERANCE = 0.1
"""Of what a step changes. Kernels that add in no fixed order differ by far less, and a wrong graph by about all."""


class ReplayedStep:
    """It is called like the step. All batches must have one shape."""

    def __init__(self, step: TrainingStep) -> None:
        self._step, self._calls = step, 0
        self._replay: Callable[[], Tensor] | None = None
        self._held: list[Tensor] = []
        """The graph's own inputs."""

    def __call__(self, inputs: StepInputs, rate: Tensor) -> Tensor:
        self._calls += 1
        if self._replay:
            _copy(self._held, [*inputs.tensors(), rate])
            return self._replay().clone()
        if self._calls <= cuda_graphs.WARM_UP_CALLS:
            with cuda_graphs.on_side_stream():
                return self._step(inputs, rate)
        if self._calls == cuda_graphs.WARM_UP_CALLS + 1:
            return self._record_and_compare(inputs, rate)
        return self._step(inputs, rate)

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    def _record_and_compare(self, inputs: StepInputs, rate: Tensor) -> Tensor:
        """Takes this step eagerly and then again from the graph, and keeps the eager result."""
        state = self._step.state()
        before = _snapshot(state)
        divergence = self._step(inputs, rate)
        eager, own_inputs, own_rate = _snapshot(state), inputs.map(torch.clone), rate.clone()
        try:
            replay = cuda_graphs.record(lambda: self._step(own_inputs, own_rate))
            _copy(state, before)
            replay()
            cause = None if _is_same_change(before, eager, _snapshot(state)) else "a replay differed from an eager step"
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            cause = f"the step cannot be recorded: {first_lines(error)}"
        _copy(state, eager)
        if cause:
            note_eager_training(cause)
        else:
            self._replay, self._held = replay, [*own_inputs.tensors(), own_rate]
        return divergence


def note_eager_training(cause: str) -> None:
    note_skip(f"Fine-tuning took slower steps, without a CUDA graph, because {cause.rstrip('.')}.")


def _snapshot(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On the host, since the card's memory is planned for one copy."""
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


@torch.no_grad()
def _copy(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def _is_same_change(before: Sequence[Tensor], eager: Sequence[Tensor], replayed: Sequence[Tensor]) -> bool:
    """Nine tensors in ten will do, since one whose gradient is only rounding error moves at random."""
    each = zip(before, eager, replayed, strict=True)
    agree = [bool((other - one).float().norm() <= _TOLERANCE * (one - was).float().norm()) for was, one, other in each]
    return sum(agree) >= 0.9 * len(agree)
