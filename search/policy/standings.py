"""Which result wins, and which others are worth their files."""

from search.goals import knee_score, undominated
from search.policy.state import SearchState


def best_run(state: SearchState) -> int | None:
    check, scores = state.goal_check, state.scores
    if check.cost_goal or check.goal.max_drop is not None:
        # A file that harms a part is of no use, however near it comes to the cost goal.
        with_files = (index for index in reversed(scores) if state.runs[index].has_files)
        return min(with_files, key=lambda index: (scores[index].is_harmful, check.rank(scores[index])), default=None)
    best, trained = state.best_runs(with_files=True), {tune.step.trial for tune in state.fine_tunes if tune.standing}
    furthest = [index for trial, index in best.items() if trial in trained] or list(best.values())
    return max(reversed(furthest), key=lambda index: knee_score(scores[index], list(scores.values())), default=None)


def front(state: SearchState) -> list[int]:
    """The trials that no other beats on both the metric and the job's cost, cheapest first."""
    scores = {trial: state.scores[index] for trial, index in state.best_runs().items()}
    return undominated({trial: (score.cost, score.drop) for trial, score in scores.items()})


def worth_keeping(state: SearchState) -> set[int]:
    """The runs of the best, the front and the fine-tuned trials."""
    trials, best = {*front(state), *(tune.step.trial for tune in state.fine_tunes)}, best_run(state)
    kept = {index for trial, index in state.best_runs(with_files=True).items() if trial in trials}
    return kept if best is None else kept | {best}
