"""The micro-averaged F1."""

import numpy as np


def f1_score(totals: np.ndarray) -> np.ndarray:
    """From the counts of right, predicted and true things, along the last axis."""
    return 200 * totals[..., 0] / np.maximum(totals[..., 1] + totals[..., 2], 1e-9)
