"""The three kinds of step that a search is made of, and a step's run. Importing this does not import torch."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from pruning.plan import Plan
from pruning.training.recipe import TrainingRecipe
from search.record import Record
from search.records import Failure, Origin, RunResult, Status, Timing, Trained, TrialScore


class Round(Record):
    """The spending of one budget. Extending a job starts another round."""

    budget: tuple[int | None, float | None] = (None, None)
    """The job's trials and minutes."""
    start: float = 0
    """On the job's clock."""


class BaseStep(Record):
    """Any worker can run it."""

    is_timed: ClassVar[bool] = True
    """Whether it measures latency, and so must run on the preparation's hardware."""

    index: int
    """Its place among the job's runs, from 0."""
    trial: int
    plan: Plan
    source: int | None = None
    """The run whose files it starts from. None starts from the dense model."""
    round: Round = Round()
    clock: float = 0
    """The job's clock when it was decided."""

    @property
    def resumes(self) -> int | None:
        """The run whose training state it carries on from."""
        return None

    def started_at(self, clock: float) -> Self:
        return self


class Cut(BaseStep):
    """Make a new trial: apply its plan, repair it, and score and time the result."""

    kind: Literal["cut"] = "cut"
    origin: Origin
    params: dict[str, float] = Field(default_factory=dict)
    """What Optuna chose."""
    rivals: list[TrialScore] = Field(default_factory=list)
    """What it must beat for its files to be worth writing."""
    predicted: Timing | None = None
    """Stands for its timing unless it may win, where the runtime takes long to build a file."""


class Measure(BaseStep):
    """Time a trial's file for longer, since the goal hangs on it."""

    kind: Literal["measure"] = "measure"
    earlier: RunResult


class Slice(Record):
    """A step's place in a fine-tune, which is cut into slices so that a crash costs only one of them."""

    first: int
    """The run that began the fine-tune."""
    resumes: int | None = None
    trained: Trained = Trained()
    seconds: float | None = None
    """When to stop and save. None trains to the end."""
    is_scored: bool = False
    """Whether to score the model if the fine-tune goes on. The last slice always does."""
    deadline: float | None = None
    """The job's clock at which training must end."""


class Train(BaseStep):
    """One slice of a fine-tune."""

    is_timed = False

    kind: Literal["train"] = "train"
    recipe: TrainingRecipe
    slice: Slice
    seconds: float | None = None
    """What is left of the fine-tune's time, for this slice and the later ones."""
    steps: int | None = None
    """The training step at which the fine-tune ends."""
    earlier: RunResult
    """What it must beat, or be undone. It has the plan's timing."""

    @property
    def resumes(self) -> int | None:
        return self.slice.resumes

    def started_at(self, clock: float) -> Self:
        """A slice that starts again after a crash does not get the lost time back."""
        if self.slice.deadline is None:
            return self
        return self.model_copy(update={"seconds": max(self.slice.deadline - clock, 0)})


Step = Annotated[Cut | Measure | Train, Field(discriminator="kind")]


class Run(Record):
    step: Step
    status: Status
    outcome: RunResult | None = None
    error: Failure | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def has_files(self) -> bool:
        return bool(self.outcome and self.outcome.has_files)


class Wait(Record):
    """Nothing to start until a run ends."""


class Finish(Record):
    winner: int | None
    """The run to verify; None when no run succeeded."""
