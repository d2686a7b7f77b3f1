"""Measuring, on a few rows, how far one change moves the dense model's outputs."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from torch import Tensor

from pruning.data.batch import Batch
from pruning.graph.head_starts import HeadStarts
from pruning.graph.network import Network
from pruning.graph.stepping import Stepper
from pruning.ranking.grams import Gram, measure_grams
from pruning.repair.calibration import Calibration, Watcher
from pruning.scoring import Model, Scorer
from pruning.structure.analysis import Analysis

_FLOOR = 1e-9
_HEAD_STARTS = 12


class Prober:
    def __init__(self, calibration: Calibration, scorer_for: Callable[[int], Scorer], rows: int) -> None:
        self.calibration, self._scorer_for = calibration, scorer_for
        self.grams: dict[str, Gram] = {}
        self._head_starts: HeadStarts | None = None
        self._use(rows)

    def calibrate(self, watchers: Sequence[Watcher]) -> None:
        self.grams = measure_grams(self.calibration, watchers)

    def with_more_rows(self, times: int) -> Self:
        """For a change at the model's very start, where no head start helps."""
        larger = copy.copy(self)
        larger._use(times * self._rows)
        larger._head_starts = HeadStarts(self.calibration.analysis.network, larger.inputs(), ())
        return larger

    def inputs(self) -> list[list[Tensor]]:
        """Copies, since a graph may write to its inputs."""
        return [[tensor.clone() for tensor in batch.inputs] for batch in self._batches]

    def stepper(self, network: Network) -> Stepper:
        """Over the prober's batches. It skips what the network still shares with the dense model."""
        if self._head_starts is None:
            analysis = self.calibration.analysis
            self._head_starts = HeadStarts(analysis.network, self.inputs(), _places(analysis))
        return self._head_starts.stepper(network)

    def divergence(self, outputs: list[list[Tensor]]) -> float:
        """Of a model's outputs for each batch of `inputs`."""
        pairs = enumerate(zip(outputs, self._batches, strict=True))
        return max(float(np.mean([self._scorer.divergence(got, at, batch) for at, (got, batch) in pairs])), _FLOOR)

    def outputs_of(self, network: Network) -> list[list[Tensor]]:
        deque((stepper := self.stepper(network)).pausing_at(()), maxlen=0)
        return stepper[network.graph.output_node().name]

    def divergence_of(self, model: Model) -> float:
        if isinstance(model, Network):
            return self.divergence(self.outputs_of(model))
        return self.divergence([model(*inputs) for inputs in self.inputs()])

    def _use(self, rows: int) -> None:
        self._rows, self._scorer = rows, self._scorer_for(rows)
        self.task = self._scorer.task
        self._batches: list[Batch] = list(self._scorer.batches())


def _places(analysis: Analysis) -> list[str]:
    """Where probes' changes begin: at residual branches, or else at layers."""
    order = [node.name for node in analysis.network.graph.nodes if node.op == "call_function"]
    stored = analysis.coupling.weights
    starts = [
        next(name for name in order if name in branch.nodes and name not in stored) for branch in analysis.branches
    ]
    starts = starts or [layer.node for layer in analysis.layers[1:]]
    return starts[:: max(1, len(starts) // _HEAD_STARTS)]
