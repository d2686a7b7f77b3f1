"""An engine without torch, for what the service must do whatever a trial computes.

Its "model" is a JSON `Script` that says how long trials take and which of them misbehave.
"""

from pydantic import BaseModel


class Script(BaseModel, extra="forbid"):
    seconds: float = 0.02
    """How long a trial sleeps."""
    groups: int = 3
    crash: list[int] = []
    """Trials that kill their compute process every time."""
    hog: list[int] = []
    hang: list[int] = []
    diverge: list[int] = []
    """Trials whose figures are NaN."""
    refuse_data: bool = False
    salt: str = ""
    """Makes the job's files differ from those of other jobs."""
