"""Refusing, before any search, a goal that no plan can reach."""

import math
import tempfile
from pathlib import Path

from prunery.errors import InputError
from pruning.cutter import Cutter
from pruning.plan import FLOAT
from pruning.structure.counting import node_macs
from pruning.structure.pairs import splittable_layers
from search.spec import JobSpec
from search.steps import shipping
from search.steps.prepared_job import PreparedJob
from search.steps.summary import why_nothing_can_be_cut

_WHAT_IS_LOCKED = "`prunery inspect` shows what is locked."
_WIDE_RANK, _MUCH_OF_THE_WORK = 32, 0.5


def check_counted_goal(spec: JobSpec, cutter: Cutter) -> None:
    if not cutter.choices() and spec.precision == "float":
        remedy = "`prunery inspect` lists every lock. Loosen the cut options, or try unstructured sparsity."
        raise InputError("nothing_to_cut", why_nothing_can_be_cut(cutter.analysis), remedy)
    goal, name = spec.goal, "macs" if spec.goal.macs else "params"
    least = cutter.least_share(name)
    if (goal.macs or goal.params or 1) < least:
        raise InputError(
            "goal_unreachable",
            f"The goal is to keep {goal.macs or goal.params:g} of the {'MACs' if goal.macs else 'parameters'}, but "
            f"{least:.3g} of them remain with everything cut that the model's structure and the options allow.",
            f"Ask for {name} of at least {math.ceil(least * 1000) / 1000:g}. {_WHAT_IS_LOCKED} "
            f"{factorising_hint(cutter)}".strip(),
        )


def factorising_hint(cutter: Cutter) -> str:
    """For a job that misses its goal without that flag. Empty where the flag could do little."""
    options, macs = cutter.options, node_macs(cutter.analysis)
    if options.factorise or options.stock or not options.saves_work:
        return ""
    splits = splittable_layers(cutter.analysis)
    share = sum(macs[split.layer.node] for split in splits if split.full_rank >= _WIDE_RANK) / max(macs.total(), 1)
    if share < _MUCH_OF_THE_WORK:
        return ""
    return f"Layers that hold {share:.0%} of the MACs could be factorised, which often loses less. Try --factorise."


def is_surely_too_large(spec: JobSpec, cutter: Cutter) -> bool:
    """By the weights alone. It takes no build and no proof."""
    least = cutter.costs.count("params", cutter.smallest("params"))
    return spec.goal.size_mb is not None and least * (4 if spec.precision == "float" else 1) > spec.goal.size_mb * 1e6


def check_size_goal(job: PreparedJob) -> float:
    """Builds the smallest model that there is. Returns the megabytes of its file that are not parameters."""
    spec, cutter = job.spec, job.cutter
    if spec.goal.size_mb is None:
        return 0
    network, sizes = cutter.cut(cutter.smallest("params")).network, []
    # Quantising adds nodes and scales, so a tiny model can be smaller in float.
    for scheme in job.schemes * (spec.precision != "float") + [FLOAT] * (spec.precision != "int8"):
        with tempfile.TemporaryDirectory() as folder:
            sizes.append(shipping.build(job, network, scheme, Path(folder)).size_mb)
        if sizes[-1] <= spec.goal.size_mb:
            return max(0.0, sizes[-1] - network.count_parameters() * scheme.bytes_per_weight / 1e6)
    digits = 2 - math.floor(math.log10(min(sizes)))
    least = f"{math.ceil(min(sizes) * 10**digits) / 10**digits:g}"
    raise InputError(
        "goal_unreachable",
        f"The goal is a file of {spec.goal.size_mb:g} MB, but the smallest possible {job.runtime.shipped} is "
        f"{least} MB, with everything cut that the model's structure and the options allow.",
        f"Ask for size_mb of at least {least}{', or allow int8' * (spec.precision == 'float')}. {_WHAT_IS_LOCKED}",
    )
