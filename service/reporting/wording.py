"""Figures and goals in words. The pages and report.html say everything through here."""

import math
from collections.abc import Collection
from datetime import UTC, datetime
from itertools import groupby
from textwrap import dedent

from prunery._verdicts import verdict_text
from pruning.options import CutOptions
from pruning.runtimes.options import LatencyOptions
from search.records import Interval, Quantisation
from search.report import Report
from search.spec import DEFAULT_MINUTES, Budget, Goal, JobSpec
from search.trials import Trial

MISSING = "\N{EN DASH}"
ORIGINS = {
    "uniform": "Uniform cut",
    "allocated": "Allocation",
    "optuna": "Optuna",
    "int8": "int8 alone",
    "converted": "Another job",
}
_RUNTIME_LABELS = {
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "executorch": "ExecuTorch",
    "inductor": "Compiled PyTorch",
}


def headline(report: Report) -> str:
    """Such as "Goal met: 2.1x faster, 0.4 points lost". After a semicolon comes what explains the verdict."""
    said, semicolon, why = verdict_text(report).partition(";")
    return f"{f'Goal {said}: ' if said else ''}{reached(report)}{semicolon}{why}"


def reached(report: Report) -> str:
    """Such as "2.1x faster, 0.4 points lost"."""
    goal = _goal_of(report)
    parts = []
    if goal.macs:
        parts.append(f"{share(report.pruned.macs, report.dense.macs)} of the MACs")
    if report.sparsity:
        parts.append(f"{report.sparsity.zero_share:.0%} zeros")
    elif goal.params:
        parts.append(f"{share(report.pruned.params, report.dense.params)} of the parameters")
    if goal.size_mb and report.pruned.size_mb:
        parts.append(megabytes(report.pruned.size_mb))
    if goal.latency_ms:
        parts.append(figure(report.pruned.latency_ms, " ms"))
    parts.append(_speed(report.speedup))
    if report.drop is not None:
        parts.append(loss(report.drop, report.higher_is_better))
    return ", ".join(parts)


def data_name(report: Report) -> str:
    """The split that the report's figures come from."""
    return "test" if report.verified else "validation"


def params_label(spec: JobSpec | Report) -> str:
    """Zeroed weights stay in the file, but are not counted."""
    cuts = CutOptions.model_validate(spec.spec.get("cuts", {})) if isinstance(spec, Report) else spec.cuts
    return "Parameters" if cuts.saves_work else "Non-zero parameters"


def paragraphs(message: str) -> list[tuple[bool, str]]:
    """A message's stretches of prose and of code, each with whether it is code. Code is indented by four spaces."""
    stretches = groupby(message.splitlines(), lambda line: line.startswith("    "))
    return [(is_code, dedent("\n".join(lines))) for is_code, lines in stretches]


def _goal_of(report: Report) -> Goal:
    return Goal.model_validate(report.spec.get("goal", {}))


def shipped_text(report: Report) -> str:
    """Such as "model.onnx: static int8 in 19 of 21 layers; shrinks its images to 75% inside the model"."""
    parts = [quantisation_text(report.quantisation)]
    if report.scale != 1:
        parts.append(f"shrinks its images to {report.scale:.0%} inside the model")
    if report.factorised:
        parts.append(f"{counted(len(report.factorised), 'layer')} factorised")
    if report.vocabulary:
        parts.append(f"a vocabulary of {report.vocabulary:,} tokens, so it needs the new tokenizer.json")
    return f"{report.shipped}: {'; '.join(parts)}"


def quantisation_text(quantisation: Quantisation | None) -> str:
    if quantisation is None:
        return "float"
    int8 = len(quantisation.int8_layers)
    layers = counted(int8 + len(quantisation.float_layers), "layer")
    return f"{quantisation.method} int8 in {int8:,} of {layers}{', with 7-bit weights' * quantisation.reduce_range}"


def stage_text(trial: Trial, in_training: Collection[int] = ()) -> str:
    if trial.training:
        return "Fine-tuned"
    is_discarded = trial.fine_tuned and trial.number not in in_training
    return "Repaired; fine-tuning gained nothing" if is_discarded else "Repaired"


def precision_label(trial: Trial) -> str:
    return str(trial.precision)


def int8_advice(report: Report) -> str:
    """What int8 would add to a float result, with the flag in backticks. Empty where that was not measured."""
    if (int8 := report.with_int8) is None:
        return ""
    measured = (
        f"With int8 this model measured {int8.speedup:.2f}x in place of {report.speedup:.2f}x, "
        f"{report.metric_name or 'metric'} {figure(int8.metric)} and {megabytes(int8.size_mb)}"
    )
    if int8.speedup <= report.speedup:
        return f"{measured}. `--precision auto` uses int8 only in the layers where it pays."
    return f"{measured}. To search with it, add `--precision auto`."


def _speed(speedup: float) -> str:
    # Rounded down, or 1.96 would read "Goal missed: 2.0x faster".
    tenths = math.floor(speedup * 10 + 1e-9) / 10
    return f"{tenths:.1f}x faster" if tenths > 1 else f"{speedup:.2f}x the speed"


def loss(drop: float, higher_is_better: bool) -> str:
    if not math.isfinite(drop):
        return "diverged"
    if abs(drop) < 0.005:
        return "nothing lost"
    size = f"{abs(drop):.2f}" if abs(drop) < 0.1 else f"{abs(drop):.1f}"
    if higher_is_better:
        return f"{size} points {'lost' if drop > 0 else 'gained'}"
    return f"{size}% {'worse' if drop > 0 else 'better'}"


def goal_text(goal: Goal, higher_is_better: bool | None = None) -> str:
    """`higher_is_better` is None until the task, and so the unit of a drop, is known."""
    parts = []
    if goal.speedup:
        parts.append(f"{goal.speedup:g}x faster")
    if goal.latency_ms:
        parts.append(f"At most {goal.latency_ms:g} ms")
    if goal.macs:
        parts.append(f"Keep {goal.macs * 100:g}% of the MACs")
    if goal.params:
        parts.append(f"Keep {goal.params * 100:g}% of the parameters")
    if goal.size_mb:
        parts.append(f"{'a' if parts else 'A'} file of at most {goal.size_mb:g} MB")
    if goal.max_drop is not None:
        unit = {None: "", False: "%", True: " point" if goal.max_drop == 1 else " points"}[higher_is_better]
        parts.append(f"{'drop' if parts else 'Drop'} at most {goal.max_drop:g}{unit}")
    return ", ".join(parts) or "Map the whole trade-off"


def budget_text(budget: Budget) -> str:
    minutes = DEFAULT_MINUTES if budget == Budget() else budget.minutes
    limits = ((budget.trials, "trial"), (minutes, "minute"))
    return " or ".join(counted(limit, noun) for limit, noun in limits if limit)


def runtime_label(name: str) -> str:
    return _RUNTIME_LABELS.get(name, name)


def latency_text(latency: LatencyOptions) -> str:
    threads = counted(latency.threads, "thread")
    half = "" if latency.dtype == "float32" else f" in {latency.dtype}"
    return f"{runtime_label(latency.runtime)} on {latency.device.upper()}{half}, batch {latency.batch}, {threads}"


def timed_on(report: Report) -> str:
    """The hardware and the arithmetic. Float layers are all that `dtype` speaks of, so beside int8 it is left out."""
    tf32 = f", with TF32 for {', '.join(report.tf32)}" if report.tf32 else ""
    return f"{report.hardware} in {report.dtype}{tf32}" if report.dtype and not report.quantisation else report.hardware


def metric_label(name: str | None) -> str:
    """Capitalises "accuracy" and leaves "mAP" as it is."""
    words = (name or "metric").replace("_", " ")
    return words.capitalize() if words.islower() else words


def counted(amount: float, noun: str) -> str:
    return f"{round(amount, 2):,.10g} {noun}{'' if amount == 1 else 's'}"


def figure(value: float | None, unit: str = "") -> str:
    """Two decimals, or three significant digits for a value below one."""
    if value is None or math.isnan(value):
        return MISSING
    return (f"{value:#.3g}" if 0 < abs(value) < 1 else f"{value:,.2f}") + unit


def megabytes(value: float | None) -> str:
    return figure(value, " MB")


def fixed(value: float | None, unit: str = "") -> str:
    return MISSING if value is None or math.isnan(value) else f"{value:z,.2f}{unit}"


def interval(ends: Interval, unit: str = "") -> str:
    return f"{figure(ends[0])} to {figure(ends[1], unit)}"


def amount(value: float | None, unit: str = "") -> str:
    """Such as "40.8 M", or with a unit "1.09 MB"."""
    if value is None:
        return MISSING
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= scale * 0.9995:
            return f"{value / scale:.3g} {prefix}{unit}"
    return f"{value:.0f} {unit}".strip()


def share(part: float | None, whole: float | None) -> str:
    if part is None or not whole:
        return MISSING
    return f"{part / whole:.1%}" if 0 < part / whole < 0.0995 else f"{part / whole:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for length, noun in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= length:
            return f"{counted(seconds // length, noun)} ago"
    return "just now"
