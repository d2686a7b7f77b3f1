"""Refit layer after layer, by least squares, so that each gives the dense model's output from the input it now gets.

This is the asymmetric reconstruction of Zhang, Zou, He and Sun 2016, "Accelerating very deep convolutional networks".
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pruning.graph.network import downstream
from pruning.matmul import gram, quick_matmul
from pruning.repair.batch_norm import recalibrate
from pruning.repair.calibration import Calibration, Target, visit
from pruning.repair.sites import Site, SiteView, layer_names
from pruning.skips import note_skip
from pruning.structure.shrink import Candidate

_RECTIFIED_ROUNDS = 2
_STIFFNESS = 1.0
"""Ridge for each share of a layer's outputs that no fit explains. A loose fit to noisy inputs harms the next layers."""
_JUDGED_ROWS = 1024
"""Enough to tell that share."""
_WIDEST = 8192
"""A layer with more columns is fitted in blocks, since memory grows with their square."""
_BLOCK, _BLOCK_SWEEPS = 2048, 3
"""Larger blocks and more sweeps come closer to the whole fit, and take longer."""
_SPARSE_ROUNDS = (12, 8)
_ROUNDING = 1e-8
"""Of a column's squared mean. One that varies less is constant but for rounding, which a fit would blow up."""


@dataclass(frozen=True)
class FirstHalf:
    """A new layer before the dense model's `layer`. It has no target of its own, and is fitted from that layer's."""

    site: Site
    layer: str
    fit: Callable[[SiteView, Target], bool]


def repair(cut: Candidate, calibration: Calibration, halves: Sequence[FirstHalf] = ()) -> None:
    """For a cut that changes shapes."""
    refit(cut, calibration, halves=halves)
    # A refit leaves the best statistics in place. Only where there was none is recalibrating a gain.
    others = [entry for entry in calibration.analysis.ledger.consumers if entry.node not in calibration.sites]
    if not all(cut.alive[entry.axis.span].all() for entry in others):
        recalibrate(cut.network, calibration.batches, skip={site.norm for site in calibration.sites.values()})


@torch.no_grad()
@quick_matmul()
def refit(
    cut: Candidate,
    calibration: Calibration,
    densities: Mapping[str, float] | None = None,
    halves: Sequence[FirstHalf] = (),
) -> None:
    """Change the cut network's weights in place. `densities` gives the share of each named tensor to keep non-zero."""
    targets, densities, firsts = calibration.targets(), densities or {}, {h.site.consumer.node: h for h in halves}
    disturbed, failed = _disturbed(cut, calibration, densities, {half.layer for half in halves}), []
    sites, reached = calibration.sites | {node: half.site for node, half in firsts.items()}, None
    for view in visit(cut.network, sites, calibration.stepper(cut.network)):
        name = half.layer if (half := firsts.get(view.node.name)) else view.node.name
        while reached != name:
            reached, target = next(targets)
        density = densities.get(view.site.tensor, 1.0)
        if name in disturbed and not (half.fit(view, target) if half else refit_site(view, target, cut, density)):
            failed.append(name)
    # Targets are kept for the next cut only once all have been measured.
    deque(targets, maxlen=0)
    for nodes, reason in (
        (failed, "their inputs or their fit are not finite"),
        (_cut_without_a_site(cut, calibration, densities), "they share weights or are no plain linear or convolution"),
    ):
        if nodes:
            note_skip(f"Some layers were not repaired, because {reason}: {layer_names(calibration.analysis, nodes)}.")


def _cut_without_a_site(cut: Candidate, calibration: Calibration, densities: Mapping[str, float]) -> list[str]:
    analysis, present = calibration.analysis, {node.name for node in cut.network.graph.nodes}
    return [
        entry.node
        for entry in analysis.ledger.consumers
        if entry.node in present and entry.node not in calibration.sites
        if not cut.alive[entry.axis.span].all() or densities.get(analysis.coupling.weights[entry.weight], 1) < 1
    ]


def _disturbed(cut: Candidate, calibration: Calibration, densities: Mapping[str, float], split: set[str]) -> set[str]:
    """The nodes downstream of any change."""
    dense = calibration.analysis.network.graph
    present, found = {node.name for node in cut.network.graph.nodes}, set(split)
    for node in dense.nodes:
        site = calibration.sites.get(node.name)
        if site is not None:
            changed = not cut.alive[site.consumer.axis.span].all() or densities.get(site.tensor, 1) < 1
        else:
            changed = node.op == "call_function" and any(
                source.target in cut.indices and source.meta["info"].sizes[1:] for source in node.all_input_nodes
            )
        if changed or node.name not in present:
            found.add(node.name)
    return downstream(dense, found)


def refit_site(view: SiteView, target: Target, cut: Candidate, density: float = 1) -> bool:
    """False if the fit is not finite, which leaves the layer as it was."""
    start, gain = view.matrix, view.gain()
    kept = torch.as_tensor(cut.alive[view.site.outputs.span], device=start.device)
    y, offset = target.outputs[:, kept].float() - view.bias, view.offset()
    shortcut = view.shortcut() if target.shortcut is not None else None
    if shortcut and target.shortcut is not None:
        # Aim at the dense sum, so that this branch also makes up for what the stream lost earlier.
        stream = view.output_rows(shortcut, target.rows).float()
        y += (target.shortcut[:, kept] - stream) * gain / (gain.square() + gain.square().mean() / 100)
        offset = offset + stream
    # An output that a bias or a mask of -inf rules out is the same with any weights.
    y.nan_to_num_(0, 0, 0)
    is_rectified = view.site.rectified and (view.site.join is None or shortcut)
    off = y * gain + offset < 0

    def solve(channels: slice, columns: slice, others: Tensor | float) -> tuple[Tensor, Tensor]:
        """Fit some of the columns to what the `others` leave of the target."""
        x, rest = view.input_rows(target.rows, channels), y - others
        centred = view.site.can_shift or view.site.consumer.bias is not None
        fit = _Fit(x, start[..., columns], centred, start.shape[-1])
        if density < 1:
            return fit.solve_sparse(rest, gain, density)
        moments, some = fit.moments(rest), slice(None, None, -(-len(rest) // _JUDGED_ROWS))
        missed = ((fit.predict(*fit.solve(rest, moments), some) - rest[some]) * gain).square().mean()
        fit.stiffen(_STIFFNESS * (missed / (y * gain).var(0, correction=0).mean()).nan_to_num(0).clamp_max(1))
        matrix, shift = fit.solve(rest, moments)
        for _ in range(_RECTIFIED_ROUNDS if is_rectified else 0):
            # Where the dense unit is off, any value that leaves it off is as good as the dense one.
            guess = fit.predict(matrix, shift)
            excess = ((guess + others) * gain + offset).clamp_min(0) * gain / gain.square().clamp_min(1e-12)
            matrix, shift = fit.solve(torch.where(off, guess - excess, rest))
        return matrix, shift

    if start.shape[-1] <= _WIDEST:
        matrix, shift = solve(slice(None), slice(None), 0.0)
    else:
        matrix, shift = _solve_in_blocks(view, target, solve)
    is_finite = bool(matrix.isfinite().all() and shift.isfinite().all())
    if is_finite:
        view.write(matrix, shift)
    return is_finite


def _solve_in_blocks(
    view: SiteView, target: Target, solve: Callable[[slice, slice, Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Block coordinate descent, which holds only one block's inputs and covariance at a time."""
    matrix, blocks = view.matrix.clone(), view.blocks(_BLOCK)

    def part(channels: slice, columns: slice) -> Tensor:
        return (view.input_rows(target.rows, channels) @ matrix[..., columns].mT).transpose(0, 1).flatten(1)

    total = part(*blocks[0])
    for block in blocks[1:]:
        total += part(*block)
    for channels, columns in blocks * _BLOCK_SWEEPS:
        total -= part(channels, columns)
        matrix[..., columns], shift = solve(channels, columns, total)
        total += part(channels, columns)
    return matrix, shift


class _Fit:
    """Ridge regression from inputs [groups, rows, columns] to targets [rows, outputs]."""

    def __init__(self, x: Tensor, start: Tensor, centred: bool, columns: int) -> None:
        """`columns` counts the whole layer's, of which `x` may be a block."""
        self._mean = x.mean(1, keepdim=True) * centred
        self._x, self._start, self._centred = x.sub_(self._mean), start, centred
        rows = x.shape[1]
        self._gram = gram(x) / rows
        diagonal = self._gram.diagonal(dim1=1, dim2=2)
        # The fewer rows there are per column, the closer the fit is held to the weights that it started from.
        share = 3e-3 + 0.2 * (columns / rows) ** 2
        self._variance = diagonal.mean()
        self._ridge = self._variance * share + _ROUNDING * self._mean.square() + 1e-12
        diagonal.add_(self._ridge[:, 0])

    def stiffen(self, share: Tensor) -> None:
        self._ridge += self._variance * share
        self._gram.diagonal(dim1=1, dim2=2).add_(self._variance * share)
        del self._factor

    @cached_property
    def _factor(self) -> Tensor:
        return torch.linalg.cholesky_ex(self._gram).L

    def solve(self, y: Tensor, moments: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The matrix, and the shift of each output."""
        moments = (self.moments(y) if moments is None else moments) + self._ridge * self._start
        return self._with_shift(torch.cholesky_solve(moments.mT, self._factor).mT, y)

    def solve_sparse(self, y: Tensor, gain: Tensor, density: float) -> tuple[Tensor, Tensor]:
        gain = gain.abs().reshape(len(self._x), -1, 1)
        moments = self.moments(y) + self._ridge * self._start
        return self._with_shift(_solve_sparse(self._gram, moments, self._start, gain, density), y)

    def predict(self, matrix: Tensor, shift: Tensor, rows: slice = slice(None)) -> Tensor:
        return (self._x[:, rows] @ matrix.mT + self._mean @ matrix.mT).transpose(0, 1).flatten(1) + shift

    def moments(self, y: Tensor) -> Tensor:
        grouped = y.reshape(len(y), len(self._x), -1).permute(1, 2, 0)
        return grouped @ self._x / len(y)

    def _with_shift(self, matrix: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return matrix, y.mean(0) * self._centred - (self._mean @ matrix.mT).flatten()


def _solve_sparse(gram: Tensor, moments: Tensor, start: Tensor, gain: Tensor, density: float) -> Tensor:
    """The same fit with only a share of the weights non-zero: ADMM, tightening the mask gradually (Boža 2024)."""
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
