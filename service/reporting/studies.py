"""A job's trials through Optuna: as a study file, and as the importance of each group.

Optuna is imported on first use, since most API processes never need it.
"""

import math
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from search.records import Preparation, Trial
from search.spec import JobSpec

MIN_TRIALS = 8
# The estimate has settled long before this, and its cost grows with trials times groups.
_MAX_TRIALS = 300
_TOP_TRIALS = 4


def study_journal(name: str, spec: JobSpec, preparation: Preparation, trials: Sequence[Trial]) -> bytes:
    """Optuna's journal file, which `optuna-dashboard` opens. SQL storage would need a query per parameter."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

    from search.policy.study import export_study

    study = export_study(spec, preparation, _scored(trials))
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


def importances(spec: JobSpec, preparation: Preparation, trials: Sequence[Trial]) -> dict[str, float]:
    """Shares that add up to one; empty while there is too little to tell groups apart."""
    from optuna.importance import PedAnovaImportanceEvaluator

    from search.policy.study import export_study

    scored = _scored(trials)
    if len(scored) < MIN_TRIALS:
        return {}
    scored = scored[:: math.ceil(len(scored) / _MAX_TRIALS)]
    evaluator = PedAnovaImportanceEvaluator(target_quantile=max(0.1, _TOP_TRIALS / len(scored)))
    scores = evaluator.evaluate(export_study(spec, preparation, scored))
    total = sum(scores.values())
    return {group: score / total for group, score in scores.items()} if total > 0 else {}


def _scored(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.metric is not None and math.isfinite(trial.metric)]
