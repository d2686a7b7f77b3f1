"""Choosing how each output is compared with the dense model's, from what it does on some validation rows."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from scipy.stats import chi2
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.outputs import row_width
from pruning.data.preprocessing import Preprocessing
from pruning.tasks.base import Evidence
from pruning.tasks.losses import WORST, are_probabilities, as_logits, softened_kl
from pruning.tasks.measures import CLASS_TEMPERATURE, Choices, Measure, Numbers, row_spread
from pruning.tasks.output_kinds import are_class_scores, could_be_class_scores

UNLIKE_SCALES = 3.0
"""The ratio of two standard deviations from which one column or row would hide another."""
_FEW_COLUMNS, _MOST_COLUMNS, _POOLING_OVERSTATES = 32, 2048, 2.0
"""Few columns always count apart. Many do if one scale for all would overstate the smallest by this factor."""
_MOST_LAST_CHANNELS = 8
"""A longer last axis of a map is its width."""
_LEAST_VARYING_VALUES = 4
"""A column whose variance comes from fewer values has not shown its scale."""
_ENOUGH_FOR_A_MEAN = 16
_SMALL_ROWS, _LARGE_ROWS = 0.02, 0.9
"""The quantiles whose ratio says whether rows have scales of their own."""
_BEFORE_POOLING = ("last_hidden_state", "token_embeddings")
"""sentence-transformers returns these beside its embedding, but `encode` does not."""


def outputs_beside(evidence: Evidence, scored: Collection[int]) -> list[int]:
    """Those that a user may rely on, other than the `scored` ones."""
    names = list(evidence.outputs)
    unused = _BEFORE_POOLING if any(names[place] == "sentence_embedding" for place in scored) else ()
    outputs = enumerate(evidence.outputs.items())
    return [place for place, (name, output) in outputs if place not in scored and output.numel() and name not in unused]


def measures_of(evidence: Evidence, place: int, may_be_classes: bool) -> list[Measure]:
    """An output that only behaves like class scores is compared as numbers too, since that is a guess."""
    name, output = list(evidence.outputs.items())[place]
    if not output.is_floating_point():
        return [Choices(output=place, name=name)]
    has_rows = output.shape[:1] == (len(evidence.batch.inputs[0]),)
    if not (may_be_classes and has_rows and _holds_class_scores(evidence, place)):
        return [numbers_of(evidence, place)]
    scores = torch.cat([outputs[place].flatten(1) for _, outputs in evidence.dense_batches()])
    logits = as_logits(scores, probabilities := are_probabilities(scores))
    unrelated = float(softened_kl(logits.roll(1, 0), logits, CLASS_TEMPERATURE).mean())
    classes = Choices(output=place, name=name, scale=max(unrelated / 2, 1e-6), probabilities=probabilities)
    if probabilities or "logit" in name or are_probabilities(scores.exp()):
        return [classes]
    return [numbers_of(evidence, place), classes.model_copy(update={"name": f"{name} (top class)"})]


def numbers_of(evidence: Evidence, place: int) -> Numbers:
    name, first = list(evidence.outputs.items())[place]
    batches = evidence.dense_batches()
    samples = [(evidence.batch, first), *((batch, outputs[place]) for batch, outputs in batches)]
    has_rows = all(output.shape[:1] == (len(batch.inputs[0]),) for batch, output in samples)

    def fitted(axis: int | None) -> tuple[Numbers, list[np.ndarray]]:
        layout = Numbers(output=place, name=name, axis=axis, scales=[1] * (first.shape[axis] if axis else 1))
        rows = [row for batch, outputs in batches for row in layout.collect(outputs[place], batch)]
        return _with_scales(layout, np.concatenate(rows, 1).astype(float), has_rows), rows

    if not has_rows:
        return fitted(None)[0]
    by_axis = [fitted(axis) for axis in _column_axes(samples, evidence.fixed_sizes.get(name, ()))]
    by_axis.sort(key=lambda each: -_unlikeness(each[0]))
    unlike = [each for each in by_axis if _unlikeness(each[0]) >= _POOLING_OVERSTATES]
    few = [each for each in by_axis if _are_few_columns(first.shape, each[0])]
    found, rows = (unlike or few or [fitted(None)])[0]
    return found.model_copy(update={"levels": _levels(found, rows, batches)})


def _holds_class_scores(evidence: Evidence, place: int) -> bool:
    """The labels and the names of classes are those of the main output, so they say nothing here."""
    name, output = list(evidence.outputs.items())[place]
    if (width := row_width(output.shape)) not in evidence.fixed_sizes.get(name, ()):
        return False
    scores = torch.cat([outputs[place] for _, outputs in evidence.dense_batches()]).float()
    options = evidence.options.model_copy(update={"output": name, "label_map": {}, "classes": None})
    own = replace(evidence, options=options, preprocessing=Preprocessing(), sample=lambda *_: (scores, None))
    return could_be_class_scores(own) and are_class_scores(own, width or 0)


def _column_axes(samples: list[tuple[Batch, Tensor]], fixed_sizes: Collection[int]) -> list[int]:
    """The first and the last, as for channels first and last."""
    shape = samples[0][1].shape
    axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
    has_tokens = len(shape) > 2 and all(b.mask is not None and b.mask.shape == x.shape[:2] for b, x in samples)

    def could_be_columns(axis: int) -> bool:
        is_fixed = shape[axis] in fixed_sizes and all(x.shape[axis] == shape[axis] for _, x in samples)
        is_channels = axis == 1 or (axis == len(shape) - 1 and shape[axis] <= _MOST_LAST_CHANNELS)
        is_side_of_a_map = len(shape) > 3 and len(axes) > 1 and not is_channels
        return is_fixed and shape[axis] <= _MOST_COLUMNS and not is_side_of_a_map and not (has_tokens and axis == 1)

    return [axis for axis in dict.fromkeys(axes[:1] + axes[-1:]) if could_be_columns(axis)]


def _are_few_columns(shape: torch.Size, numbers: Numbers) -> bool:
    others = [size for axis, size in enumerate(shape) if axis not in (0, numbers.axis) and size > 1]
    return len(numbers.scales) <= min([_FEW_COLUMNS, *(size - 1 for size in others)])


def _with_scales(layout: Numbers, values: np.ndarray, has_rows: bool) -> Numbers:
    """`values` is [columns, values]."""
    centres = values.mean(1)
    squares = np.square(values - centres[:, None])
    variances = squares.mean(1)
    varying = squares.sum(1) ** 2 / np.maximum(np.square(squares).sum(1), 1e-300)
    # Rounding alone moves a constant by about 1e-7 of its size.
    varies = (variances > 1e-12 * centres**2) & (has_rows or len(np.unique(values)) >= _ENOUGH_FOR_A_MEAN)
    usual = np.median(variances[varies]) if varies.any() else np.square(values).mean() or 1
    scaled = np.where(varies & (varying >= _LEAST_VARYING_VALUES), variances, np.maximum(variances, usual))
    scaled = scaled.clip(1e-30, WORST**2)
    changes = {"centres": centres, "scales": np.sqrt(scaled), "slack": (1 - variances / scaled).clip(0)}
    return layout.model_copy(update={name: values.tolist() for name, values in changes.items()})


def _unlikeness(numbers: Numbers) -> float:
    """By what factor pooling would overstate the smallest scale."""
    scales = np.array(numbers.scales)
    return math.sqrt(np.square(scales).mean() + np.var(numbers.centres)) / scales.min()


def _levels(
    numbers: Numbers, rows: list[np.ndarray], batches: list[tuple[Batch, list[Tensor]]]
) -> Literal["spread", "size"] | None:
    kind: Literal["spread", "size"] = "spread" if min(row.shape[1] for row in rows) >= _ENOUGH_FOR_A_MEAN else "size"
    scales = np.array(numbers.scales)[:, None]
    levels = np.array([row_spread((row / scales)[None], kind).mean() for row in rows])
    if not _differ_beyond_chance(levels, min(row.size for row in rows)):
        return None
    if all(row.min() >= 0 and row.max() <= 1 for row in rows):
        # A probability near zero is an answer, and no quiet signal, unless the input is quiet too.
        inputs = np.concatenate([input_magnitudes(batch) for batch, _ in batches])
        return kind if _differ_beyond_chance(inputs**2, batches[0][0].inputs[0][0].numel()) else None
    return kind


def _differ_beyond_chance(levels: np.ndarray, values: int) -> bool:
    """A mean of the squares of a few `values` is small now and then, though all rows have one scale."""
    levels = levels[levels > 1e-12 * levels.mean()]
    if len(levels) < _ENOUGH_FOR_A_MEAN:
        return False
    ends = _SMALL_ROWS, _LARGE_ROWS
    (small, large), (expected_small, expected_large) = np.quantile(levels, ends), chi2.ppf(ends, values)
    return bool(small / large * UNLIKE_SCALES**2 < expected_small / expected_large)


def input_magnitudes(batch: Batch) -> np.ndarray:
    """Each row's length in tokens, or the root mean square of its first float input."""
    if batch.mask is not None:
        return batch.mask.sum(1).cpu().numpy()
    rows = len(batch.inputs[0])
    values = next((x for x in batch.inputs if x.is_floating_point() and x.shape[:1] == (rows,)), torch.zeros(rows))
    return values.reshape(rows, -1).float().square().mean(1).sqrt().cpu().numpy()
