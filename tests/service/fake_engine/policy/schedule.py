import random

from search.records import Finish, RunRequest, Wait
from tests.service.fake_engine.policy.standings import best_run
from tests.service.fake_engine.steps import WIDTH


def decide(spec, preparation, runs, elapsed, slots):
    """Timed trials until the budget is spent, then one untimed rung for the best."""
    number = len({run.order.trial for run in runs})
    if number < (spec.budget.trials or 10**9) and (not runs or elapsed < (spec.budget.seconds or 10**9)):
        rng = random.Random(f"{spec.seed} {number}")
        widths = {group.name: rng.randint(8, WIDTH) if number else WIDTH // 2 for group in preparation.model.groups}
        ratios = {name: 1 - width / WIDTH for name, width in widths.items()}
        plan = {"origin": "optuna" if number else "uniform", "widths": widths, "ratios": ratios, "dropped": []}
        return RunRequest(index=len(runs), trial=number, rung=0, timed=True, **plan)
    if any(run.status in ("queued", "running") for run in runs):
        return Wait()
    best = best_run(spec, preparation, runs)
    if best is None or not spec.fine_tune or runs[best].order.rung or runs[-1].order.rung:
        return Finish(winner=best)
    return runs[best].order.model_copy(update={"index": len(runs), "rung": 1, "timed": False, "previous": best})
