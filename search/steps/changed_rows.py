"""changed.csv, and the few changed rows that the report shows."""

import base64
import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer

from pruning.data.batch import Batch
from pruning.data.dataset import Dataset
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.graph.network import Network
from pruning.scoring import Score, Scorer
from pruning.tasks.measures import ChangedAnswer, shown
from search.csv_cells import as_text
from search.report import CHANGED_FILE, ChangedRow, Changes

_EXAMPLES, _LONGEST_TEXT, _PICTURE_SIDE = 12, 300, 96
_COLUMNS = ("row", "output", "label", "dense", "pruned", "input")


@dataclass(frozen=True)
class _ScoredRows:
    data: Dataset
    indices: np.ndarray
    """Into `data`, in the order of scoring."""
    tokenizer: str | None

    def described(self, change: ChangedAnswer) -> ChangedRow:
        answers = {name: getattr(change, name) for name in ("output", "label", "dense", "pruned")}
        return ChangedRow(row=int(self.data.places[self.indices[change.index]]), input=self._text(change), **answers)

    def picture(self, change: ChangedAnswer) -> str | None:
        """As the model sees it, stretched to the range of a screen."""
        if not self.data.image_inputs:
            return None
        image = self._batch(change).inputs[self.data.image_inputs[0]][0].float().nan_to_num(0, 0, 0)
        image = image[: 3 if len(image) >= 3 else 1]
        pixels = (255 * (image - image.min()) / (image.max() - image.min()).clamp_min(1e-12)).to(torch.uint8)
        picture, png = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()), io.BytesIO()
        picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        picture.save(png, "PNG")
        return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"

    def _text(self, change: ChangedAnswer) -> str | None:
        if self.data.image_inputs:
            return None
        batch = self._batch(change)
        if self._tokenizer is None or batch.mask is None:
            first = batch.inputs[0][0].flatten()
            return shown((first.float() if first.is_floating_point() else first).numpy())
        ids = max((x for x in batch.inputs if x.shape == batch.mask.shape), key=lambda x: float(x.max()))
        return self._tokenizer.decode(ids[batch.mask].long().tolist())

    def _batch(self, change: ChangedAnswer) -> Batch:
        return self.data.batch(self.indices[[change.index]])

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.from_str(self.tokenizer) if self.tokenizer else None


def write_changes(score: Score, scorer: Scorer, dense: Network, folder: Path) -> Changes:
    changes = score.breakdown.changes()
    rows = _ScoredRows(scorer.rows.dataset, np.concatenate(scorer.rows.chunks), dense.extras.get(TOKENIZER_FILE))
    described = [(change, rows.described(change)) for change in changes]
    with (folder / CHANGED_FILE).open("w", encoding="utf-8", newline="") as file:
        in_order = sorted((row for _, row in described), key=lambda row: row.row)
        csv.writer(file).writerows([_COLUMNS, *(as_text(getattr(row, name) for name in _COLUMNS) for row in in_order)])
    # The commonest kinds of change take turns, so that one kind does not fill the page.
    kinds = defaultdict(list)
    for change, row in described:
        kinds[change.output, change.dense == change.label, change.label].append((change, row))
    turns = chain.from_iterable(zip_longest(*sorted(kinds.values(), key=len, reverse=True)))
    examples = [
        row.model_copy(update={"picture": rows.picture(change), **_shortened(row)})
        for change, row in islice(filter(None, turns), _EXAMPLES)
    ]
    return Changes(count=len({change.index for change in changes}), examples=examples)


def _shortened(row: ChangedRow) -> dict[str, str]:
    texts = {name: getattr(row, name) or "" for name in ("input", "label", "dense", "pruned")}
    return {name: f"{text[:_LONGEST_TEXT]}…" for name, text in texts.items() if len(text) > _LONGEST_TEXT}
