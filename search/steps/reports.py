"""Writing report.json."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pruning.checkpoint import compressed_bytes
from pruning.graph.network import Network
from pruning.tasks.intervals import Comparison
from search.records import Figures, Report, Sparsity, Timing

REPORT_FILE = "report.json"


def figures(scored: Comparison | None, timing: Timing, dense: tuple[int, int], pruned: tuple[int, int]) -> dict:
    """The measured fields of a report. `dense` and `pruned` are MACs and parameters."""
    return {
        "dense": Figures(
            metric=scored.dense_metric if scored else None,
            metric_interval=scored.dense_interval if scored else None,
            macs=dense[0],
            params=dense[1],
            latency_ms=timing.dense_latency_ms,
        ),
        "pruned": Figures(
            metric=scored.metric if scored else None,
            metric_interval=scored.metric_interval if scored else None,
            macs=pruned[0],
            params=pruned[1],
            latency_ms=timing.latency_ms,
            latency_interval=timing.latency_interval,
        ),
        "drop": scored.drop if scored else None,
        "drop_interval": scored.drop_interval if scored else None,
        "speedup": timing.speedup,
        "speedup_interval": timing.speedup_interval,
        "hardware": timing.hardware,
        "versions": _versions(),
    }


def sparsity_of(dense: Network, pruned: Network) -> Sparsity:
    zeros = sum(weight.numel() - int(weight.count_nonzero()) for weight in pruned.module.parameters())
    return Sparsity(
        zeros=zeros,
        zero_share=zeros / max(pruned.count_parameters(), 1),
        dense_compressed_bytes=compressed_bytes(dense),
        compressed_bytes=compressed_bytes(pruned),
    )


def write_report(report: Report, folder: Path) -> None:
    (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2), encoding="utf-8")


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("prunery", "torch", "onnxruntime", "optuna"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
