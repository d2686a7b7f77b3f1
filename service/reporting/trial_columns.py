"""The figures that only some jobs' trials have. The table and the CSV leave out those that a job lacks."""

from collections.abc import Callable, Sequence

from search.trials import Trial

# Each column's value for a trial, and the value that says nothing.
_OPTIONAL: dict[str, tuple[Callable[[Trial], object], object]] = {
    "precision": (lambda trial: trial.precision.method, "float"),
    "scale": (lambda trial: trial.scale, 1),
    "size_mb": (lambda trial: trial.size_mb, None),
    "latency_predicted": (lambda trial: bool(trial.timing and trial.timing.predicted), False),
}


def optional_columns(trials: Sequence[Trial]) -> dict[str, Callable[[Trial], object]]:
    return {name: read for name, (read, usual) in _OPTIONAL.items() if any(read(trial) != usual for trial in trials)}
