"""A job's fine-tunes, each read from the runs that are its slices. Importing this does not import torch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from search.records import CurvePoint, Run, RunRequest, RunResult, Trained

_SAME = 0.999
"""Repairing a cut again gives its divergence again only to within rounding."""


@dataclass(frozen=True)
class FineTune:
    slices: Sequence[Run]

    @property
    def order(self) -> RunRequest:
        """Of the latest slice."""
        return self.slices[-1].order

    @property
    def results(self) -> list[tuple[RunRequest, RunResult]]:
        return [(run.order, run.outcome) for run in self.slices if run.status == "succeeded" and run.outcome]

    @property
    def is_open(self) -> bool:
        return self.slices[-1].status in ("queued", "running")

    @property
    def is_finished(self) -> bool:
        return any(result.slice is None or result.slice.is_last for _, result in self.results[-1:])

    @property
    def has_failed(self) -> bool:
        """A slice that fails is tried once more if that saves earlier slices' work."""
        tries = 2 if self.results else 1
        return all(run.status == "failed" for run in self.slices[-tries:])

    @property
    def has_gained(self) -> bool:
        start = self.slices[0].order.notes.divergence or 0
        return any(result.divergence < _SAME * start for _, result in self.results[-1:])

    @property
    def saved(self) -> int | None:
        """The run that holds the training state to carry on from."""
        results = self.results
        return results[-1][0].index if results and not self.is_finished and not self.has_failed else None

    @property
    def trained(self) -> Trained:
        return next((result.slice.trained for _, result in self.results[-1:] if result.slice), Trained())

    @property
    def curve(self) -> list[CurvePoint]:
        return [point for _, result in self.results for point in result.curve]

    @property
    def standing(self) -> set[int]:
        """The slices that count as results: the latest with files, and the last.

        Where steps end a fine-tune, only the last counts once it is there. A seed then fixes the result, wherever the
        clock cut the slices.
        """
        results = self.results
        last = {results[-1][0].index} if self.is_finished else set()
        with_files = [order.index for order, result in results if result.has_files]
        return last if last and self.order.steps else last | set(with_files[-1:])


def fine_tunes(runs: Iterable[Run]) -> list[FineTune]:
    """In the order in which they began."""
    slices = defaultdict(list)
    for run in runs:
        if (order := run.order).rung:
            slices[order.slice.first if order.slice else order.index].append(run)
    return [FineTune(own) for own in slices.values()]


def passed_over(runs: Iterable[Run]) -> set[int]:
    """The slices that are no result, or no longer one."""
    return {index for tune in fine_tunes(runs) for index in {run.order.index for run in tune.slices} - tune.standing}


def fine_tune_warnings(runs: Sequence[Run], winner: RunRequest) -> list[str]:
    """For a job that was to fine-tune, and whose winner has been cut."""
    tunes, found = fine_tunes(runs), []
    for tune in tunes:
        if tune.has_failed and (error := tune.slices[-1].error):
            found.append(f"The fine-tune of trial {tune.order.trial} failed: {error.detail}")
    own = [tune for tune in tunes if tune.order.trial == winner.trial]
    finished = [tune for tune in own if tune.is_finished]
    if finished and not finished[-1].has_gained:
        found.append(f"The last fine-tune did not improve trial {winner.trial}, so the result has its earlier weights.")
    elif not winner.rung:
        found.append("The result is repaired but not fine-tuned. Extending the job gives fine-tuning more time.")
    return found
