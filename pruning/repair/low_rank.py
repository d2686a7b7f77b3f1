"""The best pair of a given rank for a layer: a truncated SVD, in the metric of its inputs and of its outputs.

For convolutions this is Jaderberg, Vedaldi and Zisserman 2014; with a refit, Zhang, Zou, He and Sun 2016.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_RIDGE = 1e-4


@dataclass(frozen=True)
class Spectrum:
    errors: Tensor
    """What each rank removes of the weighted squared error, the most first."""
    first: Tensor
    """[rank, inputs times the kernel's rows]"""
    second: Tensor
    """[outputs, the kernel's columns, rank]"""

    def truncated(self, rank: int) -> tuple[Tensor, Tensor]:
        """Ranks that the layer does not have are zeros."""
        missing = max(0, rank - len(self.first))
        pad = torch.nn.functional.pad
        return pad(self.first[:rank], (0, 0, 0, missing)), pad(self.second[..., :rank], (0, missing))


def decompose(matrix: Tensor, inputs: Tensor, gradients: Tensor) -> Spectrum:
    """`matrix` is as `as_matrix` gives it, `inputs` has a row for each patch, and `gradients` is their covariance."""
    outputs, columns, width = matrix.shape
    scale, covariance = gradients.diagonal().mean(), inputs.T @ inputs / len(inputs)
    covariance.diagonal().add_(covariance.diagonal().mean() * (_RIDGE + 0.1 * (width / len(inputs)) ** 2) + 1e-12)
    root = torch.linalg.cholesky_ex(gradients / scale).L
    weighted = (root.T @ matrix.flatten(1)).view(outputs * columns, width)
    # The eigenvectors of the smaller side are enough, and take a fraction of an SVD's time.
    if len(weighted) <= width:
        squares, left = (x.flip(-1) for x in torch.linalg.eigh(weighted @ covariance @ weighted.T))
    else:
        whitened = weighted @ torch.linalg.cholesky_ex(covariance).L
        squares, right = (x.flip(-1) for x in torch.linalg.eigh(whitened.T @ whitened))
        left = torch.linalg.qr(whitened @ right).Q
    squares = squares.clamp_min(0)
    # Each half takes a root of the singular value, so that neither has too wide a range for int8.
    balance = (squares / squares[0].clamp_min(1e-30)).clamp_min(1e-8) ** 0.25
    second = torch.linalg.solve_triangular(root.T, (left * balance).reshape(outputs, -1), upper=True)
    return Spectrum(scale * squares, left.T @ weighted / balance[:, None], second.view(outputs, columns, -1))
