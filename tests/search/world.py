"""A made-up search space where the right answers can be worked out, and a job that runs in it instantly."""

import numpy as np

from pruning.costs import Costs, Factor, Size, Term
from pruning.plan import Choice
from search.model_summary import ModelSummary
from search.policy.schedule import decide
from search.policy.state import SearchState
from search.records import Figures, Preparation, RunResult, SliceResult, Timing, Trained
from search.runs import BaseStep, Run
from search.space import Effort, Space
from search.spec import JobSpec

OPTIONS = list(range(4, 65, 4))


def make_space(cost="macs", smaller_images_harm=None):
    """Three blocks; the last matters little and can be dropped."""
    choices = [
        Choice(
            modifier="narrow",
            name=name,
            options=OPTIONS,
            harm=[scale * (1 - width / 64) ** 2 for width in OPTIONS],
            is_width=True,
            within=["drop last"] * (name == "c"),
        )
        for name, scale in (("a", 9), ("b", 3), ("c", 1))
    ]
    choices.append(Choice(modifier="drop", name="last", options=[0, 1], harm=[0.9, 0]))
    factors = [Factor(choice="drop last", options=(0, 1), factors=(0, 1))]
    if smaller_images_harm:
        harm = [smaller_images_harm, 0]
        choices.append(Choice(modifier="rescale", name="images", options=[0.75, 1], harm=harm, is_global=True))
        factors.append(Factor(choice="rescale images", options=(0.75, 1), factors=(0.75**2, 1)))
    return Space(
        choices=choices,
        costs=Costs(
            dense={choice.key: choice.options[-1] for choice in choices},
            sizes=[Size(locked=0, per_unit=((f"narrow {name}", 1),)) for name in "abc"],
            factors=factors,
            terms=[
                Term(kind="conv", constant=1000, sizes=(at,), factors=range(at < 2, len(factors))) for at in range(3)
            ],
        ),
        cost=cost,
        effort=Effort(calibration=1, probe=1, validation=1, test=1, scoring_batch=1, training_batch=1, steps=80),
        verify_seconds=10,
    )


def harm(space, plan):
    values = space.costs.encode(plan)
    each = [choice.harm[choice.options.index(value)] for choice, value in zip(space.choices, values, strict=True)]
    return float(each @ space.is_present(values))


def is_training(step):
    return step.kind == "train"


class World:
    """Runs steps instantly, on a clock of its own. A whole fine-tune leaves a third of the harm."""

    trial_seconds, step_seconds = 2, 0.5

    def __init__(self, cost="macs", slowdown=lambda step: 1, space=None, **spec):
        self.spec, self.space, self.slowdown = JobSpec.model_validate(spec), space or make_space(cost), slowdown
        self.preparation = Preparation.model_construct(
            model=ModelSummary.model_construct(),
            hardware="",
            dense=Figures(metric=90, macs=192000, params=1, latency_ms=1),
            space=self.space,
        )
        self.runs, self.elapsed = [], 20.0

    def state(self, slots=1):
        return SearchState(self.spec, self.preparation, self.runs, self.elapsed, slots)

    def decide(self, slots=1):
        return decide(self.state(slots))

    def finish(self):
        self.run_until(lambda step: False)
        return self.runs[self.decide().winner]

    def run_until(self, condition):
        """Returns the first step that meets the condition, without running it."""
        while isinstance(step := self.decide(), BaseStep) and not condition(step):
            self.runs.append(self.run(step))
            self.elapsed += self.runs[-1].outcome.seconds
        return step

    def run(self, step):
        plan, (piece, seconds) = step.plan, self.train(step) if is_training(step) else (None, 0)
        macs, option = self.space.costs.count("macs", plan), self.space.option_for(plan.scheme)
        loss = harm(self.space, plan) / (2.5 + 0.5 * piece.is_last if piece else 1) + option.harm
        speedup = 1 / (0.3 + 0.7 * macs / 192000) / self.slowdown(step) / option.latency_share
        timing = Timing.predicted_at(1 / speedup, 1, "").model_copy(update={"predicted": False})
        outcome = RunResult(
            metric=90 - loss,
            drop=loss,
            drop_bound=loss + 0.2,
            divergence=loss,
            macs=macs,
            params=1,
            timing=timing if step.is_timed else None,
            has_files=step.kind != "measure",
            seconds=seconds + (0.5 if piece and not piece.is_last else self.trial_seconds),
            slice=piece,
        )
        return Run(step=step, status="succeeded", outcome=outcome)

    def train(self, step):
        before, each = step.slice.trained, self.step_seconds
        left = min(np.inf if step.seconds is None else step.seconds, ((step.steps or np.inf) - before.steps) * each)
        seconds = min(left, step.slice.seconds or np.inf)
        trained = Trained(steps=before.steps + round(seconds / each), seconds=before.seconds + seconds)
        return SliceResult(trained=trained, is_last=seconds == left, is_scored=True), seconds
