"""Refit layer after layer, by least squares, so that each gives the dense model's output from the input it now gets."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from pruning.graph.shrink import Cut
from pruning.repair.calibration import Calibration, Target, visit
from pruning.repair.sites import SiteView

_RECTIFIED_ROUNDS = 2
_WIDEST = 8192
_SPARSE_ROUNDS = (12, 8)


@torch.no_grad()
def refit(cut: Cut, calibration: Calibration, densities: Mapping[str, float] | None = None) -> None:
    """Change the cut network's weights in place. `densities` gives the share of each named tensor to keep non-zero."""
    targets, densities = calibration.targets, densities or {}
    disturbed = _disturbed(cut, calibration, densities)
    for view in visit(cut.network, calibration.sites, calibration.stepper(cut.network)):
        if view.node.name in disturbed and view.matrix.shape[-1] <= _WIDEST:
            _refit_site(view, targets[view.node.name], cut, densities.get(view.site.tensor, 1.0))


def _disturbed(cut: Cut, calibration: Calibration, densities: Mapping[str, float]) -> set[str]:
    """The nodes downstream of any change."""
    dense = calibration.analysis.network.graph
    present, found = {node.name for node in cut.network.graph.nodes}, set[str]()
    for node in dense.nodes:
        site = calibration.sites.get(node.name)
        if site is not None:
            changed = not cut.alive[site.consumer.axis.span].all() or densities.get(site.tensor, 1) < 1
        else:
            changed = node.op == "call_function" and any(
                source.target in cut.indices and source.meta["info"].sizes[1:] for source in node.all_input_nodes
            )
        if changed or node.name not in present or any(source.name in found for source in node.all_input_nodes):
            found.add(node.name)
    return found


def _refit_site(view: SiteView, target: Target, cut: Cut, density: float) -> None:
    x, start, gain = view.input_rows(target.rows), view.matrix, view.gain()
    kept = torch.as_tensor(cut.alive[view.site.outputs.span], device=x.device)
    y, offset = target.outputs[:, kept].float() - view.bias, view.offset()
    shortcut = view.shortcut() if target.shortcut is not None else None
    if shortcut and target.shortcut is not None:
        # Aim at the dense sum, so that this branch also makes up for what the stream lost earlier.
        stream = view.output_rows(shortcut, target.rows).float()
        y += (target.shortcut[:, kept] - stream) * gain / (gain.square() + gain.square().mean() / 100)
        offset = offset + stream

    fit = _Fit(x, start, centred=view.site.can_shift or view.site.consumer.bias is not None)
    if density < 1:
        matrix, shift = fit.solve_sparse(y, gain, density)
    else:
        matrix, shift = fit.solve(y)
        is_rectified = view.site.rectified and (view.site.join is None or shortcut)
        off = y * gain + offset < 0
        for _ in range(_RECTIFIED_ROUNDS if is_rectified else 0):
            # Where the dense unit is off, any value that leaves it off is as good as the dense one.
            guess = fit.predict(matrix, shift)
            excess = (guess * gain + offset).clamp_min(0) * gain / gain.square().clamp_min(1e-12)
            matrix, shift = fit.solve(torch.where(off, guess - excess, y))
    if matrix.isfinite().all() and shift.isfinite().all():
        view.write(matrix, shift)


class _Fit:
    """Ridge regression from inputs [groups, rows, columns] to targets [rows, outputs]."""

    def __init__(self, x: Tensor, start: Tensor, centred: bool) -> None:
        self._mean = x.mean(1, keepdim=True) * centred
        self._x, self._start, self._centred = x.sub_(self._mean), start, centred
        rows, columns = x.shape[1:]
        self._gram = x.mT @ x / rows
        diagonal = self._gram.diagonal(dim1=1, dim2=2)
        # The fewer rows there are per column, the closer the fit is held to the weights that it started from.
        self._ridge = diagonal.mean() * (3e-3 + 0.2 * (columns / rows) ** 2) + 1e-12
        diagonal.add_(self._ridge)

    @cached_property
    def _factor(self) -> Tensor:
        return torch.linalg.cholesky_ex(self._gram).L

    def solve(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix, and the shift of each output."""
        return self._with_shift(torch.cholesky_solve(self._moments(y).mT, self._factor).mT, y)

    def solve_sparse(self, y: Tensor, gain: Tensor, density: float) -> tuple[Tensor, Tensor]:
        gain = gain.abs().reshape(len(self._x), -1, 1)
        return self._with_shift(_solve_sparse(self._gram, self._moments(y), self._start, gain, density), y)

    def predict(self, matrix: Tensor, shift: Tensor) -> Tensor:
        return (self._x @ matrix.mT + self._mean @ matrix.mT).transpose(0, 1).flatten(1) + shift

    def _moments(self, y: Tensor) -> Tensor:
        grouped = y.reshape(len(y), len(self._x), -1).permute(1, 2, 0)
        return grouped @ self._x / len(y) + self._ridge * self._start

    def _with_shift(self, matrix: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return matrix, y.mean(0) * self._centred - (self._mean @ matrix.mT).flatten()


def _solve_sparse(gram: Tensor, moments: Tensor, start: Tensor, gain: Tensor, density: float) -> Tensor:
    """The same fit with only a share of the weights non-zero: ADMM, with the mask tightened gradually."""
    scale = gram.diagonal(dim1=1, dim2=2).sqrt()[:, None]
    gram, moments = gram / (scale.mT * scale), moments / scale
    gram.diagonal(dim1=1, dim2=2).add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(gram).L)
    matrix, carry = start * scale, torch.zeros_like(start)
    mask = torch.ones_like(start, dtype=torch.bool)
    tightening, settling = _SPARSE_ROUNDS
    for step in range(1, tightening + settling + 1):
        if step <= tightening:
            share = density + (1 - density) * (1 - step / tightening) ** 3
            mask = largest((matrix + carry) * gain, round(share * matrix.numel()))
        sparse = (matrix + carry) * mask
        carry += matrix - sparse
        matrix = (moments + sparse - carry) @ inverse
    return (matrix + carry) * mask / scale


def largest(values: Tensor, count: int) -> Tensor:
    """A mask of the `count` values of greatest magnitude."""
    flat = values.abs().flatten()
    mask = torch.zeros_like(flat, dtype=torch.bool)
    mask[flat.topk(count, sorted=False).indices] = True
    return mask.reshape(values.shape)
