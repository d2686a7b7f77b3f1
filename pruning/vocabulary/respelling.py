"""Running a model whose tokenizer was trimmed on rows that the dense model's tokenizer made.

Trimming changes only how a word is split. So each word that holds a lost token is put together again and split by the
new tokenizer, which gives the ids that the raw text would. Each token's outputs are then lined up with the dense ones.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from pruning.data.dataset import TextLayout
from pruning.vocabulary.tokens import Vocabulary

Model = Callable[..., list[Tensor]]
_LOST_LOG_PROBABILITY = -15.0
"""Of a token that the model can no longer give in one step, other than the one that comes next."""


@dataclass(frozen=True)
class _Row:
    ids: list[int]
    sources: list[int]
    """For each of the new tokens, the place of the dense token in which it ends."""


class Respelling:
    def __init__(self, dense: Vocabulary, trimmed: str, layout: TextLayout, width: int) -> None:
        """`width` is that of the dense model's table."""
        self._dense, self._layout, self._width = dense, layout, width
        self.tokenizer = tokenizer = Tokenizer.from_str(trimmed)
        own = tokenizer.get_vocab()
        self._new = {number: own[piece] for piece, number in dense.ids.items() if piece in own}

    def inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._convert(inputs)[0]

    def fed_to(self, model: Model, predicts_next: bool) -> Model:
        """As a model that takes and gives what the dense one does."""

        def call(*inputs: Tensor) -> list[Tensor]:
            converted, sources = self._convert(inputs)
            ids, length = converted[self._layout.ids], inputs[0].shape[1]
            # A token's own output is at its first piece, and the prediction of the next token at its last.
            wanted = torch.arange(length, device=sources.device).expand(len(sources), -1).contiguous()
            places = torch.searchsorted(sources, wanted, right=predicts_next) - int(predicts_next)
            places, found = places.clamp(0, sources.shape[1] - 1), []
            for output in model(*converted):
                if output.shape[:2] != ids.shape or (output.ndim == 2 and not self._layout.has_token_rows):
                    found.append(output)
                    continue
                lined_up = output[torch.arange(len(output))[:, None], places]
                if output.shape[2:] == (len(self._new),):
                    lined_up = self._widened(lined_up)
                    if predicts_next:
                        _spell_out_targets(lined_up, output, ids, sources, inputs[self._layout.ids])
                found.append(lined_up)
            return found

        return call

    def _widened(self, logits: Tensor) -> Tensor:
        wide = logits.new_full((*logits.shape[:2], self._width), _LOST_LOG_PROBABILITY)
        wide[..., self._old_ids.to(logits.device)] = logits.log_softmax(-1)
        return wide

    @cached_property
    def _old_ids(self) -> Tensor:
        return torch.tensor(sorted(self._new, key=self._new.__getitem__))

    def _convert(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        layout, dense = self._layout, inputs[self._layout.ids]
        real = (
            dense != layout.pad_id if layout.mask is None else (inputs[layout.mask] != 0) ^ layout.marks_padding
        ).cpu()
        rows = [self._row(ids.tolist(), own) for ids, own in zip(dense, real.numpy(), strict=True)]
        width = max(dense.shape[1], *(len(row.ids) for row in rows))

        def padded(values: list[list[int]], fill: int) -> Tensor:
            fills = ([fill] * (width - len(own)) for own in values)
            lists = [more + own if layout.pads_left else own + more for own, more in zip(values, fills, strict=True)]
            return torch.tensor(lists, device=dense.device)

        sources = padded([row.sources for row in rows], -1 if layout.pads_left else dense.shape[1])
        is_real, places = (sources >= 0) & (sources < dense.shape[1]), sources.clamp(0, dense.shape[1] - 1)
        converted = [x.gather(1, places).where(is_real, fill) for x, fill in zip(inputs, layout.fills, strict=True)]
        converted[layout.ids] = padded([row.ids for row in rows], self._new[layout.pad_id])
        if layout.positions is not None:
            converted[layout.positions] = (is_real.cumsum(1) - 1).clamp_min(0)
        return [new.to(old.dtype) for new, old in zip(converted, inputs, strict=True)], sources

    def _row(self, ids: list[int], real: np.ndarray) -> _Row:
        places = np.flatnonzero(real)
        tokens = [
            token
            for word in self._words(ids, range(places[0], places[-1] + 1) if len(places) else range(0))
            for token in self._split(ids, word)
        ]
        while len(tokens) > self._layout.max_length:
            del tokens[self._next_to_go([ids[source] for _, source in tokens])]
        return _Row([number for number, _ in tokens], [source for _, source in tokens])

    def _words(self, ids: list[int], places: range) -> Iterator[list[int]]:
        dense, word = self._dense, list[int]()
        for place in places:
            pair = ids[place - 1], ids[place]
            if word and (not dense.fixed.isdisjoint(pair) or dense.starts_word(*(dense.pieces[each] for each in pair))):
                yield word
                word = []
            word.append(place)
        if word:
            yield word

    def _split(self, ids: list[int], word: list[int]) -> list[tuple[int, int]]:
        """Each new id, with its source."""
        if all(ids[place] in self._new for place in word):
            return [(self._new[ids[place]], place) for place in word]
        letters = [self._dense.letters(self._dense.pieces[ids[place]]) for place in word]
        tokens, ends = self.tokenizer.model.tokenize("".join(letters)), list(accumulate(map(len, letters)))
        reached = accumulate(len(self._dense.letters(token.value)) for token in tokens)
        sources = np.searchsorted(ends, list(reached)).clip(max=len(word) - 1)
        return [(token.id, word[at]) for token, at in zip(tokens, sources, strict=True)]

    def _next_to_go(self, dense_ids: list[int]) -> int:
        """As the tokenizer truncates: from the longest text of the row."""
        texts: list[list[int]] = [[]]
        for at, number in enumerate(dense_ids):
            texts.append([]) if number in self._dense.special else texts[-1].append(at)
        return max(texts, key=len)[0 if self._layout.truncates_left else -1]


def _spell_out_targets(wide: Tensor, logits: Tensor, ids: Tensor, sources: Tensor, dense_ids: Tensor) -> None:
    """Each next dense token gets the probability of all of its pieces, one after another."""
    steps = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None].long())[..., 0]
    totals = steps.new_zeros(len(ids), dense_ids.shape[1] + 1).scatter_add_(1, sources[:, 1:].clamp_min(0), steps)
    wide[:, :-1].scatter_(
        2, dense_ids[:, 1:, None].long(), totals[:, 1:-1, None].where(totals[:, 1:-1, None] < 0, _LOST_LOG_PROBABILITY)
    )
