"""The first step: allocate a plan for the goal, measure it, and make it again until it lies just past the goal."""

from pruning.plan import Plan
from search.policy.cutting import Cutting
from search.policy.exploring import best_params, cost_to_explore
from search.policy.state import SearchState
from search.policy.training import FRONT_POINTS, contenders
from search.runs import Cut, Measure

_NEAR = 1.05
"""How far past its aim a plan may lie. Speed beyond the goal is paid for in accuracy."""
_MOST_AIMS, _MOST_MEASURES = 6, 6
"""In a round. Timings that are this noisy will not settle with more."""
_WITHIN_REACH = 1.1
"""int8 alone gets a trial unless it is known to miss the goal by this factor."""
_SAFE_SHARE, _BOLD_SHARE = 0.7, 1.5
"""Of `max_drop`, what is aimed at until one trial is within it, and then until one is beyond."""


def aim(cutting: Cutting) -> Cut | None:
    state, check, known = cutting.state, cutting.state.goal_check, cutting.searched.values()
    if not any(state.runs[cut.index].status != "cancelled" for cut in state.cuts):
        return cutting.cut(cost_to_explore(cutting), "allocated", {})
    if step := _int8_alone(cutting):
        return step
    aims = [cut for cut in state.cuts if cut.origin == "allocated" and cut.round == state.round]
    if not known or len(aims) >= _MOST_AIMS or any(state.runs[cut.index].is_open for cut in aims):
        return None
    if (max_drop := check.max_drop_alone) is not None:
        if len(sides := {score.drop_bound <= max_drop for score in known}) == 2:
            return None
        cost = cutting.cost_for_drop(max_drop * (_BOLD_SHARE if True in sides else _SAFE_SHARE))
        return cutting.cut(cost, "allocated", best_params(cutting))
    is_near = any(check.surely_reaches(score) and score.cost * _NEAR >= cutting.goal_cost for score in known)
    is_done = is_near if check.cost_goal else len(known) >= FRONT_POINTS
    return None if is_done else cutting.cut(cost_to_explore(cutting), "allocated", best_params(cutting))


def measure(state: SearchState) -> Measure | None:
    """A promised speed is timed for longer before the trial is trained or shipped. A miss leads back to aiming."""
    own = [step for step in state.measures if step.round == state.round]
    if not state.spec.goal.is_timed or len(state.repaired) < 2 or len(own) >= _MOST_MEASURES:
        return None
    cut = state.cuts[contenders(state)[0]]
    run, is_measured = state.runs[cut.index], any(step.trial == cut.trial for step in state.measures)
    if is_measured or not run.outcome or not state.goal_check.surely_reaches(state.repaired[cut.trial]):
        return None
    source = cut.index if run.has_files else None
    return Measure(**state.next_step(cut.trial), plan=cut.plan, source=source, earlier=run.outcome)


def _int8_alone(cutting: Cutting) -> Cut | None:
    space, cost_goal = cutting.state.space, cutting.state.goal_check.cost_goal
    # It is no option if another scheme is both quicker and more faithful.
    if not space.int8_alone or not space.option_for(space.int8_alone) or space.cost not in ("latency", "size"):
        return None
    plan = Plan(scheme=space.int8_alone)
    can_win = cutting.model.predict(space.cost, plan) < _WITHIN_REACH * (cost_goal or 1)
    return cutting.cut_by(plan, "int8") if can_win else None
