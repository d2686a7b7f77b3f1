"""Encoder-decoders: distilled with teacher forcing, and scored on the text that they generate."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.preprocessing import Decoding
from pruning.data.source import NO_LABEL
from pruning.data.text.spacing import split_words, without_punctuation
from pruning.origin.installed import require
from pruning.tasks.base import Evidence, Items, SummedTask, Task, near_chance
from pruning.tasks.greedy import Model, Steps, decode
from pruning.tasks.losses import softened_kl, token_mean
from pruning.tasks.measures import ChangedAnswer
from pruning.tasks.registry import task

_SPARE_TOKENS = 16
"""A candidate is stopped at twice the dense model's length and this many more, since a broken one never ends."""
_CHANCE_ROWS, _CHANCE_PAIRINGS = 200, 12
"""More of either would measure chance more exactly, and delay the search."""
_LEAST_GAIN, _SURE_GAIN = 0.03, 0.25
"""Shares of the way from chance to a perfect score. A neighbouring row's reference gains a little, by its topic."""


class Written(NamedTuple):
    tokens: list[int]
    text: str
    reference: str | None


@dataclass(frozen=True)
class SequenceTask(SummedTask):
    needs = "an encoder-decoder from transformers, and labels that are texts"
    passes: ClassVar[int] = 4
    """About how many times scoring runs the model on a row."""
    hears: ClassVar[bool]
    library: ClassVar[str]

    output: int
    decoding: dict[str, Any]
    tokenizer: str

    @classmethod
    def configure(cls, evidence: Evidence) -> Task | None:  # type: ignore[override]
        decoding, labels = evidence.preprocessing.decoding, evidence.labels.get("validation")
        if decoding is None or evidence.tokenizer is None:
            return None
        has_texts, hears = labels is not None and labels.kind == "text", bool(evidence.preprocessing.sampling_rate)
        has_texts = has_texts and not evidence.options.ignores_labels
        if evidence.options.task != cls.name and (hears != cls.hears or has_texts == cls.scores_against_dense):
            return None
        if not has_texts and not cls.scores_against_dense:
            return None
        require(cls.library, f"The task {cls.name}")
        return cls(evidence.output, decoding.model_dump(), evidence.tokenizer)

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        real = self._real(batch.inputs[-1]).to(outputs[self.output].device)
        return token_mean(softened_kl(outputs[self.output], dense_outputs[self.output], temperature=1), real)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        """Each row's teacher-forced tokens and their logits, from which `generate` starts."""
        tokens = batch.inputs[-1]
        counts = self._real(tokens).sum(1).tolist()
        return [
            (row[:n].tolist(), logits[:n]) for row, logits, n in zip(tokens, outputs[self.output], counts, strict=True)
        ]

    @torch.no_grad()
    def generate(self, model: Model, outputs: Sequence[Tensor], batch: Batch, dense: Items | None) -> list[Written]:
        """`outputs` are the model's on `batch`, and `dense` what this gave for the dense model."""
        steps, rules, written = Steps(model, self.output), self.rules, []
        for row, (tokens, logits) in enumerate(self.collect(outputs, batch)):
            draft = dense[row].tokens if dense else tokens
            most = min(rules.max_length, 2 * len(draft) + _SPARE_TOKENS) if dense else rules.max_length
            step = steps.of_row([tensor[row : row + 1] for tensor in batch.inputs[:-1]])
            tokens = decode(step, rules, tokens, logits, draft, most)
            label = None if batch.target is None else batch.target[row]
            reference = None if label is None else bytes(label[label != NO_LABEL].tolist()).decode()
            written.append(Written(tokens, self.text_of(tokens), reference))
        return written

    def scored_outputs(self, count: int) -> list[int]:
        return list(range(count))

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        pairs = enumerate(zip(items, dense_items, strict=True))
        changed = ((row, ours, dense) for row, (ours, dense) in pairs if ours.text != dense.text)
        return [ChangedAnswer(row, dense.text, ours.text, dense.reference) for row, ours, dense in changed]

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens[len(self.rules.opening) :]).strip()

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        references = (dense.text if self.scores_against_dense else dense.reference for dense in dense_items)
        return np.array([self.counts(item.text, text) for item, text in zip(items, references, strict=True)], float)

    def check_dense(self, dense_items: Items) -> None:
        """Chance is the score of the same texts against other rows' references: any two share letters and words."""
        rows = [dense_items[at] for at in np.random.default_rng(0).permutation(len(dense_items))[:_CHANCE_ROWS]]
        if self.scores_against_dense or len(rows) < 4 or len({row.reference for row in rows}) < 2:
            return
        shifts = range(min(len(rows), _CHANCE_PAIRINGS + 1))
        score, *others = (self.metric(rows, rows[shift:] + rows[:shift]) for shift in shifts)
        chance = float(np.mean(others))
        gain, room = (score - chance, 100 - chance) if self.higher_is_better else (chance - score, chance)
        if gain <= np.clip(3 * np.std(others, ddof=1), _LEAST_GAIN * room, _SURE_GAIN * room):
            error = near_chance(
                f"a {self.metric_name} of {score:.1f}, and {chance:.1f} against the references of other rows",
                "Probably the references belong to other rows, or the model is for another task or language.",
            )
            remedy = "Check input_columns, label_column and prefix. To prune without labels, set the task to agreement."
            raise InputError(error.code, error.detail, remedy)

    @abstractmethod
    def counts(self, text: str, reference: str) -> Sequence[float]: ...

    def _real(self, tokens: Tensor) -> Tensor:
        """Rows are padded with the end token, which may also be part of the opening."""
        ends = tokens == self.rules.end[0]
        ends[:, : len(self.rules.opening)] = False
        return ends.cumsum(1) == 0

    @cached_property
    def rules(self) -> Decoding:
        return Decoding(**self.decoding)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.tokenizer)


@task(rank=1)
@dataclass(frozen=True)
class TextToText(SequenceTask):
    """sacreBLEU's chrF over all rows. Its public methods give no counts by row, which the intervals need."""

    name = "text-to-text"
    metric_name = "chrF"
    hears = False
    library = "sacrebleu"

    def counts(self, text: str, reference: str) -> Sequence[float]:
        return _chrf()._extract_corpus_statistics([text], [[reference]])[0]

    def score(self, totals: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda row: _chrf()._compute_f_score(row.tolist()), -1, totals)


@task(rank=2)
@dataclass(frozen=True)
class TextAgreement(TextToText):
    name = "text-agreement"
    metric_name = "chrF against dense"
    needs = "an encoder-decoder from transformers"
    scores_against_dense = True


@task(rank=3)
@dataclass(frozen=True)
class SpeechRecognition(SequenceTask):
    """jiwer's word error rate over all rows, in lower case, without punctuation, and as `split_words` splits."""

    name = "speech-recognition"
    metric_name = "word error rate"
    higher_is_better = False
    hears = True
    library = "jiwer"

    def counts(self, text: str, reference: str) -> Sequence[float]:
        import jiwer

        ours, theirs = (" ".join(split_words(without_punctuation(each.lower()))) for each in (text, reference))
        found = jiwer.process_words(theirs, ours)
        return found.substitutions + found.deletions + found.insertions, len(theirs.split())

    def score(self, totals: np.ndarray) -> np.ndarray:
        return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1)

    def drop(self, dense_metric: float, metric: float) -> float:
        """Of at least one point, since a dense model may get every word right."""
        return dense_metric - metric if self.higher_is_better else 100 * (metric - dense_metric) / max(dense_metric, 1)


@task(rank=4)
@dataclass(frozen=True)
class TranscriptAgreement(SpeechRecognition):
    name = "transcript-agreement"
    metric_name = "word agreement"
    needs = TextAgreement.needs
    higher_is_better = True
    scores_against_dense = True

    def score(self, totals: np.ndarray) -> np.ndarray:
        return np.maximum(100 - super().score(totals), 0)


def sequence_agreement(evidence: Evidence) -> Task | None:
    """What the task `agreement` means for an encoder-decoder."""
    return TextAgreement.configure(evidence) or TranscriptAgreement.configure(evidence)


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
