"""Rows on which the dense model gives NaN, as one that divides by an image's contrast does on a blank one."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch


def nan_rows(outputs: Sequence[Tensor], batch: Batch) -> np.ndarray:
    """A mask of the batch's rows. If only an output without a row for each sample holds NaN, all are marked."""
    rows = len(batch.inputs[0])
    failed, has_stray = np.zeros(rows, bool), False
    for output in outputs:
        if not (is_nan := output.isnan()).any():
            continue
        if output.shape[:1] == (rows,):
            failed |= is_nan.reshape(rows, -1).any(1).cpu().numpy()
        else:
            has_stray = True
    return failed if failed.any() else np.full(rows, has_stray)


def only_nan(title: str) -> InputError:
    detail = f"The dense model's outputs on {title} hold NaN."
    return InputError("model_not_finite", detail, "Check the model's weights, and the scale of the data.")
