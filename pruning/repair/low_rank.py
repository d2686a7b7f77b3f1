"""The best pair of a given rank for a layer: a truncated SVD, in the metric of its inputs and of its outputs.

For convolutions this is Jaderberg, Vedaldi and Zisserman 2014; with a refit, Zhang, Zou, He and Sun 2016.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pruning.matmul import gram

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
    scale, share = gradients.diagonal().mean(), _RIDGE + 0.1 * (width / len(inputs)) ** 2
    ridge, root = share * inputs.square().mean() + 1e-12, torch.linalg.cholesky_ex(gradients / scale).L
    weighted = (root.T @ matrix.flatten(1)).view(outputs * columns, width)
    # The eigenvectors of the smaller side are enough, and take a fraction of an SVD's time.
    if 2 * len(weighted) <= width:
        results = inputs @ weighted.T
        squares, left = _eigenvectors(gram(results) / len(inputs) + ridge * gram(weighted.T))
    else:
        covariance = gram(inputs) / len(inputs)
        covariance.diagonal().add_(ridge)
        whitened = weighted @ torch.linalg.cholesky_ex(covariance).L
        is_wide = len(weighted) <= width
        squares, vectors = _eigenvectors(gram(whitened.T if is_wide else whitened))
        left = vectors if is_wide else torch.linalg.qr(whitened @ vectors).Q
    squares = squares.clamp_min(0)
    # Each half takes a root of the singular value, so that neither has too wide a range for int8.
    balance = (squares / squares[0].clamp_min(1e-30)).clamp_min(1e-8) ** 0.25
    second = torch.linalg.solve_triangular(root.T, (left * balance).reshape(outputs, -1), upper=True)
    return Spectrum(scale * squares, left.T @ weighted / balance[:, None], second.view(outputs, columns, -1))


def _eigenvectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """With their values, the greatest first."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(-1), vectors.flip(-1)
