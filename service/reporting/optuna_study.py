"""A job's trials as an Optuna study, for Optuna's own tools."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from search.records import Preparation
from search.spec import JobSpec
from search.trials import Trial

_ATTRIBUTES = {"number", "status", "fine_tuned", "origin", "macs", "params", "dropped", "divergence"}


def export_study(
    spec: JobSpec,
    preparation: Preparation,
    trials: Iterable[Trial],
    attributes: Callable[[Trial], Mapping[str, Any]] = lambda trial: {},
) -> optuna.Study:
    """Parameters are the ratios; the objectives are the metric and the measured speed-up.

    Optuna numbers trials as they are added, so one without a score is added too, as failed.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(directions=["maximize" if preparation.higher_is_better else "minimize", "maximize"])
    study.set_user_attr("spec", spec.model_dump(mode="json"))
    for trial in trials:
        values = objectives(trial)
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if values else TrialState.FAIL,
                params=trial.ratios,
                distributions=dict.fromkeys(trial.ratios, FloatDistribution(0, 1)),
                values=values,
                user_attrs={**trial.model_dump(include=_ATTRIBUTES), **attributes(trial)},
            )
        )
    return study


def objectives(trial: Trial) -> list[float] | None:
    if trial.metric is None or trial.speedup is None or not math.isfinite(trial.metric):
        return None
    return [trial.metric, trial.speedup]
