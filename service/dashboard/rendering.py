"""The Jinja environment. Everything is escaped, and a name that a template lacks is an error."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from service.dashboard import wording

_FILTERS = (
    wording.ago,
    wording.amount,
    wording.budget_text,
    wording.counted,
    wording.duration,
    wording.figure,
    wording.fixed,
    wording.goal_text,
    wording.headline,
    wording.interval,
    wording.latency_text,
    wording.loss,
    wording.metric_label,
    wording.share,
)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("service.dashboard"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({function.__name__: function for function in _FILTERS})
    environment.globals.update(RUNGS=wording.RUNGS, ORIGINS=wording.ORIGINS, MISSING=wording.MISSING)
    return environment
