"""The Jinja environment. Everything is escaped, and an undefined variable is an error."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from prunery._verdicts import verdict_text
from service.reporting import comparison, parts, result_files, wording

_FILTERS = (
    comparison.describes_files,
    comparison.side_by_side,
    parts.part_bars,
    result_files.loaders,
    result_files.shipped_files,
    result_files.shipped_first,
    wording.ago,
    wording.amount,
    wording.budget_text,
    wording.counted,
    wording.data_name,
    wording.duration,
    wording.figure,
    wording.fixed,
    wording.goal_text,
    wording.headline,
    wording.int8_advice,
    wording.interval,
    wording.latency_text,
    wording.timed_on,
    wording.loss,
    wording.megabytes,
    wording.metric_label,
    wording.paragraphs,
    wording.params_label,
    wording.precision_label,
    wording.quantisation_text,
    wording.reached,
    wording.runtime_label,
    wording.share,
    wording.shipped_text,
    wording.stage_text,
    verdict_text,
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
    environment.globals.update(ORIGINS=wording.ORIGINS, MISSING=wording.MISSING)
    environment.globals.update(PURPOSES=result_files.PURPOSES, TORCH_FILE=result_files.TORCH_FILE)
    return environment
