"""The order for a new trial."""

from collections.abc import Callable
from typing import Any

from pruning.runtimes import runtimes
from search.policy.proposals import Proposal, Proposer
from search.policy.rounds import Round
from search.policy.standings import undominated
from search.records import RunRequest, Timing, TrialScore


def next_trial(round_: Round, propose: Callable[[Proposer], Proposal | None]) -> RunRequest | None:
    proposer = Proposer(round_.space, round_.goal_check, round_.runs, round_.spec.seed)
    if (proposal := propose(proposer)) is None:
        return None
    notes: dict[str, Any] = {"params": proposal.params, "rivals": _rivals(round_)}
    if runtimes()[round_.spec.latency.runtime].builds_slowly:
        share = proposer.model.predict("latency", proposal.plan) * proposer.model.correction("latency", proposal.plan)
        notes["timing"] = _predicted_timing(round_, share)
    return RunRequest(
        index=len(round_.runs),
        trial=len(round_.trials),
        rung=0,
        origin=proposal.origin,
        ratios=round_.space.ratios(proposal.plan),
        timed=True,
        notes=round_.notes.model_copy(update=notes),
        **dict(proposal.plan),
    )


def _predicted_timing(round_: Round, share: float) -> Timing:
    dense = round_.goal_check.dense.latency_ms
    return Timing(
        latency_ms=dense * share,
        latency_interval=(dense * share,) * 2,
        dense_latency_ms=dense,
        speedup=1 / share,
        speedup_interval=(1 / share,) * 2,
        hardware=round_.hardware,
        predicted=True,
    )


def _rivals(round_: Round) -> list[TrialScore]:
    """The best and the front, among the runs that have files."""
    runs = round_.runs
    table = {index: score for index, score in round_.table.items() if (own := runs[index].outcome) and own.has_files}
    chosen = set(undominated({index: (entry.cost, entry.drop) for index, entry in table.items()}))
    if round_.goal_check.limit is not None:
        chosen |= set(undominated({index: (entry.cost, entry.divergence) for index, entry in table.items()}))
    if table:
        chosen.add(min(table, key=lambda index: round_.goal_check.rank(table[index])))
    return [table[index] for index in sorted(chosen)]
