"""Widths, precisions and sensitivities for each layer, worked out from the search's figures for each group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from search.model_summary import LayerSummary, ModelSummary
from search.spec import JobSpec
from search.trials import Trial


@dataclass(frozen=True)
class LayerWidths:
    name: str
    width: int
    kept: list[int]
    """One entry for each trial; 0 where the layer went with a dropped block."""
    precisions: list[str | None]
    """One entry for each trial: `int8`, `float`, or None where the layer is gone or no file has been built yet."""

    @property
    def is_cut(self) -> bool:
        return min(self.kept) < self.width


@dataclass(frozen=True)
class LayerCosts:
    layer: LayerSummary
    sensitivity: float | None
    """Of the most sensitive group among its outputs; None when they cannot be cut."""


def layer_widths(model: ModelSummary, trials: Sequence[Trial]) -> list[LayerWidths]:
    dense = {group.name: group.width for group in model.groups}
    gone = [_dropped_layers(model, trial) for trial in trials]
    precisions = [_precisions(model, trial, lost) for trial, lost in zip(trials, gone, strict=True)]
    return [
        LayerWidths(
            layer.name,
            layer.width,
            [0 if layer.name in lost else _kept(layer, dense, trial) for trial, lost in zip(trials, gone, strict=True)],
            [by_layer.get(layer.name) for by_layer in precisions],
        )
        for layer in model.layers
    ]


def layer_weights(model: ModelSummary, trials: Sequence[Trial]) -> list[LayerWidths]:
    """The same rows for unstructured sparsity, where a layer's width is its count of non-zero weights."""
    return [
        replace(row, width=layer.params, kept=[trial.widths.get(layer.name, layer.params) for trial in trials])
        for layer, row in zip(model.layers, layer_widths(model, trials), strict=True)
    ]


def kept_by_layer(spec: JobSpec, model: ModelSummary, trials: Sequence[Trial]) -> list[LayerWidths]:
    return (layer_widths if spec.cuts.saves_work else layer_weights)(model, trials)


def layer_costs(model: ModelSummary, sensitivity: dict[str, float]) -> list[LayerCosts]:
    return [
        LayerCosts(layer, max((sensitivity[group] for group in layer.groups if group in sensitivity), default=None))
        for layer in model.layers
    ]


def _dropped_layers(model: ModelSummary, trial: Trial) -> set[str]:
    return {layer for branch in model.branches if branch.name in trial.dropped for layer in branch.layers}


def _precisions(model: ModelSummary, trial: Trial, gone: set[str]) -> dict[str, str]:
    if trial.precision.method != "float" and trial.run is None:
        return {}
    int8 = set(trial.quantisation.int8_layers if trial.quantisation else ())
    return {layer.name: "int8" if layer.name in int8 else "float" for layer in model.layers if layer.name not in gone}


def _kept(layer: LayerSummary, dense: dict[str, int], trial: Trial) -> int:
    removed = sum(
        outputs * (1 - trial.widths.get(group, dense[group]) / dense[group]) for group, outputs in layer.groups.items()
    )
    return layer.width - round(removed)
