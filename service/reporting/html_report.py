"""report.html: one small file with no script, which opens anywhere without a server or a network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from search.records import Preparation
from search.report import Report
from search.spec import JobSpec
from service.reporting.layers import kept_by_layer
from service.reporting.plots import tradeoff
from service.reporting.rendering import template_environment
from service.reporting.trial_columns import optional_columns
from service.reporting.winner import why_it_won, wide_gap
from service.schemas import JobTrial

_PLOT_X = (64, 740)
_PLOT_Y = (300, 12)


@dataclass(frozen=True)
class _Scale:
    """Maps values to pixels, between round ticks."""

    ticks: list[float]
    pixels: tuple[int, int]

    def __call__(self, value: float) -> float:
        along = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.pixels[0] + along * (self.pixels[1] - self.pixels[0]), 1)


def render_report(report: Report, preparation: Preparation, trials: Sequence[JobTrial], name: str) -> str:
    spec = JobSpec.model_validate(report.spec)
    plot = tradeoff(spec, preparation, trials, report.trial)
    axis = plot["axis"]
    points = sorted((point for point in plot["points"] if point[axis] is not None), key=lambda point: point[axis])
    extent = [*points, plot["dense"], plot["goal"], *filter(None, [plot["int8"]])]
    by_number = {trial.number: trial for trial in trials}
    winner = [trial for trial in trials if trial.number == report.trial]
    static = files("service.reporting") / "static"
    return (
        template_environment()
        .get_template("report.html")
        .render(
            name=name,
            report=report,
            spec=spec,
            preparation=preparation,
            front=[by_number[each["number"]] for each in points if each["front"] or each["number"] == report.trial],
            why=why_it_won(spec, preparation, trials, report),
            gap=wide_gap(preparation, trials, report),
            optional=optional_columns(trials),
            winner=winner,
            widths=kept_by_layer(spec, preparation.model, winner),
            plot=plot,
            points=points,
            x=_scale([point[axis] for point in extent], _PLOT_X),
            y=_scale([point["metric"] for point in extent], _PLOT_Y),
            style=(static / "style.css").read_text(encoding="utf-8"),
        )
    )


def _scale(values: list[float | None], pixels: tuple[int, int]) -> _Scale:
    known = [value for value in values if value is not None and math.isfinite(value)] or [0.0]
    margin = (max(known) - min(known) or abs(known[0]) or 1) * 0.04
    low, high = min(known) - margin, max(known) + margin
    power = 10 ** math.floor(math.log10((high - low) / 7))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= (high - low) / 7)
    return _Scale([index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)], pixels)
