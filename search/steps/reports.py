"""Writing report.json."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from torch import Tensor

from prunery._verdicts import Verdict
from pruning.checkpoint import compressed_bytes
from pruning.cutter import Cutter, analyse_at
from pruning.graph.network import Network
from pruning.plan import Plan
from pruning.skips import noted_skips
from pruning.structure.counting import node_macs
from pruning.tasks import Task
from pruning.tasks.intervals import Comparison
from search.records import Figures, Timing
from search.report import Report, Sparsity

REPORT_FILE = "report.json"


@dataclass(frozen=True)
class Counts:
    macs: int
    params: int
    size_mb: float | None = None


def write_report(
    folder: Path,
    dense: Counts,
    pruned: Counts,
    timing: Timing,
    scored: Comparison | None = None,
    task: Task | None = None,
    *,
    verdict: Verdict | None = None,
    warnings: Sequence[str],
    **fields: Any,
) -> Report:
    """Every report is built here. `fields` are those of `Report` that follow from no measurement."""
    report = Report(
        verdict=verdict,
        goal_met=verdict == "met",
        metric_name=task.metric_name if task else None,
        higher_is_better=task.higher_is_better if task else True,
        dense=Figures(
            metric=scored.dense_metric if scored else None,
            metric_interval=scored.dense_interval if scored else None,
            other_metrics=scored.dense_other_metrics if scored else {},
            latency_ms=timing.dense_latency_ms,
            **asdict(dense),
        ),
        pruned=Figures(
            metric=scored.metric if scored else None,
            metric_interval=scored.metric_interval if scored else None,
            other_metrics=scored.other_metrics if scored else {},
            latency_ms=timing.latency_ms,
            latency_interval=timing.latency_interval,
            **asdict(pruned),
        ),
        drop=scored.drop if scored else None,
        drop_interval=scored.drop_interval if scored else None,
        drop_bound=scored.drop_bound if scored else None,
        speedup=timing.speedup,
        speedup_interval=timing.speedup_interval,
        hardware=timing.hardware,
        dtype=timing.dtype,
        tf32=timing.tf32,
        versions=_versions(),
        warnings=list(dict.fromkeys(filter(None, [*warnings, *noted_skips()]))),
        **fields,
    )
    (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2), encoding="utf-8")
    return report


def plan_fields(plan: Plan) -> dict[str, Any]:
    """What a report says of the changes that the model's own code does not expect."""
    return {"scale": plan.image_scale, "factorised": plan.of("factorise"), "vocabulary": plan.of("trim").get("tokens")}


def count_file(cutter: Cutter, pruned: Network, sample: Sequence[Tensor]) -> tuple[Counts, Sparsity | None]:
    """Count a network that was read back from its file. Zeroed parameters do not count."""
    macs, params = node_macs(analyse_at(pruned, sample)).total(), pruned.count_parameters()
    if cutter.options.saves_work:
        return Counts(macs, params), None
    zeros = params - sum(int(weight.count_nonzero()) for weight in pruned.module.parameters())
    return Counts(macs, params - zeros), Sparsity(
        zeros=zeros,
        zero_share=zeros / max(params, 1),
        dense_compressed_bytes=compressed_bytes(cutter.analysis.network),
        compressed_bytes=compressed_bytes(pruned),
    )


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("prunery", "torch", "onnxruntime", "onnxruntime-gpu", "openvino", "nncf", "executorch", "optuna"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
