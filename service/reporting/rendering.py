"""The Jinja environment. Everything is escaped, and an undefined variable is an error."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from service.reporting import wording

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


@cache
def template_environment(*packages: str) -> Environment:
    """Loads the templates of `packages`, and the shared ones here."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "service.reporting")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({function.__name__: function for function in _FILTERS})
    environment.globals.update(RUNGS=wording.RUNGS, ORIGINS=wording.ORIGINS, MISSING=wording.MISSING)
    return environment
