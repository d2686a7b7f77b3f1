"""Tiny modules as networks, and data prepared for them."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pruning.archive.reader import read
from pruning.data.dataset import Dataset
from pruning.data.preprocessing import PREPROCESSING_FILE, Preprocessing
from pruning.data_options import DataOptions
from pruning.graph.network import Network
from pruning.tasks.prepared_data import Splits, open_splits, prepare_splits


def network_of(module: nn.Module, *inputs: Tensor, dynamic: tuple[int, ...] = (0,)) -> Network:
    shapes = [{axis: torch.export.Dim.DYNAMIC for axis in dynamic if axis < x.ndim} for x in inputs]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt2")
        torch.export.save(torch.export.export(module.eval(), inputs, dynamic_shapes=shapes), path)
        return read(path)


def carrying(network: Network, **preprocessing: Any) -> Network:
    return network.with_extras({PREPROCESSING_FILE: Preprocessing(**preprocessing).as_text()})


def prepare(
    network: Network,
    data: Path,
    validation: Path | None = None,
    test: Path | None = None,
    say: Callable[[str], None] = lambda line: None,
    **options: Any,
) -> Splits:
    folder = Path(tempfile.mkdtemp(dir=data.parent))
    prepare_splits(network, data, validation, test, DataOptions(**options), 0, folder, say=say)
    return open_splits(folder)


def prepare_whole(network: Network, data: Path, **options: Any) -> Splits:
    """With nothing split off, so that each split holds the file's rows in order."""
    return prepare(network, data, data, data, **options)


def everything(dataset: Dataset) -> Any:
    return dataset.batch(np.arange(len(dataset)))


def items_of(network: Network, splits: Splits, step: int = 1000) -> list[Any]:
    rows = np.arange(len(splits.test))
    batches = (splits.test.batch(rows[start : start + step]) for start in range(0, len(rows), step))
    with torch.no_grad():
        return [item for batch in batches for item in splits.task.collect(network(*batch.inputs), batch)]


def dense_metric(network: Network, splits: Splits, step: int = 1000) -> float:
    items = items_of(network, splits, step)
    return splits.task.metric(items, items)


def save(path: Path, **arrays: Any) -> Path:
    np.savez(path, **arrays)
    return path
