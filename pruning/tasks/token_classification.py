"""A tag for each word, scored by the F1 over whole entities, as CoNLL's evaluation counts them."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.source import listed
from pruning.tasks.base import Evidence, Items, Labels, SummedTask, near_chance
from pruning.tasks.f1 import f1_score
from pruning.tasks.label_mapping import class_numbers, match_names
from pruning.tasks.losses import are_probabilities, as_logits, softened_kl, token_mean
from pruning.tasks.measures import ChangedAnswer
from pruning.tasks.parts import Tally, counted_class_tally
from pruning.tasks.registry import task

TEMPERATURE = 2.0
_CHANCE = 5.0
_PREFIXED = re.compile("([BIESLU])[-_](.+)")


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The type, first and last word of each, under IO, BIO, BIOES or BILOU. A tag without a prefix covers one word."""
    found: list[tuple[str, int, int]] = []
    unfinished = None
    for place, tag in enumerate(tags):
        prefix, kind = parts.groups() if (parts := _PREFIXED.fullmatch(tag.upper())) else ("S", tag.upper())
        if prefix in "IEL" and kind == unfinished:
            found[-1] = (kind, found[-1][1], place)
        elif kind != "O":
            found.append((kind, place, place))
        unfinished = kind if prefix in "BI" and kind != "O" else None
    return set(found)


@task(rank=15)
@dataclass(frozen=True)
class TokenClassification(SummedTask):
    name = "token-classification"
    metric_name = "entity F1"
    needs = "class scores for each token, and words with a tag each"

    output: int
    probabilities: bool
    tags: list[str]
    """The model's classes, then the data's tags that it lacks, such as B-PER for a model that has only I-PER."""
    mapping: dict[str, int]

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        scores, splits = evidence.prediction, evidence.labels.values()
        # Arrays of numbers say nothing of entities, so they count only where the task is asked for.
        kinds = ("tags", "values") if evidence.options.task else ("tags",)
        if not splits or scores.ndim != 3 or any(each.kind not in kinds or each.first().ndim != 2 for each in splits):
            return None
        width, tags = scores.shape[2], list(evidence.preprocessing.labels)
        names = sorted({name for labels in splits for name in labels.names or _numbers_in(labels)})
        numbered = {name: int(name) for name in names if re.fullmatch("[0-9]{1,9}", name)}
        mapping = numbered | evidence.options.label_map
        if len(tags) != width:
            mapping |= match_names(evidence, width) if len(numbered) < len(names) else {}
            by_class = {number: name for name, number in mapping.items() if name not in numbered}
            if not by_class:
                detail = "The tags are numbers and the model carries no names, so nothing says where an entity is."
                raise InputError("label_names", detail, 'Give label_map with each tag, such as {"O": 0, "B-PER": 1}.')
            tags = [by_class.get(number, "O") for number in range(width)]
        if wrong := [name for name in names if mapping.get(name, 0) >= width]:
            detail = f"The tags {listed(wrong)} are out of range: the model has {width} classes."
            raise InputError("label_range", detail, "Correct them, or give label_map.")
        if numbered.keys() - evidence.options.label_map.keys():
            evidence.warn(f"The tags are numbers, and were taken for the model's own: {listed(tags)}.")
        own = [name for name in names if name not in mapping]
        if unknown := {entity[0] for entity in entities(own)} - {entity[0] for entity in entities(tags)}:
            evidence.warn(f"The model has no class for the entities {listed(sorted(unknown))}, so it misses them all.")
        mapping |= {name: width + place for place, name in enumerate(own)}
        return cls(evidence.output, are_probabilities(scores), tags + own, mapping)

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        return torch.from_numpy(class_numbers(labels, names, self.mapping))

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        ours, dense = (as_logits(each[self.output], self.probabilities) for each in (outputs, dense_outputs))
        return token_mean(softened_kl(ours, dense, TEMPERATURE), batch.mask)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        items = []
        for best, labels in zip(outputs[self.output].argmax(2).tolist(), batch.target.tolist(), strict=True):
            words = [place for place, label in enumerate(labels) if label >= 0]
            predicted, true = (entities([self.tags[row[place]] for place in words]) for row in (best, labels))
            items.append((predicted, true))
        return items

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        return np.array([(len(predicted & true), len(predicted), len(true)) for predicted, true in items], float)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return f1_score(totals)

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        kinds = sorted({kind for tag in self.tags for kind, _, _ in entities([tag])})
        places, counts = (
            {kind: place for place, kind in enumerate(kinds)},
            np.zeros((2, len(items), len(kinds), 3), int),
        )
        for side, own in zip(counts, (items, dense_items), strict=True):
            for row, (predicted, true) in enumerate(own):
                for column, found in enumerate((predicted & true, predicted, true)):
                    for kind, _, _ in found:
                        side[row, places[kind], column] += 1
        return [counted_class_tally(self.metric_name, counts[0], counts[1], kinds.__getitem__, f1_score)]

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        def spans(found: set[tuple[str, int, int]]) -> str:
            ordered = sorted(found, key=lambda entity: entity[1])
            return ", ".join(f"{kind} (words {first + 1}-{last + 1})" for kind, first, last in ordered) or "none"

        return [
            ChangedAnswer(row, spans(dense), spans(ours), spans(true))
            for row, ((ours, true), (dense, _)) in enumerate(zip(items, dense_items, strict=True))
            if ours != dense
        ]

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        best = outputs[self.output].argmax(2)
        real = torch.ones_like(best).bool() if batch.mask is None else batch.mask
        return [set(row[tokens].tolist()) for row, tokens in zip(best, real, strict=True)]

    def check_dense(self, dense_items: Items) -> None:
        if (score := self.metric(dense_items, dense_items)) < _CHANCE:
            raise near_chance(f"{score:.1f} F1", "Probably the tags are named or numbered otherwise than its classes.")


def _numbers_in(labels: Labels) -> set[str]:
    return {str(int(number)) for chunk in labels.chunks() for number in np.unique(chunk) if number >= 0}
