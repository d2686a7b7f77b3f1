"""Refit layer after layer, by least squares, so that each gives the dense model's output from the input it now gets."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pruning.graph.shrink import Cut
from pruning.repair.calibration import Calibration, Target, visit
from pruning.repair.sites import SiteView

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
    y = target.outputs[:, kept].float() - view.bias
    shortcut = view.shortcut()
    if shortcut and target.shortcut is not None:
        # Aim at the dense sum, so that this branch also makes up for what the stream lost earlier.
        lost = target.shortcut[:, kept].float() - view.output_rows(shortcut, target.rows)
        y += lost * gain / (gain.square() + gain.square().mean() / 100)
    y = y.reshape(len(y), view.groups, -1).transpose(0, 1)

    centred = view.site.can_shift or view.site.consumer.bias is not None
    x_mean, y_mean = (value.mean(1, keepdim=True) * centred for value in (x, y))
    x, y = x - x_mean, y - y_mean
    rows, columns = x.shape[1:]
    gram, moments = x.mT @ x / rows, y.mT @ x / rows
    # The fewer rows there are per column, the closer the fit is held to the weights that it started from.
    ridge = gram.diagonal(dim1=1, dim2=2).mean() * (1e-3 + 0.2 * (columns / rows) ** 2) + 1e-12
    gram.diagonal(dim1=1, dim2=2).add_(ridge)
    moments += ridge * start
    if density < 1:
        matrix = _solve_sparse(gram, moments, start, gain.abs().reshape(view.groups, -1, 1), density)
    else:
        matrix = torch.cholesky_solve(moments.mT, torch.linalg.cholesky_ex(gram).L).mT
    if matrix.isfinite().all():
        view.write(matrix, y_mean - x_mean @ matrix.mT)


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
