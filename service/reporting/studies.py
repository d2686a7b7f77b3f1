"""A job's trials through Optuna: as a study file, and as the importance of each group.

Optuna is imported on first use, since most API processes never need it.
"""

import math
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from search.records import Preparation
from search.report import Report
from search.spec import JobSpec
from search.trials import Trial
from service.reporting.winner import exported_fields
from service.schemas import JobTrial

MIN_TRIALS = 8
# The estimate has settled long before this, and its cost grows with trials times groups.
_MAX_TRIALS = 300
_TOP_TRIALS = 4


def study_journal(
    name: str, spec: JobSpec, preparation: Preparation, trials: Sequence[Trial], best: Report | None
) -> bytes:
    """Optuna's journal file, which `optuna-dashboard` opens. SQL storage would need a query per parameter."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

    from service.reporting.optuna_study import export_study

    study = export_study(
        spec,
        preparation,
        trials,
        lambda trial: exported_fields(trial, spec, preparation, best).model_dump(exclude_none=True),
    )
    study.set_user_attr("dense", preparation.dense.model_dump(exclude_none=True))
    if best:
        left_out = {"spec", "changed"} if best.verdict else {"spec", "changed", "goal_met"}
        study.set_user_attr("best", best.model_dump(exclude=left_out, exclude_none=True))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "study.log"))
        storage = JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))
        copy = optuna.create_study(storage=storage, study_name=name, directions=study.directions)
        warnings.filterwarnings("ignore", ".*set_metric_names is experimental")
        copy.set_metric_names([preparation.metric_name, "speedup"])
        for key, value in study.user_attrs.items():
            copy.set_user_attr(key, value)
        copy.add_trials(study.get_trials(deepcopy=False))
        return Path(path).read_bytes()


def importances(spec: JobSpec, preparation: Preparation, trials: Sequence[JobTrial]) -> dict[str, float]:
    """Shares that add up to one; empty while there is too little to tell groups apart.

    Every trial counts as it was after repair, or the few that were fine-tuned would stand out whatever their ratios.
    """
    from optuna.importance import PedAnovaImportanceEvaluator

    from service.reporting.optuna_study import export_study, objectives

    scored = [trial for trial in map(_as_repaired, trials) if objectives(trial)]
    if len(scored) < MIN_TRIALS:
        return {}
    scored = scored[:: math.ceil(len(scored) / _MAX_TRIALS)]
    evaluator = PedAnovaImportanceEvaluator(target_quantile=max(0.1, _TOP_TRIALS / len(scored)))
    scores = evaluator.evaluate(export_study(spec, preparation, scored))
    total = sum(scores.values())
    return {group: score / total for group, score in scores.items()} if total > 0 else {}


def _as_repaired(trial: JobTrial) -> JobTrial:
    if not trial.fine_tuned:
        return trial
    first = next((result for result in trial.results if not result.fine_tuned), None)
    return trial.model_copy(update={"metric": first and first.metric, "speedup": first and first.speedup})
