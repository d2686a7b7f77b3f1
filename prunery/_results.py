"""What a job hands back."""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from prunery._destination import Destination
from prunery._manifest import read_manifest, unchanged
from prunery._result_views import as_html, as_text
from prunery._verdicts import Verdict, verdict_in
from prunery.errors import InputError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Figures:
    metric: float | None
    macs: int
    params: int
    latency_ms: float
    size_mb: float | None = None
    """Of the file to ship, in 10^6 bytes. None where it was not measured."""


@dataclass(frozen=True)
class Baseline:
    """Another file that could be shipped, measured as the result is."""

    metric: float
    drop: float
    speedup: float
    """Over the dense float model."""
    latency_ms: float
    size_mb: float


@dataclass(frozen=True)
class Part:
    """An output, a column, a class or some rows, scored alone."""

    name: str
    kind: str
    metric_name: str
    """What `dense` and `pruned` are."""
    dense: float
    pruned: float
    drop: float
    """In the unit of `max_drop`: points, or percent of an error."""
    drop_interval: tuple[float, float]
    harmed: bool
    samples: int


@dataclass(frozen=True)
class Trial:
    """A candidate's furthest result on the validation data. The figures are None until it has one."""

    number: int
    status: str
    metric: float | None
    speedup: float | None
    macs: int | None
    params: int | None
    on_front: bool
    ratios: dict[str, float] = field(repr=False)
    harmed: list[str] = field(default_factory=list)
    """The names of the parts that it harms."""


@dataclass(frozen=True)
class Cleaned:
    """What `Client.clean` deleted, or in a dry run would."""

    jobs: dict[str, str]
    """Their names, by id."""
    uploads: list[str]
    freed_bytes: int


@dataclass(frozen=True)
class Result:
    """A downloaded model and its report."""

    folder: Path
    trial: int | None
    goal_met: bool
    verified: bool
    metric_name: str | None
    dense: Figures
    pruned: Figures
    speedup: float
    warnings: list[str]
    report: dict[str, Any] = field(repr=False)
    """All of report.json."""
    shipped: str = "model.pt2"
    """The name of the file in `folder` that `pruned` and `speedup` describe."""
    baselines: dict[str, Baseline] = field(default_factory=dict)
    """`int8` is the dense model, only quantised, where the job allowed int8."""
    conclusive: bool | None = None
    """False when the test data is too small or noisy to settle `max_drop`. None when the result is not verified."""
    samples_to_settle: int | None = None
    """When not conclusive: about how many test samples would settle it."""
    verdict: Verdict | None = None
    """None without a goal. Unless the result is `verified`, it speaks only of the validation data."""
    parts: list[Part] = field(default_factory=list)
    """The worst first."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    @cached_property
    def model(self) -> "nn.Module":
        """The pruned network in float, as `prunery.load` gives it."""
        from prunery._load import load

        return load(self.folder)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Self:
        """Copy the result's folder, and return the result in its new place."""
        target = Path(folder)
        if target.resolve().is_relative_to(self.folder.resolve()):
            raise InputError("out_not_writable", f"The result is in {self.folder} already.", "Choose a folder outside.")
        destination, listed = Destination(target, overwrite, [self.folder]), read_manifest(self.folder)
        destination.check(dict(listed - unchanged(target, listed)))
        # What the user has added to the folder is copied too, and stays theirs.
        with destination.staged(listed) as scratch:
            shutil.copytree(self.folder, scratch, dirs_exist_ok=True)
        return replace(self, folder=target)


def read_result(folder: Path) -> Result:
    report = json.loads((folder / "report.json").read_text("utf-8"))
    parsed = {
        **{side: from_json(Figures, report[side]) for side in ("dense", "pruned")},
        "baselines": {name: from_json(Baseline, values) for name, values in report.get("baselines", {}).items()},
        "shipped": report.get("shipped") or Result.shipped,
        "verdict": verdict_in(report),
        "goal_met": verdict_in(report) == "met",
        "parts": read_parts(report),
    }
    return from_json(Result, {**report, **parsed, "folder": folder, "report": report})


def read_parts(report: dict[str, Any]) -> list[Part]:
    return [from_json(Part, part | {"drop_interval": tuple(part["drop_interval"])}) for part in report.get("parts", [])]


def from_json(kind: Any, values: dict[str, Any]) -> Any:
    """A newer server may send more fields than we know, and an earlier result holds fewer."""
    return kind(**{name: values[name] for name in kind.__dataclass_fields__ if name in values})
