"""A job's trials as an Optuna study, for Optuna's own tools."""

from collections.abc import Iterable

import optuna
from optuna.distributions import FloatDistribution

from search.records import Preparation, Trial
from search.spec import JobSpec


def export_study(spec: JobSpec, preparation: Preparation, trials: Iterable[Trial]) -> optuna.Study:
    """Parameters are the ratios; the objectives are the metric and the measured speed-up."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(directions=["maximize" if preparation.higher_is_better else "minimize", "maximize"])
    study.set_user_attr("spec", spec.model_dump(mode="json"))
    for trial in trials:
        if trial.metric is not None and trial.speedup is not None:
            study.add_trial(
                optuna.trial.create_trial(
                    params=trial.ratios,
                    distributions=dict.fromkeys(trial.ratios, FloatDistribution(0, 1)),
                    values=[trial.metric, trial.speedup],
                    user_attrs=trial.model_dump(include={"number", "rung", "origin", "macs", "params", "dropped"}),
                )
            )
    return study
