"""A verdict in words, the same in Python, on the command line and on the pages."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

Verdict = Literal["met", "missed", "unsettled"]


class _Part(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def harmed(self) -> bool: ...


class _Judged(Protocol):
    """A `Result`, or the service's `Report`."""

    @property
    def verdict(self) -> Verdict | None: ...
    @property
    def verified(self) -> bool: ...
    @property
    def conclusive(self) -> bool | None: ...
    @property
    def samples_to_settle(self) -> int | None: ...
    @property
    def parts(self) -> Sequence[_Part]: ...


def verdict_text(result: _Judged) -> str:
    """Such as "met" or "missed; pruning harms class 7". What follows the semicolon explains. Empty without a goal."""
    said: str = result.verdict or ""
    if not said:
        return ""
    if not result.verified:
        said += " on the validation data"
    if harmed := [part.name for part in result.parts if part.harmed]:
        return f"{said}; pruning harms {harmed[0]}{' and other parts' * (len(harmed) > 1)}"
    if said == "met" and result.conclusive is False:
        # Only a report that was stored without a verdict says this.
        said = "met, but not conclusive"
    elif said != "unsettled":
        return said
    rows = result.samples_to_settle
    return f"{said}; {f'about {rows:,}' if rows else 'no practical number of'} test samples would settle it"


def verdict_in(report: Mapping[str, Any]) -> Verdict | None:
    """A report that was stored without a verdict keeps the judgement that it was given."""
    if "verdict" in report:
        return report["verdict"]
    if all(value is None for value in report.get("spec", {}).get("goal", {}).values()):
        return None
    return "met" if report.get("goal_met") else "missed"
