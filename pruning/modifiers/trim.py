"""Dropping the tokens that the data's languages do not need (Ushio, Zhou and Camacho-Collados 2023)."""

import json
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from prunery.errors import InputError
from pruning.costs import Factor
from pruning.data.preprocessing import PREPROCESSING_FILE, TOKENIZER_FILE
from pruning.modifiers.base import UNPROBED_HARM, Chosen, Modifier, Probe, Subject
from pruning.plan import Choice, choice_key
from pruning.probing import Prober
from pruning.repair.calibration import Calibration
from pruning.structure.counting import Count
from pruning.structure.shrink import Candidate, unchanged
from pruning.vocabulary.respelling import Respelling
from pruning.vocabulary.table import Table
from pruning.vocabulary.tokens import Vocabulary

TOKENS = "tokens"
"""The name of the one choice."""
_RECIPE_VERSION, _OPTIONS = 3, 8
_NEEDLESS = 1e-7
"""As the harm of keeping other alphabets' tokens, so that they go even where the goal does not count them."""


class Trim(Modifier):
    """Every option keeps the training data's tokens, so a candidate is repaired and trained before it is trimmed."""

    name, order, is_after_training = "trim", 90, True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        network, layout = self.analysis.network, subject.train and subject.train.text_layout(self.analysis.network)
        if not subject.train or not layout or TOKENIZER_FILE not in network.extras:
            detail = (
                "Trimming the vocabulary needs a model with one input of tokens and its tokenizer, and text as data."
            )
            raise InputError(
                "cannot_trim", detail, "Give such a model as hf:NAME or as its folder, or leave out trim_vocabulary."
            )
        self._layout, self._vocabulary = layout, Vocabulary(network.extras[TOKENIZER_FILE])
        self._table = table = Table.of(network, list(network.signature.inputs)[layout.ids])
        self._order, least, in_alphabet = self._vocabulary.by_need(
            {*subject.train.token_ids(), layout.pad_id, *table.compared}
        )
        # A tokenizer may have added tokens that the model has no row for.
        most = min(in_alphabet, table.size - 1) if max(self._order) < table.size else 0
        self._sizes = sorted({round(size) for size in np.geomspace(least, most, _OPTIONS)}) if most >= least else []
        self._harm = [UNPROBED_HARM] * len(self._sizes)

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return subject.options.trim_vocabulary

    def probes(self, prober: Prober) -> list[Probe]:
        """The smallest vocabulary is scored, and each other harms as it loses tokens of those rows."""

        def probe() -> None:
            larger, network = (
                prober.with_more_rows(4),
                self.apply(unchanged(self.analysis), {TOKENS: self._sizes[0]}, None).network,
            )
            respelling = Respelling(self._vocabulary, network.extras[TOKENIZER_FILE], self._layout, self._table.size)
            divergence = larger.divergence_of(respelling.fed_to(network, prober.task.predicts_next_token))
            ids = np.concatenate([inputs[self._layout.ids].flatten().cpu().numpy() for inputs in larger.inputs()])
            lost = [int((~np.isin(ids, self._order[:size])).sum()) for size in self._sizes]
            # One more lost token stands for the rows that were not seen, and fades as the vocabulary grows.
            unseen = np.linspace(1, 0, len(lost))
            self._harm = (divergence * (np.array(lost) - lost[-1] + unseen) / (lost[0] + 1)).tolist()

        return [probe] if self._sizes else []

    def choices(self) -> list[Choice]:
        options, harm = [*self._sizes, self._table.size], [*self._harm, _NEEDLESS]
        return [Choice(modifier=self.name, name=TOKENS, options=list(options), harm=harm)] if self._sizes else []

    def price(self, counts: list[Count]) -> list[Count]:
        sizes, table = (*self._sizes, self._table.size), self._table
        factor = Factor(
            choice=choice_key(self.name, TOKENS), options=sizes, factors=tuple(n / table.size for n in sizes)
        )
        reads = {
            node.name for node in self.analysis.network.graph.find_nodes(op="get_attr") if node.target in table.tensors
        }

        def shrinks(count: Count) -> bool:
            nodes: Collection[str] = reads if count.kind == "params" else table.heads
            return bool(self._sizes and count.kind != "calls" and count.nodes and count.nodes[0] in nodes)

        return [replace(count, factors=(*count.factors, factor)) if shrinks(count) else count for count in counts]

    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        if TOKENS not in chosen:
            return candidate
        kept, extras = sorted(self._order[: int(chosen[TOKENS])]), dict(candidate.network.extras)
        extras[TOKENIZER_FILE] = self._vocabulary.trimmed(kept)
        settings = json.loads(extras.get(PREPROCESSING_FILE, "{}")) | {"pad_id": kept.index(self._layout.pad_id)}
        extras[PREPROCESSING_FILE] = json.dumps(settings, indent=1)
        network = self._table.trimmed(candidate.network, kept).with_extras(extras)
        names = sorted(self._table.tensors & network.tensors.keys())
        indices = candidate.indices | {name: {**candidate.indices.get(name, {}), 0: np.array(kept)} for name in names}
        return replace(candidate, network=network, indices=indices).with_recipe(_RECIPE_VERSION, vocabulary=names)
