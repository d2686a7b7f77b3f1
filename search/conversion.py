"""What a job does that only builds another job's weights for its own runtime. Importing this does not import torch."""

from search.policy.state import SearchState
from search.runs import Cut, Finish, Step, Wait


def decide(state: SearchState) -> Step | Wait | Finish:
    plan = state.preparation.conversion
    assert plan is not None
    if not state.runs:
        return Cut(**state.next_step(0), plan=plan, origin="converted")
    return Wait() if state.runs[0].is_open else Finish(winner=0 if state.runs[0].has_files else None)
