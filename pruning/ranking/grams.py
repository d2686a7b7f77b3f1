"""Each site's input covariance, from which follows what removing inputs costs and how the rest can stand in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pruning.matmul import gram
from pruning.repair.calibration import Calibration, Watcher
from pruning.repair.sites import SiteView, layer_names
from pruning.skips import note_skip

_WIDEST_WITH_TAPS = 1200
_WIDEST = 8192
_RIDGE = 1e-3


@dataclass(frozen=True)
class Gram:
    """A layer as `matrix` [rows, columns], each input index owning `taps` columns in a row.

    For a wide convolution the taps are folded into the rows instead, which treats every tap's channels as alike.
    """

    inverse: Tensor
    mean: Tensor
    variance: Tensor
    matrix: Tensor
    importance: Tensor
    """Per row, scaled so that a squared error of 1 is the layer's whole output."""
    taps: int
    folded: int

    def columns(self, indices: Tensor) -> Tensor:
        return (indices[..., None] * self.taps + torch.arange(self.taps, device=indices.device)).flatten(-2)

    def without(self, alive: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """The best weights [outputs, kept columns] for the inputs that remain, and the shift of each output."""
        gone, stay = (
            self.columns(torch.as_tensor(np.flatnonzero(side)).to(self.mean.device)) for side in (~alive, alive)
        )
        stand_in = torch.linalg.solve(self.inverse[gone][:, gone], self.inverse[gone][:, stay])
        matrix = self.matrix[:, stay] - self.matrix[:, gone] @ stand_in
        shift = self.matrix @ self.mean - matrix @ self.mean[stay]
        return matrix.reshape(-1, self.folded, len(stay)).mT.flatten(1), shift.reshape(-1, self.folded).sum(1)


@torch.no_grad()
def measure_grams(calibration: Calibration, watchers: Sequence[Watcher] = ()) -> dict[str, Gram]:
    """The `watchers` see each site too, which saves them running the dense model again."""
    grams, too_wide, failed = {}, [], []
    for view, target in calibration.visit_dense():
        for watch in watchers:
            watch(view, target)
        if view.groups > 1:
            continue
        if view.site.consumer.axis.size > _WIDEST:
            too_wide.append(view.node.name)
        elif found := _gram(view, target.rows):
            grams[view.node.name] = found
        else:
            failed.append(view.node.name)
    for nodes, reason in ((too_wide, f"they have over {_WIDEST:,} inputs"), (failed, "their inputs are not finite")):
        if nodes:
            names = layer_names(calibration.analysis, nodes)
            note_skip(f"Units were ranked and probed without the statistics of some layers, because {reason}: {names}.")
    return grams


def _gram(view: SiteView, rows: list[Tensor]) -> Gram | None:
    x, matrix, gain = view.input_rows(rows)[0], view.matrix[0], view.gain()
    width = view.site.consumer.axis.size
    taps, folded = matrix.shape[1] // width, 1
    if matrix.shape[1] > _WIDEST_WITH_TAPS and taps > 1:
        x = x.reshape(-1, width, taps)[..., taps // 2]
        matrix, gain = matrix.reshape(-1, width, taps).mT.flatten(0, 1), gain.repeat_interleave(taps)
        taps, folded = 1, taps
    mean = x.mean(0) * view.site.can_shift
    x = x - mean
    covariance = gram(x) / len(x)
    variance = covariance.diagonal().clone()
    energy = ((matrix @ covariance * matrix).sum(1) * gain.square()).sum()
    covariance.diagonal().add_(variance.mean() * (_RIDGE + 0.1 * (x.shape[1] / len(x)) ** 2) + 1e-12)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if failed or not energy.isfinite():
        return None
    importance = gain.abs() / energy.clamp_min(1e-20).sqrt()
    return Gram(torch.cholesky_inverse(factor), mean, variance, matrix, importance, taps, folded)
