"""Ordering each query's candidates, scored by nDCG@10 (Järvelin and Kekäläinen 2002) and MRR, as trec_eval has them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.outputs import row_width
from pruning.tasks.base import Evidence, Items, SummedTask, near_chance
from pruning.tasks.embedding import Embedding, vector_output
from pruning.tasks.measures import ChangedAnswer
from pruning.tasks.parts import Tally
from pruning.tasks.registry import task

DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)
_LEAST_QUERIES_TO_TELL = 20


def order_of(scores: np.ndarray) -> np.ndarray:
    """The best first. Of two that tie the later leads, as the greater document id does in trec_eval."""
    return np.argsort(np.nan_to_num(scores, nan=-np.inf), kind="stable")[::-1]


def ndcg(scores: np.ndarray, relevances: np.ndarray) -> float:
    found, ideal = (gains[:DEPTH] for gains in (relevances[order_of(scores)], np.sort(relevances)[::-1]))
    return float(found @ _DISCOUNTS[: len(found)] / (ideal @ _DISCOUNTS[: len(ideal)])) if ideal.any() else 0.0


def reciprocal_rank(scores: np.ndarray, is_relevant: np.ndarray) -> float:
    return 1 / (1 + int(is_relevant[order_of(scores)].argmax())) if is_relevant.any() else 0.0


@dataclass(frozen=True)
class _Query:
    rows: list[int]
    scores: np.ndarray
    relevances: np.ndarray


@task(rank=15)
@dataclass(frozen=True)
class Ranking(SummedTask):
    """An item is a row's score or direction, with its query, its relevance, and its place among the candidates."""

    name = "ranking"
    metric_name = "nDCG@10"
    needs = "a model that scores a pair of texts or embeds each, and queries with candidates"

    output: int
    variance: float | None
    """Of a cross-encoder's scores. None for an embedder."""

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        if not evidence.labels or any(labels.kind != "ranks" for labels in evidence.labels.values()):
            return None
        first = [evidence.labels[role].first() for role in ("validation", "test")]
        kind: Any = Ranking if all((labels[:, 1] >= 0).all() for labels in first) else RankingAgreement
        if (first[0][:, 2] < 0).any():
            return None if (output := vector_output(evidence)) is None else kind(output, None)
        if row_width(evidence.prediction.shape) != 1:
            return None
        scores = torch.cat([outputs[evidence.output].flatten() for _, outputs in evidence.dense_batches()])
        return kind(evidence.output, max(float(scores.var(correction=0)), 1e-12))

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        if self.variance is None:
            return Embedding(self.output).divergence(outputs, dense_outputs, batch)
        return (outputs[self.output].float() - dense_outputs[self.output]).square().mean() / self.variance

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        if self.variance is None:
            return Embedding(self.output).collect(outputs, batch)
        return list(zip(outputs[self.output].flatten().tolist(), batch.target.tolist(), strict=True))

    def by_sample(self, items: Items, dense_items: Items) -> tuple[Items, Items]:
        """A query's nDCG, its reciprocal rank and a count, so that an interval is over queries."""
        ours, dense = _queries(items), _queries(dense_items)
        wanted = list(map(self._wanted, dense))

        def scored(side: list[_Query]) -> Items:
            pairs = zip(side, wanted, strict=True)
            return [(ndcg(own.scores, gains), reciprocal_rank(own.scores, hits), 1) for own, (gains, hits) in pairs]

        return scored(ours), scored(dense)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return 100 * totals[..., 0] / totals[..., 2]

    def other_metrics(self, items: Items, dense_items: Items) -> dict[str, float]:
        return {"MRR": 100 * float(np.mean([rank for _, rank, _ in items]))}

    def row_tallies(self, items: Items, dense_items: Items) -> list[Tally]:
        return []

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        """For each query with a new first candidate, the row of the one that the dense model put first."""
        found = []
        for ours, dense in zip(_queries(items), _queries(dense_items), strict=True):
            first = int(order_of(dense.scores)[0])
            if place := order_of(ours.scores).tolist().index(first):
                label = None if self.scores_against_dense else f"relevance {dense.relevances[first]:g}"
                found.append(ChangedAnswer(dense.rows[first], "rank 1", f"rank {place + 1}", label))
        return found

    def check_dense(self, dense_items: Items) -> None:
        queries, random = _queries(dense_items), np.random.default_rng(0)
        if self.scores_against_dense or len(queries) < _LEAST_QUERIES_TO_TELL:
            return
        own = np.array([ndcg(query.scores, query.relevances) for query in queries])
        chance = np.mean([ndcg(random.random(len(query.rows)), query.relevances) for query in queries * 10])
        if own.mean() <= chance < 0.9:
            raise near_chance(f"an nDCG@10 of {100 * own.mean():.1f}", "A random order does as well.")

    def _wanted(self, dense: _Query) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's gain, and whether finding it counts for the reciprocal rank."""
        return dense.relevances, dense.relevances > 0


@task(rank=16)
@dataclass(frozen=True)
class RankingAgreement(Ranking):
    """The dense model's first ten candidates stand in for the relevant ones, with gains from 10 down to 1."""

    name = "ranking-agreement"
    metric_name = "nDCG@10 of the dense order"
    scores_against_dense = True

    def _wanted(self, dense: _Query) -> tuple[np.ndarray, np.ndarray]:
        ranks = np.argsort(order_of(dense.scores))
        return (DEPTH - ranks).clip(0), ranks == 0


def _queries(items: Items) -> list[_Query]:
    rows = defaultdict(list)
    for row, (_, (query, _, place)) in enumerate(items):
        rows[query].append((place, row))
    found = []
    for _, own in sorted(rows.items()):
        asked, candidates = [row for place, row in own if place < 0], [row for place, row in sorted(own) if place >= 0]
        values = np.array([items[row][0] for row in candidates])
        # An embedder's query may have been left out, for giving NaN.
        if len(values) and (asked or values.ndim == 1):
            scores = values @ items[asked[0]][0] if asked else values
            found.append(_Query(candidates, scores, np.array([items[row][1][1] for row in candidates])))
    return found
