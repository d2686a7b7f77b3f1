"""Cutting a fine-tune into slices: how long each trains, and which are scored."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from search.fine_tunes import FineTune
from search.records import Run, RunNotes, RunRequest, Slice, Trained

LONGEST_SLICE_SECONDS = 60.0
"""What a crash may cost, unless saving so often would take more than its share."""
_COUNTED_SLICE_SECONDS = 20.0
"""For a fine-tune without a clock, whose length in seconds is not known."""
_LEAST_SLICES = 12
_OVERHEAD_SHARE = 0.05
"""Of the training time, for saving and resuming. Scoring gets as much again."""
_HANDOVER_SECONDS, _PARAMS_SAVED_A_SECOND = 0.5, 25e6
"""A guess at what saving and resuming takes, until one slice has followed another."""


@dataclass(frozen=True)
class Slicer:
    runs: Sequence[Run]
    notes: RunNotes
    """Those of every run that is decided now."""

    def first(self, start: Run, order: RunRequest, trained: Trained) -> RunRequest:
        """`order` is the whole fine-tune, which must beat the result of `start`."""
        assert start.outcome
        earlier = start.outcome.model_copy(update={"curve": []})
        notes = order.notes.model_copy(update={"divergence": earlier.loss, "earlier": earlier})
        piece = Slice(first=order.index, trained=trained)
        return self._cut(order.model_copy(update={"notes": notes}), piece, FineTune([]))

    def next(self, tune: FineTune, seconds: float | None, steps: int | None) -> RunRequest:
        """`seconds` is what is left for training, and `steps` the step at which it ends."""
        order, kept = tune.order, [result for _, result in tune.results if result.has_files]
        notes = {name: getattr(self.notes, name) for name in ("budget", "start", "clock")}
        if kept and not steps:
            notes |= {"divergence": kept[-1].loss, "earlier": kept[-1].model_copy(update={"curve": []})}
        changes = {"index": len(self.runs), "previous": None, "seconds": seconds, "steps": steps}
        order = order.model_copy(update=changes | {"notes": order.notes.model_copy(update=notes)})
        return self._cut(order, Slice(first=tune.slices[0].order.index, resumes=tune.saved, trained=tune.trained), tune)

    def _cut(self, order: RunRequest, piece: Slice, tune: FineTune) -> RunRequest:
        shortest = self._saving_seconds(order, tune) / _OVERHEAD_SHARE
        if (left := order.seconds) is None:
            seconds: float | None = max(_COUNTED_SLICE_SECONDS, shortest)
        else:
            # A brief fine-tune is judged by its end, so it is sliced only against crashes.
            least = _LEAST_SLICES if order.rung == 2 else 1
            wanted = min(LONGEST_SLICE_SECONDS, (piece.trained.seconds + left) / least)
            count = min(math.ceil(left / max(wanted, 1e-9)), math.floor(left / shortest))
            seconds = left / count if count > 1 else None
        scored_at = [result.slice.trained for _, result in tune.results if result.slice and result.slice.is_scored]
        began = tune.slices[0].order.slice if tune.slices else piece
        assert began
        unscored = piece.trained.seconds + (seconds or 0) - (scored_at or [began.trained])[-1].seconds
        changes = {
            "seconds": seconds,
            "is_scored": self._scoring_seconds <= _OVERHEAD_SHARE * unscored,
            "deadline": None if left is None else self.notes.clock + left,
        }
        return order.model_copy(update={"slice": piece.model_copy(update=changes)})

    def _saving_seconds(self, order: RunRequest, tune: FineTune) -> float:
        """The least time between two slices that went to neither training nor scoring. It includes the store's."""
        starts = [*(run.order.notes.clock for run in tune.slices), self.notes.clock]
        gaps = [
            end - start - run.outcome.scoring_seconds - (done.trained.seconds - run.order.slice.trained.seconds)
            for run, (start, end) in zip(tune.slices, itertools.pairwise(starts), strict=True)
            if run.order.slice and run.outcome and (done := run.outcome.slice)
        ]
        assert order.notes.earlier
        guess = _HANDOVER_SECONDS + order.notes.earlier.params / _PARAMS_SAVED_A_SECOND
        # The first slice's gap also holds a repair, and opening the job, so it only counts beside a second.
        return max(min(gaps), _HANDOVER_SECONDS / 2) if len(gaps) > 1 else guess

    @property
    def _scoring_seconds(self) -> float:
        written = (run.outcome for run in reversed(self.runs) if run.outcome and run.outcome.has_files)
        return next((result.scoring_seconds for result in written), 0)
