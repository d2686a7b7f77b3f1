"""The parts of a model that a report scores alone: which to show, and what to say of them."""

from dataclasses import dataclass

from search.report import Part, Report
from service.reporting.wording import figure, fixed

SHOWN = 10
"""Of what may be thousands. report.json and parts.csv have them all."""


@dataclass(frozen=True)
class PartBars:
    part: Part
    full: float
    """The value that fills a bar."""


def worst_parts(report: Report) -> list[Part]:
    """A part with few samples may show a larger drop than a harmed one, and must not push it out of view."""
    return sorted(report.parts, key=lambda part: not part.harmed)[:SHOWN]


def part_bars(report: Report) -> list[PartBars]:
    """Classes share a scale. Any other part may be in a unit of its own."""
    parts = worst_parts(report)
    classes = [part for part in parts if part.kind == "class"]
    scales = (classes if part.kind == "class" else [part] for part in parts)
    return [
        PartBars(part, max(max(each.dense, each.pruned) for each in alike))
        for part, alike in zip(parts, scales, strict=True)
    ]


def part_text(part: Part) -> str:
    """Such as "class 7: recall 91.00 to 64.00, a drop of 27.00 (19.20 to 34.80) on 312 samples"."""
    low, high = map(fixed, part.drop_interval)
    change = f"{part.metric_name} {figure(part.dense)} to {figure(part.pruned)}"
    return f"{part.name}: {change}, a drop of {fixed(part.drop)} ({low} to {high}) on {part.samples:,} samples"
