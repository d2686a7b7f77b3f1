"""A trial as users see it, put together from its runs. Importing this does not import torch."""

from collections.abc import Sequence
from typing import Any, Literal

from pruning.plan import Plan, Value
from pruning.training.recipe import TrainingRecipe
from search.policy.state import SearchState
from search.record import Record
from search.records import CurvePoint, Failure, Origin, Preparation, Quantisation, Status, Timing
from search.runs import Run
from search.space import Space
from search.spec import Goal, JobSpec

_FIGURES = {"metric", "drop", "divergence", "macs", "params", "quantisation", "harmed", "label_factor"}


class Precision(Record):
    """A plan's scheme, in the words of the report's `quantisation`."""

    method: Literal["float", "static", "dynamic"] = "float"
    float_layers: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.method if self.method == "float" else f"{self.method} int8"


class Trial(Record):
    """A plan and its furthest result, on the validation data."""

    number: int
    status: Status
    fine_tuned: bool = False
    """Whether a fine-tune of it has run. If that gained nothing, `training` is null."""
    origin: Origin
    choices: dict[str, dict[str, Value]] = {}
    """What its plan changes, by modifier. `ratios`, `widths`, `dropped` and `scale` say the same of the usual ones."""
    ratios: dict[str, float]
    """The share removed from each group; 1 for a group inside a dropped branch."""
    widths: dict[str, int]
    dropped: list[str]
    precision: Precision = Precision()
    scale: float = 1
    """The factor by which the model shrinks its images."""
    quantisation: Quantisation | None = None
    """Each layer's precision, once an int8 file has been built."""
    size_mb: float | None = None
    run: int | None = None
    """The run that these figures, and any files, come from."""
    training: TrainingRecipe | None = None
    """How that run was fine-tuned."""
    label_factor: float = 1
    """The search ranks it by `divergence` times this, which is below 1 if fine-tuning has gained on the labels."""
    metric: float | None = None
    drop: float | None = None
    divergence: float | None = None
    macs: int | None = None
    params: int | None = None
    latency_ms: float | None = None
    speedup: float | None = None
    timing: Timing | None = None
    goal_met: bool | None = None
    harmed: list[str] = []
    """The parts that it harms."""
    curve: list[CurvePoint] = []
    seconds: float = 0
    error: Failure | None = None


def trial_of(spec: JobSpec, preparation: Preparation, runs: Sequence[Run], verified: int | None = None) -> Trial:
    """From one trial's runs, in order. One that has a result keeps it, whatever becomes of a fine-tune.

    If the job's `verified` run is among them, the figures are that run's, so that the best trial has only one set.
    """
    pinned = next((run for run in runs if run.step.index == verified), None)
    runs = [run for run in runs if not pinned or run.step.index <= pinned.step.index or run.step.kind == "measure"]
    state = SearchState(spec, preparation, runs)
    (cut,), tunes = state.cuts, [tune for tune in state.fine_tunes if tune.results]
    # A fine-tune that gained nothing repeats an earlier run's figures, and leaves the files with that run.
    results = [run for run in reversed(runs) if run.step.index in state.scores]
    shown = min(results, key=lambda run: (state.scores[run.step.index].divergence, not run.has_files), default=runs[-1])
    shown = pinned if pinned in results else shown
    trial = Trial(
        number=cut.trial,
        status=shown.status,
        fine_tuned=bool(tunes),
        origin=cut.origin,
        error=runs[-1].error,
        **_plan_fields(preparation.space, cut.plan),
    )
    if not results or shown.outcome is None:
        return trial
    timing, score = state.timings[cut.trial], state.scores[shown.step.index]
    # The curve is that of the fine-tune under way, or else of the one that gave the figures.
    tunes.sort(key=lambda tune: (bool(tune.curve), tune.is_under_way, shown in tune.slices))
    return trial.model_copy(
        update={
            **{name: getattr(shown.outcome, name) for name in _FIGURES},
            "run": shown.step.index,
            "training": next((tune.step.recipe for tune in tunes if shown in tune.slices), None),
            "curve": tunes[-1].curve if tunes else shown.outcome.curve,
            "latency_ms": timing.latency_ms,
            "speedup": timing.speedup,
            "timing": timing,
            "size_mb": score.size_mb,
            "goal_met": None if spec.goal == Goal() else state.goal_check.meets(score),
            "seconds": sum(run.outcome.seconds for run in runs if run.outcome),
        }
    )


def _plan_fields(space: Space, plan: Plan) -> dict[str, Any]:
    shares = zip(space.choices, space.kept_shares(plan).tolist(), strict=True)
    widths = [(choice, share) for choice, share in shares if choice.is_width]
    return {
        "choices": plan.choices,
        "precision": Precision(method=plan.scheme.activations, float_layers=plan.scheme.float_layers),
        "ratios": {choice.name: round(1 - share, 6) for choice, share in widths},
        "widths": {choice.name: plan.of(choice.modifier).get(choice.name, choice.options[-1]) for choice, _ in widths},
        "dropped": list(plan.of("drop")),
        "scale": plan.image_scale,
    }
