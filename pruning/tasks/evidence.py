"""Gathering what a task is inferred from: the labels, and the dense model's outputs on a few rows."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.dataset import Dataset
from pruning.data.holdout import SplitRows
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.data.source import NO_LABEL, DecodeContext, Role, listed
from pruning.data.store import ColumnReader
from pruning.graph.network import Network
from pruning.tasks.base import Evidence, Labels
from pruning.tasks.nan_rows import nan_rows, only_nan

_PROBE_ROWS, _PROBE_ATTEMPTS = 2, 8


def gather_evidence(splits: dict[Role, SplitRows], context: DecodeContext) -> Evidence:
    """Run the model on the first rows of every source: only that shows whether dynamic sizes suit it."""
    network, folder = context.network, context.folder
    probes: dict[str, tuple[Batch, list[Tensor]]] = {}
    for split in splits.values():
        if (key := split.decoded.feeds[0].column.file) not in probes:
            probes[key] = _probe(network, Dataset(folder, split.decoded, split.rows, None), split.decoded.title)
    batch, outputs = probes[splits["validation"].decoded.feeds[0].column.file]
    labels = {role: _labels_of(split, folder) for role, split in splits.items() if split.decoded.labels is not None}
    if labels and not {"validation", "test"} <= labels.keys():
        titles = {found.title for found in labels.values()}
        unused = f"The labels of {listed(sorted(titles))} are unused: validation and test data both need labels."
        context.warn(unused)
        context.unread(unused, "Give labelled data as --val, and as --test or none.")
        labels = {}
    options = context.options
    # Scores against the texts that share a batch are no classes, and the best of a few would hardly ever change.
    if options.task is None and any(feed.kind == "batch_values" for feed in splits["validation"].decoded.feeds):
        options = options.model_copy(update={"task": "output-agreement"})
    return Evidence(
        batch=batch,
        outputs=dict(zip(network.signature.outputs, outputs, strict=True)),
        labels=labels,
        from_text=any(feed.kind == "tokens" for feed in splits["validation"].decoded.feeds),
        options=options,
        preprocessing=context.preprocessing,
        run=partial(_run, network, "the data"),
        warn=context.warn,
        tokenizer=network.extras.get(TOKENIZER_FILE),
        widths=frozenset(size for parameter in network.module.parameters() for size in parameter.shape),
        sample=cache(partial(_sample, network, splits["validation"], folder)),
    )


def _probe(network: Network, data: Dataset, title: str) -> tuple[Batch, list[Tensor]]:
    """The first rows, with others in the place of those on which the model gives NaN."""
    rows, random = np.arange(network.signature.fixed_batch or _PROBE_ROWS) % len(data), np.random.default_rng(0)
    for _ in range(_PROBE_ATTEMPTS):
        batch = data.batch(rows)
        outputs = _run(network, title, batch.inputs)
        if not (failed := nan_rows(outputs, batch)).any():
            return batch, outputs
        rows[failed] = random.integers(len(data), size=failed.sum())
    raise only_nan(title)


def _sample(
    network: Network, split: SplitRows, folder: Path, output: int, count: int
) -> tuple[Tensor, np.ndarray | None]:
    """Rows that hold NaN are left out, and so are batches whose output has another shape than the first one's."""
    data = Dataset(folder, split.decoded, split.rows, None)
    rows, size = data.draw(count, seed=0), network.signature.fixed_batch or _PROBE_ROWS
    kept, parts = list[np.ndarray](), list[Tensor]()
    for chunk in np.split(rows, range(size, len(rows), size)):
        values = _run(network, split.decoded.title, data.batch(np.resize(chunk, size)).inputs)[output][: len(chunk)]
        if not parts or values.shape[1:] == parts[0].shape[1:]:
            real = ~values.isnan().reshape(len(values), -1).any(1)
            kept.append(chunk[: len(values)][real.numpy()])
            parts.append(values[real].float())
    if not len(usable := np.concatenate(kept)):
        raise only_nan(split.decoded.title)
    column = split.decoded.labels
    labels = ColumnReader(folder, column).read(split.rows[usable], NO_LABEL) if column else None
    return torch.cat(parts), labels


def _labels_of(split: SplitRows, folder: Path) -> Labels:
    decoded = split.decoded
    assert decoded.labels is not None
    chunks = partial(ColumnReader(folder, decoded.labels).chunks, split.rows, NO_LABEL)
    return Labels(decoded.title, decoded.label_kind, decoded.label_names, decoded.label_numbers, chunks)


def _run(network: Network, title: str, inputs: tuple[Tensor, ...]) -> list[Tensor]:
    try:
        with torch.no_grad():
            return [output.cpu() for output in network(*(x.to(network.device, copy=True) for x in inputs))]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        given = ", ".join("x".join(map(str, tensor.shape[1:])) for tensor in inputs)
        exported = ", ".join("x".join(map(str, info.sizes[1:])) for info in network.signature.inputs.values())
        detail = (
            f"The model fails on {title}, whose samples are {given}; it was exported with {exported}. "
            f"It said: {str(error).partition(chr(10))[0][:300]}"
        )
        raise InputError("data_shape", detail, f"Give samples of {exported}, or export the model again.") from error
