"""A model as one job sees it. An upload is summarised once, for structured cuts with no limits."""

from fnmatch import fnmatchcase

from pruning.options import CutOptions
from search.model_summary import GroupSummary, LayerSummary, LockSummary, ModelSummary
from search.records import Preparation


def job_view(uploaded: ModelSummary, cuts: CutOptions, preparation: Preparation | None) -> ModelSummary:
    """Until the job is prepared, `least_macs` and `least_params` are still the upload's."""
    model = preparation.model if preparation else uploaded
    if not cuts.saves_work:
        return _unstructured(model, cuts, preparation)
    return model if preparation else _restricted(model, cuts)


def timed_in_runtime(model: ModelSummary, layer_ms: dict[str, float]) -> ModelSummary:
    """A summary's own times are eager torch's, which rank the layers otherwise."""
    layers = [layer.model_copy(update={"time_ms": layer_ms.get(layer.name)}) for layer in model.layers]
    return model.model_copy(update={"layers": layers})


def _restricted(model: ModelSummary, cuts: CutOptions) -> ModelSummary:
    """What `pruning.structure.controls.restrict` will make of it, as far as a summary can tell."""
    caps = {layer.name: _ratio_cap(layer, cuts) for layer in model.layers}
    kept_by = {group.name: [name for name in group.layers if caps.get(name) == 0] for group in model.groups}
    locks = [
        _kept_lock(layer, outputs, kept_by[group][0])
        for layer in model.layers
        for group, outputs in layer.groups.items()
        if kept_by[group]
    ]
    branches = [branch for branch in model.branches if all(caps.get(name, 1) == 1 for name in branch.layers)]
    changes = {
        "groups": [group for group in model.groups if not kept_by[group.name]],
        "branches": branches if cuts.depth and not cuts.keep_code else [],
        "locks": [*model.locks, *locks],
        "layers": [
            layer.model_copy(update={"groups": {name: n for name, n in layer.groups.items() if not kept_by[name]}})
            for layer in model.layers
        ],
    }
    return model.model_copy(update=changes)


def _unstructured(model: ModelSummary, cuts: CutOptions, preparation: Preparation | None) -> ModelSummary:
    """Each layer's weights are a group of their own. No shape changes, so nothing couples or locks them."""
    dimensions = preparation.space.choices if preparation else []
    groups = [
        GroupSummary(
            layers=[layer.name], width=layer.params, **layer.model_dump(include={"name", "macs", "params", "time_ms"})
        )
        for layer in model.layers
        if _ratio_cap(layer, cuts) > 0
    ]
    free = {group.name for group in groups}
    changes = {
        "groups": groups,
        "branches": [],
        "locks": [_kept_lock(layer, layer.width, layer.name) for layer in model.layers if layer.name not in free],
        "layers": [
            layer.model_copy(update={"groups": {layer.name: layer.width} if layer.name in free else {}})
            for layer in model.layers
        ],
        "least_macs": model.macs,
        "least_params": model.params - sum(each.options[-1] - each.options[0] for each in dimensions),
        "unknown_operators": [],
        "warnings": [],
    }
    return model.model_copy(update=changes)


def _ratio_cap(layer: LayerSummary, cuts: CutOptions) -> float:
    if layer.operator.startswith(tuple(operator.lower() for operator in cuts.keep_operators)):
        return 0
    caps = (cuts.max_ratio | dict.fromkeys(cuts.keep, 0.0)).items()
    return min((cap for glob, cap in caps if any(fnmatchcase(layer.name, glob + end) for end in ("", ".*"))), default=1)


def _kept_lock(layer: LayerSummary, outputs: int, kept: str) -> LockSummary:
    return LockSummary(layer=layer.name, axis="outputs", width=outputs, reason=f"the job's options keep {kept} whole")
