"""Refusing, before any search, a goal that no plan can reach."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from prunery.errors import InputError
from pruning.cutters.base import Cutter
from pruning.graph.shrink import shrink
from pruning.plan import FLOAT
from search.spec import JobSpec
from search.steps import shipping
from search.steps.alignment import width_options
from search.steps.precisions import possible_precisions
from search.steps.prepared_job import PreparedJob
from search.steps.summary import why_nothing_can_be_cut

_WHAT_IS_LOCKED = "`prunery inspect` shows what is locked."


def check_counted_goal(spec: JobSpec, cutter: Cutter, scales: Sequence[float]) -> None:
    if not cutter.dimensions and not cutter.analysis.branches and spec.precision == "float" and not scales:
        remedy = "`prunery inspect` lists every lock. Loosen the cut options, or try unstructured sparsity."
        raise InputError("nothing_to_cut", why_nothing_can_be_cut(cutter.analysis), remedy)
    goal, name = spec.goal, "macs" if spec.goal.macs else "params"
    least = float(cutter.costs.share(name)(np.array(_least_widths(cutter), int), ~cutter.costs.dense[1]))
    least *= min(scales, default=1) ** 2 if goal.macs else 1
    if (goal.macs or goal.params or 1) < least:
        raise InputError(
            "goal_unreachable",
            f"The goal is to keep {goal.macs or goal.params:g} of the {'MACs' if goal.macs else 'parameters'}, but "
            f"{least:.3g} of them remain with everything cut that the model's structure and the options allow.",
            f"Ask for {name} of at least {math.ceil(least * 1000) / 1000:g}. {_WHAT_IS_LOCKED}",
        )


def check_size_goal(job: PreparedJob) -> float:
    """Builds the smallest model that there is. Returns the megabytes of its file that are not parameters."""
    spec, cutter = job.spec, job.cutter
    if spec.goal.size_mb is None:
        return 0
    widths = {entry.name: n for entry, n in zip(cutter.dimensions, _least_widths(cutter), strict=True)}
    kept = {name: np.arange(n) for name, n in cutter.group_widths(widths).items()}
    network = shrink(job.analysis, kept, [branch.name for branch in job.analysis.branches]).network
    sizes = []
    # Quantising adds nodes and scales, so a tiny model can be smaller in float.
    precisions = [] if spec.precision == "float" else possible_precisions(job)
    for precision in precisions + [FLOAT] * (spec.precision != "int8"):
        with tempfile.TemporaryDirectory() as folder:
            sizes.append(shipping.build(job, network, precision, Path(folder)).size_mb)
        if sizes[-1] <= spec.goal.size_mb:
            return max(0.0, sizes[-1] - network.count_parameters() * (1 if precision.is_int8 else 4) / 1e6)
    digits = 2 - math.floor(math.log10(min(sizes)))
    least = f"{math.ceil(min(sizes) * 10**digits) / 10**digits:g}"
    raise InputError(
        "goal_unreachable",
        f"The goal is a file of {spec.goal.size_mb:g} MB, but the smallest possible {job.runtime.shipped} is "
        f"{least} MB, with everything cut that the model's structure and the options allow.",
        f"Ask for size_mb of at least {least}{', or allow int8' * (spec.precision == 'float')}. {_WHAT_IS_LOCKED}",
    )


def _least_widths(cutter: Cutter) -> list[int]:
    return [width_options(cutter, dimension, cutter.options.alignment, True)[0] for dimension in cutter.dimensions]
