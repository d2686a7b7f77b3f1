"""Finding the answer to a question in a passage, scored by SQuAD's F1 over words."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.outputs import span_outputs
from pruning.data.text.answers import Passage
from pruning.data.text.spacing import is_unspaced, split_words, without_punctuation
from pruning.tasks.base import Evidence, Items, SummedTask, near_chance
from pruning.tasks.losses import softened_kl
from pruning.tasks.registry import task

TEMPERATURE = 2.0
MAX_ANSWER_TOKENS = 30
_CHANCE = 15.0
"""A random span shares a few words with the answer."""
_ROWS_INSPECTED = 5000
"""For a question without an answer."""
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(answer: str) -> list[str]:
    """Case, punctuation and articles do not count."""
    # SQuAD's own script drops only ASCII punctuation, and those for Chinese and Thai drop all.
    answer = without_punctuation(answer) if any(map(is_unspaced, answer)) else answer
    return split_words(re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)))


def answer_f1(predicted: str, true: str) -> float:
    """Two empty answers agree."""
    ours, theirs = Counter(_words(predicted)), Counter(_words(true))
    return 2 * (ours & theirs).total() / (ours + theirs).total() if ours or theirs else 1.0


@task(rank=12)
@dataclass(frozen=True)
class QuestionAnswering(SummedTask):
    name = "question-answering"
    metric_name = "F1"
    needs = "the outputs start_logits and end_logits, and questions with a context and answers"

    start: int
    end: int
    may_abstain: bool
    """Whether some questions have no answer, which a model says by pointing at the first token."""

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        ends = span_outputs(evidence.shapes)
        if not ends or not evidence.labels or any(labels.kind != "answers" for labels in evidence.labels.values()):
            return None
        searched = (labels for role, labels in evidence.labels.items() if role != "test")
        rows = (row for labels in searched for chunk in labels.chunks() for row in chunk)
        return cls(*ends, any(not Passage.from_row(row).answers for row in islice(rows, _ROWS_INSPECTED)))

    def scored_outputs(self, count: int) -> list[int]:
        return [self.start, self.end]

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        ours, dense = (torch.stack([each[self.start], each[self.end]]).float() for each in (outputs, dense_outputs))
        if batch.mask is not None:
            ours, dense = (logits.masked_fill(~batch.mask, -1e4) for logits in (ours, dense))
        return softened_kl(ours, dense, TEMPERATURE).mean()

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        starts, ends = (outputs[place].detach().float().cpu() for place in (self.start, self.end))
        masks, items = torch.ones_like(starts).bool() if batch.mask is None else batch.mask.cpu(), []
        for start, end, real, row in zip(starts, ends, masks, batch.target.cpu().numpy(), strict=True):
            answer = self._answer(start[real], end[real], passage := Passage.from_row(row))
            answers = passage.answers or [""]
            items.append((max(answer_f1(answer, true) for true in answers), 1, _words(answer) in map(_words, answers)))
        return items

    def score(self, totals: np.ndarray) -> np.ndarray:
        return 100 * totals[..., 0] / totals[..., 1]

    def other_metrics(self, items: Items, dense_items: Items) -> dict[str, float]:
        return {"exact match": 100 * float(np.mean([is_exact for _, _, is_exact in items]))}

    def check_dense(self, dense_items: Items) -> None:
        if (score := self.metric(dense_items, dense_items)) < _CHANCE:
            raise near_chance(
                f"{score:.1f} F1", "Probably the answers belong to other rows, or the model is untrained."
            )

    def _answer(self, start: Tensor, end: Tensor, passage: Passage) -> str:
        count, inside = len(passage.offsets), slice(passage.first, passage.first + len(passage.offsets))
        allowed = torch.ones(count, count, dtype=torch.bool).triu().tril(MAX_ANSWER_TOKENS - 1)
        scores = (start[inside, None] + end[None, inside]).masked_fill(~allowed, -torch.inf)
        if not count or (self.may_abstain and start[0] + end[0] > scores.max()):
            return ""
        first, last = divmod(int(scores.argmax()), count)
        return passage.text[passage.offsets[first][0] : passage.offsets[last][1]]
