"""Applying the user's limits on what may be cut."""

import math
from collections.abc import Collection
from difflib import get_close_matches
from fnmatch import fnmatchcase

from prunery.errors import InputError
from pruning.options import CutOptions
from pruning.structure.analysis import Analysis
from pruning.structure.literals import groups_fixed_by_code
from pruning.structure.ultralytics_code import is_from_ultralytics


def restrict(analysis: Analysis, options: CutOptions) -> Analysis:
    """Lock the groups, and keep the branches, that the options protect."""
    caps = ratio_caps(analysis, options)
    keeps_code = options.keep_code or is_from_ultralytics(analysis.network)
    why = "keep_code is set" if options.keep_code else "Ultralytics must run the result"
    reasons, fixed = {}, groups_fixed_by_code(analysis) if keeps_code else set()
    for group in analysis.groups:
        if kept := [layer for layer in group.layers if caps.get(layer) == 0]:
            reasons[group.name] = f"the job's options keep {kept[0]} whole"
        elif group.name in fixed:
            reasons[group.name] = f"cutting it changes a size in the model's code, and {why}"
    may_drop = options.depth and options.saves_work and not options.keep_code
    branches = [branch for branch in analysis.branches if all(caps.get(layer, 1) == 1 for layer in branch.layers)]
    return analysis.without(reasons).with_branches(branches if may_drop else [])


def least_width(width: int, layers: Collection[str], caps: dict[str, float]) -> int:
    cap = min((caps.get(layer, 1.0) for layer in layers), default=1.0)
    return max(1, math.ceil(round(width * (1 - cap), 9)))


def ratio_caps(analysis: Analysis, options: CutOptions) -> dict[str, float]:
    """The greatest ratio of each layer that has a limit."""
    names = [layer.name for layer in analysis.layers]
    caps: dict[str, float] = {}
    for pattern, cap in (*options.max_ratio.items(), *((pattern, 0.0) for pattern in options.keep)):
        matched = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matched:
            raise _no_match(f"No layer matches the pattern {pattern!r}.", pattern, names)
        caps |= {name: min(cap, caps.get(name, 1.0)) for name in matched}
    for operator in options.keep_operators:
        matched = [layer.name for layer in analysis.layers if layer.operator.startswith(operator.lower())]
        if not matched:
            used = sorted({layer.operator for layer in analysis.layers})
            raise _no_match(f"No layer uses the operator {operator!r}.", operator, used)
        caps |= dict.fromkeys(matched, 0.0)
    return caps


def _no_match(detail: str, given: str, names: list[str]) -> InputError:
    near = ", ".join(get_close_matches(given, names, n=5, cutoff=0))
    return InputError("no_match", detail, f"The nearest names are: {near}. `prunery inspect` lists them all.")
