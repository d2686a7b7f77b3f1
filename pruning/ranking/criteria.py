"""The criteria that put a group's units in order of removal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pruning.graph.ledger import Axis, Ids
from pruning.ranking.grams import Gram
from pruning.structure.analysis import Analysis, Group

_ELIMINATION_ROUNDS = 48
_WIDEST_BATCHED = 64
"""Wider blocks are solved one by one: from about 150, batched LU breaks with several threads (pytorch#142815)."""


@dataclass(frozen=True)
class Ranking:
    order: Ids
    """Unit numbers, the first to go first."""
    errors: NDArray[np.float64]
    """`errors[n]` is the error after the first n are gone, on a scale of the group's own."""

    def keep(self, width: int) -> Ids:
        return np.sort(self.order[len(self.order) - width :])


Criterion = Callable[[Analysis, Group, Mapping[str, Gram]], Ranking]
CRITERIA: dict[str, Criterion] = {}


def criterion(function: Criterion) -> Criterion:
    CRITERIA[function.__name__] = function
    return function


@criterion
def l1(analysis: Analysis, group: Group, grams: Mapping[str, Gram]) -> Ranking:
    """The smallest weights go first (Li and others 2017, "Pruning filters for efficient ConvNets")."""
    return _by_score([weights.abs().sum(1) for weights in _unit_weights(analysis, group)], group)


@criterion
def l2(analysis: Analysis, group: Group, grams: Mapping[str, Gram]) -> Ranking:
    return _by_score([weights.square().sum(1) for weights in _unit_weights(analysis, group)], group)


@criterion
def fpgm(analysis: Analysis, group: Group, grams: Mapping[str, Gram]) -> Ranking:
    """Filter pruning by geometric median (He et al. 2019): the units nearest to all the others go first."""
    return _by_score([torch.cdist(weights, weights).sum(1) for weights in _unit_weights(analysis, group)], group)


@criterion
def reconstruction(analysis: Analysis, group: Group, grams: Mapping[str, Gram]) -> Ranking:
    """Next to go is the unit that the others can best stand in for (Hassibi and Stork 1993)."""
    readers = [
        _Reader(gram, places)
        for consumer in analysis.ledger.consumers
        if (gram := grams.get(consumer.node)) and (places := _places(analysis, group, consumer.axis)) is not None
    ]
    if not readers:
        return l2(analysis, group, grams)
    left, order, counts, errors = np.arange(group.width), [], [0], [0.0]
    while len(left):
        scores = torch.stack([reader.scores() for reader in readers]).sum(0).cpu().numpy()
        going = np.argsort(scores, kind="stable")[: -(-group.width // _ELIMINATION_ROUNDS)]
        errors.append(errors[-1] + max(sum(reader.remove(going) for reader in readers), 1e-12))
        order += left[going].tolist()
        counts.append(len(order))
        left = np.delete(left, going)
    return Ranking(np.array(order), np.interp(np.arange(group.width + 1), counts, errors))


class _Reader:
    """One layer's columns for the units that are left, as [unit, column of the unit]."""

    def __init__(self, gram: Gram, places: Ids) -> None:
        columns = gram.columns(torch.as_tensor(places, device=gram.inverse.device))
        self._each, flat = columns.shape[1], columns.flatten()
        dtype = torch.float64 if len(flat) <= 1024 else torch.float32
        self._inverse = gram.inverse[flat][:, flat].to(dtype)
        self._weights = (gram.matrix[:, flat] * gram.importance[:, None]).T.contiguous().to(dtype)

    def scores(self) -> Tensor:
        """The error that removing each unit would add."""
        units, each = len(self._weights) // self._each, self._each
        blocks = self._inverse.view(units, each, units, each).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weights = self._weights.view(units, each, -1)
        if each == 1:
            solved = weights / blocks
        elif each <= _WIDEST_BATCHED:
            solved = torch.linalg.solve_ex(blocks, weights).result
        else:
            solved = torch.stack([torch.linalg.solve_ex(*pair).result for pair in zip(blocks, weights, strict=True)])
        return (solved * weights).sum((1, 2)).abs().nan_to_num(0).double()

    def remove(self, units: Ids) -> float:
        """Returns the error added."""
        going = torch.zeros(len(self._weights) // self._each, dtype=torch.bool, device=self._weights.device)
        going[units] = True
        going = going.repeat_interleave(self._each)
        gone, stay = going.nonzero()[:, 0], (~going).nonzero()[:, 0]
        rows, weights = self._inverse[gone], self._weights[gone]
        block, across = torch.linalg.inv_ex(rows[:, gone]).inverse, rows[:, stay]
        solved = block @ weights
        self._weights = self._weights[stay].addmm_(across.T, solved, alpha=-1)
        self._inverse = self._inverse[stay].index_select(1, stay).addmm_(across.T, block @ across, alpha=-1)
        return float((solved * weights).sum().nan_to_num(0))


def _places(analysis: Analysis, group: Group, axis: Axis) -> Ids | None:
    """[unit, its indices on the axis], or None if the group is not on it."""
    here = analysis.units.of_id[axis.span]
    if not (here == group.units[0]).any():
        return None
    mine = np.flatnonzero(np.isin(here, group.units))
    return mine[np.argsort(analysis.locate(axis)[1][mine], kind="stable")].reshape(group.width, -1)


def _unit_weights(analysis: Analysis, group: Group) -> list[Tensor]:
    """For each axis of a weight that the group lies on, [unit, its weights]."""
    found, tensors = [], analysis.applied_weights
    for name, axes in analysis.coupling.tensors.items():
        tensor = tensors[name]
        if tensor.squeeze().ndim < 2 or not isinstance(tensor, nn.Parameter):
            continue
        for dim, axis in enumerate(axes):
            if (places := _places(analysis, group, axis)) is not None:
                found.append(tensor.detach().movedim(dim, 0)[places].flatten(1).float())
    return found


def _by_score(scores: list[Tensor], group: Group) -> Ranking:
    """Each tensor has the same say, whatever the scale of its weights."""
    total = np.full(group.width, 1e-12)
    for score in scores:
        total += (score / score.sum().clamp_min(1e-20)).double().cpu().numpy()
    order = np.argsort(total, kind="stable")
    return Ranking(order, np.concatenate([[0], np.cumsum(total[order])]))
