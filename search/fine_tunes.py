"""A job's fine-tunes, each read from the runs that are its slices. Importing this does not import torch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from search.records import CurvePoint, RunResult, Trained
from search.runs import Run, Step, Train

_SAME = 0.999
"""Repairing a cut again gives its divergence again only to within rounding."""
_PATIENCE, _TOO_LATE_TO_STOP = 0.12, 0.7
"""Shares of a fine-tune's time. Near its end the falling rate brings gains that no trend shows."""


@dataclass(frozen=True)
class FineTune:
    slices: Sequence[Run]

    @cached_property
    def steps(self) -> list[Train]:
        return [run.step for run in self.slices if isinstance(run.step, Train)]

    @property
    def step(self) -> Train:
        """Of the latest slice."""
        return self.steps[-1]

    @cached_property
    def results(self) -> list[tuple[Train, RunResult]]:
        runs = zip(self.steps, self.slices, strict=True)
        return [(step, run.outcome) for step, run in runs if run.status == "succeeded" and run.outcome]

    @property
    def is_open(self) -> bool:
        return self.slices[-1].is_open

    @property
    def is_finished(self) -> bool:
        return any(result.slice and result.slice.is_last for _, result in self.results[-1:])

    @property
    def has_failed(self) -> bool:
        """A slice that fails is tried once more if that saves earlier slices' work."""
        tries = 2 if self.results else 1
        return all(run.status == "failed" for run in self.slices[-tries:])

    @property
    def is_under_way(self) -> bool:
        return self.is_open or self.saved is not None

    @property
    def loss(self) -> float:
        """The lowest so far."""
        return next((result.loss for _, result in self.results[-1:]), self._first_loss)

    @property
    def has_gained(self) -> bool:
        return self.loss < _SAME * self._first_loss

    @property
    def has_stalled(self) -> bool:
        """Whether it has gained nothing for a while, and its trend promises nothing by its end.

        Only a fine-tune that the clock ends is stopped, since where slices end must not change a counted one.
        """
        step, best, gained_at, scores = self.step, self._first_loss, self.began, []
        if step.steps or step.seconds is None or self.is_finished:
            return False
        for _, result in self.results:
            if result.slice and (loss := result.slice.loss) is not None:
                scores.append((result.slice.trained.seconds, loss))
                best, gained_at = (loss, scores[-1][0]) if loss < _SAME * best else (best, gained_at)
        if len(scores) < 2 or self.slices[-1].status != "succeeded":
            return False
        (before, earlier), (now, latest) = scores[-2:]
        end = step.slice.trained.seconds + step.seconds
        is_due = _PATIENCE * (end - self.began) <= now - gained_at and now < _TOO_LATE_TO_STOP * end
        return is_due and latest + min(latest - earlier, 0) * (end - now) / max(now - before, 1e-9) >= _SAME * best

    @property
    def saved(self) -> int | None:
        """The run that holds the training state to carry on from."""
        results, is_over = self.results, self.is_finished or self.has_failed or self.has_stalled
        return results[-1][0].index if results and not is_over else None

    @property
    def began(self) -> float:
        """The seconds that an earlier fine-tune had trained, if this one carries on from there."""
        return self.steps[0].slice.trained.seconds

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
        with_files = [step.index for step, result in results if result.has_files]
        return last if last and self.step.steps else last | set(with_files[-1:])

    @property
    def _first_loss(self) -> float:
        return self.steps[0].earlier.loss


def fine_tunes(runs: Iterable[Run]) -> list[FineTune]:
    """In the order in which they began."""
    slices = defaultdict(list)
    for run in runs:
        if isinstance(run.step, Train):
            slices[run.step.slice.first].append(run)
    return [FineTune(own) for own in slices.values()]


def leading_fine_tune(tunes: Iterable[FineTune]) -> FineTune | None:
    """The one that more time would go to: the best of those on the trial that was trained last."""
    latest = [tune for tune in tunes if not tune.has_failed][::-1]
    own = (tune for tune in latest if tune.step.trial == latest[0].step.trial)
    return min(own, key=lambda tune: tune.loss, default=None)


def superseded(tunes: Iterable[FineTune]) -> set[int]:
    """The slices that are no result, or no longer one."""
    return {index for tune in tunes for index in {step.index for step in tune.steps} - tune.standing}


def fine_tune_warnings(runs: Sequence[Run], winner: Step) -> list[str]:
    """For a job that was to fine-tune, and whose winner has been cut."""
    tunes, found = fine_tunes(runs), []
    for tune in tunes:
        if tune.has_failed and (error := tune.slices[-1].error):
            found.append(f"The fine-tune of trial {tune.step.trial} failed: {error.detail}")
    latest = [tune for tune in tunes if tune.step.round.budget == runs[-1].step.round.budget and not tune.has_failed]
    if latest and latest[-1].has_stalled and not any(tune.is_finished for tune in latest[-2:]):
        found.append("The job ended early, since further fine-tuning gained nothing.")
    own = [tune for tune in tunes if tune.step.trial == winner.trial and (tune.is_finished or tune.has_stalled)]
    if own and not any(tune.has_gained for tune in own):
        found.append(f"No fine-tune improved trial {winner.trial}, so the result has its repaired weights.")
    elif not isinstance(winner, Train):
        found.append("The result is repaired but not fine-tuned. Extending the job gives fine-tuning more time.")
    return found
