"""Predicting the next token, scored by perplexity or by agreement with the dense model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.base import WORST, Evidence, Items, SummedTask, near_chance
from pruning.tasks.losses import finite_logits, softened_kl, token_mean
from pruning.tasks.registry import task


@task(rank=20)
@dataclass(frozen=True)
class LanguageModelling(SummedTask):
    name = "language-modelling"
    metric_name = "perplexity"
    higher_is_better = False
    predicts_next_token = True
    needs = "a model that takes token ids and scores each next token from the earlier ones alone"

    output: int
    ids: int
    """The input that holds the tokens."""
    vocabulary: int

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        if (found := cls.if_causal(evidence)) is None:
            return None
        if evidence.options.task or (evidence.from_text and not evidence.labels):
            return found
        # Token arrays count as text if the model predicts them better than chance. Any y is then ignored.
        items = found.collect(list(evidence.outputs.values()), evidence.batch)
        return None if found._near_chance(items) else found

    @classmethod
    def if_causal(cls, evidence: Evidence) -> Self | None:
        logits, inputs = evidence.prediction, evidence.batch.inputs
        whole = [i for i, x in enumerate(inputs) if not x.is_floating_point() and x.shape == logits.shape[:2]]
        if logits.ndim != 3 or not whole:
            return None
        # Masks, token types and positions rise and fall far less than ids do.
        ids = max(whole, key=lambda at: (int(inputs[at].long().diff(n=2).abs().sum()), int(inputs[at].max())))
        found = cls(evidence.output, ids, logits.shape[2])
        return found if int(inputs[ids].max()) < found.vocabulary and found._is_causal(evidence) else None

    def targets(self, labels: np.ndarray, names: list[str] | None) -> None:
        return None

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        return token_mean(softened_kl(outputs[self.output], dense_outputs[self.output], temperature=1), batch.scored)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        logits = outputs[self.output].detach()
        ids = batch.inputs[self.ids].to(logits.device).long()
        real = torch.ones_like(ids).bool() if batch.mask is None else batch.mask.to(logits.device)
        counted = real[:, :-1] & real[:, 1:] if batch.answers is None else batch.answers[:, :-1].to(logits.device)
        items = []
        for scores, tokens, scored in zip(logits, ids, counted, strict=True):
            losses = F.cross_entropy(scores[:-1][scored].float(), tokens[1:][scored], reduction="none")
            items.append((float(losses.nan_to_num(WORST, WORST).double().sum()), len(losses)))
        return items

    def score(self, totals: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(totals[..., 0] / np.maximum(totals[..., 1], 1), math.log(WORST)))

    def check_dense(self, dense_items: Items) -> None:
        if self._near_chance(dense_items):
            score = f"a perplexity of {self.metric(dense_items, dense_items):,.0f}, near chance ({self.vocabulary:,})"
            raise near_chance(score, "Probably the tokenizer is another model's, or the model is untrained.")

    def _near_chance(self, items: Items) -> bool:
        return self.metric(items, items) > self.vocabulary / 2

    def _is_causal(self, evidence: Evidence) -> bool:
        """Whether the first real token's logits stay the same when the later tokens change."""
        inputs, tokens, mask = list(evidence.batch.inputs), evidence.batch.inputs[self.ids], evidence.batch.mask
        real = torch.ones_like(tokens).bool() if mask is None else mask
        first, later = real & (real.cumsum(1) == 1), real.cumsum(1) > 1
        inputs[self.ids] = torch.where(later, (tokens == 0).to(tokens.dtype), tokens)
        before, after = map(finite_logits, (evidence.prediction, evidence.run(tuple(inputs))[self.output]))
        change = (before - after).abs().amax(2)
        return bool(change.where(first, 0).max() <= 1e-3 * change.where(real, 0).max())


@task(rank=85)
@dataclass(frozen=True)
class NextTokenAgreement(LanguageModelling):
    """The share of the positions at which the likeliest next token is the dense model's."""

    name = "next-token-agreement"
    metric_name = "next-token agreement"
    higher_is_better = True
    scores_against_dense = True

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        """A causal model's last output may as well be features, so it takes the user's word or the output's name."""
        is_meant = evidence.options.task or (
            not evidence.labels and list(evidence.outputs)[evidence.output] == "logits"
        )
        return cls.if_causal(evidence) if is_meant else None

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        tokens = outputs[self.output].argmax(2).cpu()
        scored = torch.ones_like(tokens).bool() if batch.scored is None else batch.scored.cpu()
        return [row[counts].numpy() for row, counts in zip(tokens, scored, strict=True)]

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        return np.array([[(ours == theirs).sum(), len(ours)] for ours, theirs in zip(items, dense_items, strict=True)])

    def score(self, totals: np.ndarray) -> np.ndarray:
        return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1)

    def check_dense(self, dense_items: Items) -> None:
        """It agrees with itself."""
