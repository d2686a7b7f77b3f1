"""A made-up search space where the right answers can be worked out, and a job that runs in it instantly."""

import numpy as np

from pruning.costs import Costs, Size, Term
from search.policy.schedule import decide
from search.records import (
    Figures,
    ModelSummary,
    Preparation,
    Run,
    RunRequest,
    RunResult,
    SliceResult,
    Timing,
    Trained,
)
from search.space import DimensionOptions, Droppable, Effort, Space
from search.spec import JobSpec

OPTIONS = list(range(4, 65, 4))


def make_space(cost="macs"):
    """Three blocks; the last matters little and can be dropped."""
    return Space(
        dimensions=[
            DimensionOptions(
                name=name,
                options=OPTIONS,
                damage=[scale * (1 - width / 64) ** 2 for width in OPTIONS],
                shared=False,
                branches=[0] * (name == "c"),
            )
            for name, scale in (("a", 9), ("b", 3), ("c", 1))
        ],
        branches=[Droppable(name="last", damage=0.9)],
        costs=Costs(
            widths=[64] * 3,
            branch_count=1,
            sizes=[Size(locked=0, per_unit=((group, 1),)) for group in range(3)],
            terms=[
                Term(kind="conv", constant=1000, sizes=(group,), branches=(0,) * (group == 2)) for group in range(3)
            ],
        ),
        cost=cost,
        effort=Effort(calibration=1, probe=1, validation=1, test=1, scoring_batch=1, training_batch=1, steps=80),
        verify_seconds=10,
    )


def damage(space, plan):
    each = [entry.damage[OPTIONS.index(plan.widths[entry.name])] for entry in space.dimensions]
    return sum(each[:2]) + (0.9 if plan.dropped else each[2])


class World:
    """Runs orders instantly, on a clock of its own."""

    trial_seconds, step_seconds = 2, 0.5

    def __init__(self, cost="macs", slowdown=lambda order: 1, **spec):
        self.spec, self.space, self.slowdown = JobSpec.model_validate(spec), make_space(cost), slowdown
        self.preparation = Preparation.model_construct(
            model=ModelSummary.model_construct(),
            hardware="",
            dense=Figures(metric=90, macs=192000, params=1, latency_ms=1),
            space=self.space,
        )
        self.runs, self.elapsed = [], 20.0

    def decide(self, slots=1):
        return decide(self.spec, self.preparation, self.runs, self.elapsed, slots)

    def finish(self):
        self.run_until(lambda order: False)
        return self.runs[self.decide().winner]

    def run_until(self, condition):
        """Returns the first order that meets the condition, without running it."""
        while isinstance(step := self.decide(), RunRequest) and not condition(step):
            self.runs.append(self.run(step))
            self.elapsed += self.runs[-1].outcome.seconds
        return step

    def run(self, order):
        plan, (piece, seconds) = order.plan, self.train(order) if order.rung else (None, 0)
        macs = float(self.space.costs_at(plan.scale).macs(*self.space.encode(plan)))
        loss = damage(self.space, plan) / (1 + order.rung - 0.5 * bool(piece and not piece.is_last))
        option = self.space.option_for(plan.precision)
        loss += option.damage + sum(entry.damage for entry in self.space.scales if entry.scale == plan.scale)
        speedup = 1 / (0.3 + 0.7 * macs / 192000) / self.slowdown(order) / option.latency_share
        timing = Timing(
            latency_ms=1,
            latency_interval=(1, 1),
            dense_latency_ms=1,
            speedup=speedup,
            speedup_interval=(1, 1),
            hardware="",
        )
        outcome = RunResult(
            metric=90 - loss,
            drop=loss,
            drop_bound=loss + 0.2,
            divergence=loss,
            macs=round(macs),
            params=1,
            timing=timing if order.timed else None,
            has_files=True,
            seconds=seconds + (0.5 if piece and not piece.is_last else self.trial_seconds),
            slice=piece,
        )
        return Run(order=order, status="succeeded", outcome=outcome)

    def train(self, order):
        before, each = order.slice.trained, self.step_seconds
        left = min(np.inf if order.seconds is None else order.seconds, ((order.steps or np.inf) - before.steps) * each)
        seconds = min(left, order.slice.seconds or np.inf)
        trained = Trained(steps=before.steps + round(seconds / each), seconds=before.seconds + seconds)
        return SliceResult(trained=trained, is_last=seconds == left, is_scored=True), seconds
