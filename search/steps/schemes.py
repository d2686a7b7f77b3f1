"""The schemes that a job's trials choose from. Each is built, timed and scored on the dense model."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prunery._export import first_lines
from prunery.errors import InputError, PruneryError
from pruning.plan import Scheme
from pruning.ranking.rounding import rounding_harm
from search.records import Baseline
from search.space import SchemeOption
from search.steps import shipping
from search.steps.prepared_job import INT8_FOLDER, PreparedJob
from search.steps.stopwatch import PROBE

_TIMING_NOISE, _WORTH_A_LARGER_FILE = 1.04, 1.12
_HARMLESS, _NEGLIGIBLE = 0.02, 0.005
"""Divergences, as shares of that between the outputs for two unrelated samples."""
_HARMLESS_DROP = 1.0
_HARM_REMOVED = (0.6, 0.9)
"""For each of these shares of the harm, the layers that cause it are tried in float."""
_HARM_ROWS, _UNRELATED_ROWS = 16, 32
_THIN = 8
"""A convolution with fewer input channels in a group cannot fill an int8 kernel's vectors."""


@dataclass(frozen=True)
class Measured:
    option: SchemeOption
    is_harmless: bool
    is_faithful: bool
    """Its harm is too small to be worth any speed."""
    int8_layers: list[str]
    harms_a_part: bool = False


@dataclass(frozen=True)
class MeasuredSchemes:
    measured: list[Measured]
    """Float is among them only if the job allows it."""
    alone: Measured
    """The dense model with all of its layers quantised."""
    baseline: Baseline
    warnings: list[str]


def measure_schemes(job: PreparedJob, deadline: float) -> MeasuredSchemes:
    probe, (usual, *others), warnings = _Probe(job), job.schemes, list[str]()
    try:
        alone, baseline = probe.measure(usual, job.folder / INT8_FOLDER)
    except PruneryError as error:
        raise InputError(error.code, error.detail, error.remedy) from error
    if not alone.int8_layers:
        detail = "The model has no float32 convolution, linear, embedding or LSTM layer, so nothing can be quantised."
        raise InputError("int8_unsupported", detail, "Export it in float32, or choose precision float.")
    found = [alone]

    def consider(scheme: Scheme, what: str, is_for_speed: bool = True) -> None:
        if time.monotonic() > deadline:
            warnings.append(f"The budget left no time to try {what}.")
            return
        job.context.progress(f"Trying {what}")
        try:
            # Calibrating and scoring take several times as long as a timing.
            is_for_speed &= fastest().is_harmless and job.spec.goal.size_mb is None
            if is_for_speed and (share := probe.latency_share(scheme)) > fastest().option.latency_share / _TIMING_NOISE:
                job.context.progress(f"At {1 / share:.2f}x it is not clearly faster")
                return
            with tempfile.TemporaryDirectory() as folder:
                measured = probe.measure(scheme, Path(folder), is_draft=True)[0]
            if measured.int8_layers and all(_improves(measured, earlier, job) for earlier in found):
                found.append(measured)
        except PruneryError as error:
            warnings.append(f"The search went without {what}. {error.detail}")

    def fastest() -> Measured:
        return min(found, key=lambda entry: entry.option.latency_share)

    def with_float(base: Measured, layers: list[str]) -> Scheme:
        kept = base.option.scheme
        return kept.model_copy(update={"float_layers": (*kept.float_layers, *layers)})

    for kind, layers in _often_slower(job).items() if usual.needs_calibration else ():
        if set(layers) < set(fastest().int8_layers):
            consider(with_float(fastest(), layers), f"{kind} in float")
    for other in others:
        consider(other, f"{other.activations} quantisation")
    base = fastest()
    if not base.is_faithful and (base.option.latency_share < 1 or job.spec.goal.size_mb):
        try:
            sets = _most_harmed(job, base)
        except RuntimeError as error:
            sets = []
            warnings.append(f"The layers that int8 harms most could not be found: {first_lines(error)}")
        for layers in sets:
            consider(with_float(base, layers), f"the {len(layers)} most sensitive layers in float", is_for_speed=False)
    if job.spec.precision == "auto":
        found.append(Measured(SchemeOption(), True, True, []))
    return MeasuredSchemes(found, alone, baseline, warnings)


def _improves(new: Measured, earlier: Measured, job: PreparedJob) -> bool:
    """Whether it is clearly faster, more faithful or, where that is the goal, smaller."""
    ours, theirs = new.option, earlier.option
    gain = _WORTH_A_LARGER_FILE if ours.size_share > 1.5 * theirs.size_share else _TIMING_NOISE
    is_smaller = job.spec.goal.size_mb is not None and ours.size_share < theirs.size_share
    is_closer = not earlier.is_faithful and ours.harm < theirs.harm
    return ours.latency_share * gain < theirs.latency_share or is_closer or is_smaller


def worth_searching(found: MeasuredSchemes, job: PreparedJob, speed_goal: float | None) -> list[SchemeOption]:
    """Those that no other beats on cost and on harm, the cheapest first."""
    by_size = job.spec.goal.size_mb is not None
    # Fine-tuning cannot make good what rounding does afterwards.
    entries = [entry for entry in found.measured if not entry.harms_a_part] or found.measured
    alone = found.alone.option.latency_share
    if found.alone.is_harmless and speed_goal and alone < speed_goal:
        # int8 alone is good enough, so nobody would thank us for a result that is slower.
        entries = [entry for entry in entries if entry.option.latency_share < alone * _TIMING_NOISE]

    def beats(one: SchemeOption, other: SchemeOption) -> bool:
        # int8 must gain more than timing noise to be preferred to float.
        slack = _TIMING_NOISE if not one.scheme.rounds else 1
        is_cheaper = one.latency_share <= other.latency_share * slack and (
            not by_size or one.size_share <= other.size_share
        )
        return is_cheaper and one.harm < other.harm

    options = [entry.option for entry in entries]
    front = [option for option in options if not any(beats(other, option) for other in options)]
    return sorted(front, key=lambda option: option.size_share if by_size else option.latency_share)


class _Probe:
    def __init__(self, job: PreparedJob) -> None:
        self._job = job
        # It takes two rows in a batch, which the job's own scorer may not have.
        batched = job.scorer_on(job.splits.validation, _UNRELATED_ROWS) if job.may_mix_rows else job.scorer
        self._unrelated = batched.unrelated_divergence()

    def latency_share(self, scheme: Scheme) -> float:
        return 1 / self._job.stopwatch.time_draft(self._job.dense_source(scheme, for_timing=True), PROBE).speedup

    def measure(self, scheme: Scheme, folder: Path, is_draft: bool = False) -> tuple[Measured, Baseline]:
        job, max_drop = self._job, self._job.spec.goal.max_drop
        shipped = shipping.build(job, job.dense, scheme, folder, is_draft)
        score, timing = shipping.score_files(job, folder, job.scorer), job.stopwatch.time_files(folder, PROBE)
        option = SchemeOption(
            scheme=scheme,
            harm=score.divergence,
            latency_share=1 / timing.speedup,
            size_share=shipped.size_mb / job.stopwatch.dense_size_mb,
        )
        drop = score.comparison.drop
        is_harmless = drop <= _HARMLESS_DROP or score.divergence < _HARMLESS * self._unrelated
        layers = shipped.quantisation.int8_layers if shipped.quantisation else []
        job.context.progress(
            f"{str(scheme).capitalize()} in {len(layers)} layers of the dense model: "
            f"{timing.speedup:.2f}x, {job.splits.task.metric_name} {score.comparison.metric:.2f}"
        )
        harmed = [] if max_drop is None else [part.name for part in score.parts if part.is_harmed(max_drop)]
        is_harmless &= max_drop is None or (drop <= max_drop and not harmed)
        is_faithful = is_harmless and score.divergence < _NEGLIGIBLE * self._unrelated
        measured = Measured(option, is_harmless, is_faithful, layers, bool(harmed))
        return measured, shipping.as_baseline(score.comparison, timing, shipped.size_mb)


def _often_slower(job: PreparedJob) -> dict[str, list[str]]:
    """Kinds of layer that gain little from int8, so that converting to it and back can cost more than it saves."""
    depthwise = {node for node, work, _ in job.analysis.ledger.macs if work == "depthwise"}
    convolutions = [layer for layer in job.analysis.layers if layer.operator.startswith("conv")]
    thin = [layer for layer in convolutions if job.dense.tensors[layer.weight].shape[1] < _THIN]
    kinds = {
        "depthwise convolutions": [layer.name for layer in thin if layer.node in depthwise],
        "convolutions with few inputs": [layer.name for layer in thin if layer.node not in depthwise],
    }
    return {kind: layers for kind, layers in kinds.items() if layers}


def _most_harmed(job: PreparedJob, base: Measured) -> list[list[str]]:
    """Growing sets of layers, none of them more than half of all."""
    batches = list(job.rows(job.splits.train, min(_HARM_ROWS, job.effort.calibration)).batches(job.context.device))
    harm = rounding_harm(job.analysis, base.int8_layers, base.option.scheme, job.splits.task, batches)
    names = sorted(harm, key=lambda name: -harm[name])
    counts = np.searchsorted(np.cumsum([harm[name] for name in names]), _HARM_REMOVED) + 1
    return [
        names[:count] for count in sorted(set(counts.tolist())) if count <= len(names) / (4 if base.is_harmless else 2)
    ]
