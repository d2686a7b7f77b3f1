"""Setting up the comparison of every output with the dense model's, also of those that the task does not score."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.dataset import Dataset
from pruning.graph.network import Network
from pruning.tasks.base import Evidence, Task
from pruning.tasks.measure_choice import measures_of, outputs_beside
from pruning.tasks.measures import Numbers
from pruning.tasks.nan_rows import nan_rows

_BATCH, _LEAST_ROWS, _MOST_ROWS, _ENOUGH_VALUES = 7, 32, 512, 2**22
"""More rows give the scales more exactly, and delay the job's first lines. Few axes are 7 long by chance."""


def with_dense_batches(evidence: Evidence, network: Network, validation: Dataset) -> Evidence:
    outputs = network.signature.outputs.items()
    fixed = {name: [size for size in info.shape if isinstance(size, int)] for name, info in outputs}
    run_batches = cache(partial(_dense_batches, evidence, network, validation))
    return replace(evidence, run_batches=run_batches, fixed_sizes=fixed)


def with_other_outputs(task: Task, evidence: Evidence) -> Task:
    if not (others := outputs_beside(evidence, task.scored_outputs(len(evidence.outputs)))):
        return task
    unrelated = [
        float(task.divergence([output.roll(1, 0) if output.ndim else output for output in outputs], outputs, batch))
        for batch, outputs in evidence.dense_batches()
    ]
    # Two unrelated rows differ by twice the variance.
    weight = float(np.nan_to_num(np.median(unrelated), posinf=0)) / 2 or 1
    measures = [each.model_dump() for place in others for each in measures_of(evidence, place, may_be_classes=True)]
    return replace(task, beside=measures, beside_weight=weight)


def in_todays_form(task: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The migration of a stored task that has one variance for each whole output."""

    def pooled(place: int, variance: float) -> dict[str, Any]:
        return Numbers(output=place, name=str(place), scales=[variance**0.5]).model_dump()

    if task == "regression" and "variance" in settings:
        return {"numbers": pooled(settings["output"], settings["variance"])}
    if task in ("output-agreement", "detection-agreement") and "variances" in settings:
        outputs = [pooled(place, variance) for place, variance in enumerate(settings["variances"]) if variance]
        return {name: value for name, value in settings.items() if name != "variances"} | {"outputs": outputs}
    return settings


@torch.no_grad()
def _dense_batches(evidence: Evidence, network: Network, data: Dataset) -> list[tuple[Batch, list[Tensor]]]:
    """Batches that hold NaN are left out. If all do, the rows of the evidence remain."""
    rows, size = (
        data.draw(_MOST_ROWS, seed=0),
        network.signature.fixed_batch or max(_BATCH, network.signature.least_batch),
    )
    found, values = list[tuple[Batch, list[Tensor]]](), 0
    for start in range(0, len(rows), size):
        batch = data.batch(np.resize(np.roll(rows, -start), size))
        outputs = evidence.run(batch.inputs)
        if not nan_rows(outputs, batch).any():
            found.append((batch, outputs))
        values += sum(tensor.numel() for tensor in (*batch.inputs, *outputs))
        if values > _ENOUGH_VALUES and start + size >= _LEAST_ROWS:
            break
    return found or [(evidence.batch, list(evidence.outputs.values()))]
