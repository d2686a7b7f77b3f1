"""Compute steps without torch. The real policy schedules them, so only what a trial computes is made up.

The "model" is a JSON `Script` that says how long trials take and which of them misbehave.
"""

from pydantic import BaseModel


class Script(BaseModel, extra="forbid"):
    seconds: float = 0.02
    """How long a run sleeps, unless it is a fine-tune that only the clock limits."""
    tuning_seconds: float = 0
    """In place of `seconds` for a fine-tune that steps limit. The preparation foresees it."""
    groups: int = 3
    crash: list[int] = []
    """Trials that kill their compute process every time."""
    hog: list[int] = []
    fail_in_training: list[int] = []
    hang: list[int] = []
    diverge: list[int] = []
    """Trials with the divergence of a model whose outputs are not finite, and a loss of NaN."""
    harms: list[str] = []
    """Classes that the result is found to harm when it is verified, if the job has a limit."""
    is_unsettled: bool = False
    """Whether the test data is too small to settle a goal that is otherwise met."""
    refuse_data: bool = False
    salt: str = ""
    """Makes the job's files differ from those of other jobs."""
