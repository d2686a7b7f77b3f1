"""From the user's files to three decoded splits and a task, in a folder that any worker can open."""

import filecmp
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.dataset import Dataset
from pruning.data.division import Share, divide
from pruning.data.options import DataOptions
from pruning.data.preprocessing import PREPROCESSING_FILE, Preprocessing, preprocessing_of
from pruning.data.readers import read_parts
from pruning.data.source import NO_LABEL, Decoded, Decoding, Parts, Role, Source, listed
from pruning.data.store import ColumnReader
from pruning.graph.network import Network
from pruning.tasks import choose_task, task_named
from pruning.tasks.base import Evidence, Labels, Task

_MANIFEST = "splits.json"
_PROBE_ROWS = 2


@dataclass(frozen=True)
class Splits:
    train: Dataset
    validation: Dataset
    test: Dataset
    task: Task
    warnings: list[str]
    validation_given: bool
    test_given: bool
    extras: Mapping[str, str]
    """The preprocessing as it was applied, to travel with the pruned model."""


class _Manifest(BaseModel):
    splits: dict[Role, Decoded]
    task: str
    settings: dict[str, Any]
    warnings: list[str]
    validation_given: bool
    test_given: bool
    extras: dict[str, str]


def prepare_splits(
    network: Network,
    data: Path,
    validation: Path | None,
    test: Path | None,
    options: DataOptions,
    seed: int,
    folder: Path,
) -> None:
    """Decode the files for `network` into `folder`, split off what is missing, and settle the task."""
    if options.task:
        task_named(options.task)
    folder.mkdir(parents=True, exist_ok=True)
    decoding = Decoding(network, options, preprocessing_of(network.extras, options), folder)
    with ExitStack() as stack:
        sources = _choose_sources(data, validation, test, stack, decoding)
        distinct = {id(source): source for source in sources.values()}
        by_source = {key: source.decode(decoding) for key, source in distinct.items()}
    decoded = {role: by_source[id(source)] for role, source in sources.items()}
    for role, given in (("validation", validation), ("test", test)):
        # Competitions ship their test folder without labels.
        if not given and role in decoded and decoded["train"].labels and not decoded[role].labels:
            decoding.warn(f"{decoded.pop(role).title} has no labels and was not used.")
    shares = divide(decoded, folder, seed, decoding.warn)
    task = choose_task(_gather_evidence(shares, decoding))
    for role, share in shares.items():
        np.save(folder / f"{role}.npy", share.rows)
    preprocessing = decoding.preprocessing
    manifest = _Manifest(
        splits={role: share.decoded for role, share in shares.items()},
        task=task.name,
        settings=asdict(task),
        warnings=decoding.warnings,
        validation_given="validation" in decoded,
        test_given="test" in decoded,
        extras={} if preprocessing == Preprocessing() else {PREPROCESSING_FILE: preprocessing.as_text()},
    )
    (folder / _MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def open_splits(folder: Path) -> Splits:
    manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    task = task_named(manifest.task)(**manifest.settings)
    train, validation, test = (
        Dataset(folder, manifest.splits[role], np.load(folder / f"{role}.npy"), task)
        for role in ("train", "validation", "test")
    )
    given = manifest.validation_given, manifest.test_given
    return Splits(train, validation, test, task, manifest.warnings, *given, manifest.extras)


def _choose_sources(
    data: Path, validation: Path | None, test: Path | None, stack: ExitStack, decoding: Decoding
) -> dict[Role, Source]:
    """A file may hold several splits. What was given for a role takes it before anything inside `data` does."""
    opened: dict[Path, Parts] = {}

    def parts_of(path: Path) -> Parts:
        for known, parts in opened.items():
            if known == path or (path.is_file() and filecmp.cmp(known, path, shallow=False)):
                return parts
        return opened.setdefault(path, read_parts(path, stack)[1])

    def pick(path: Path, *roles: Role | None) -> Source:
        parts = parts_of(path)
        return next(parts[role] for role in roles if role in parts)

    chosen: dict[Role, Source] = {"train": pick(data, "train", None, "validation", "test")}
    if validation:
        chosen["validation"] = pick(validation, "validation", None, "test", "train")
    if test:
        chosen["test"] = pick(test, "test", "validation", None, "train")
    for role, source in parts_of(data).items():
        if role and role not in chosen and not any(source is taken for taken in chosen.values()):
            chosen[role] = source
    for source in parts_of(data).values():
        if not any(source is taken for taken in chosen.values()):
            decoding.warn(f"{source.title} was not used.")
    for role, source in chosen.items():
        if len(roles := [other for other in chosen if chosen[other] is source]) > 1 and role == roles[0]:
            decoding.warn(f"{source.title} serves as {' and '.join(roles)} data, so the figures look too good.")
    return chosen


def _gather_evidence(shares: dict[Role, Share], decoding: Decoding) -> Evidence:
    """Run the model on the first rows of every source: only that shows whether dynamic sizes suit it."""
    network, folder = decoding.network, decoding.folder
    count = network.signature.fixed_batch or _PROBE_ROWS
    probes: dict[str, tuple[Batch, list[Tensor]]] = {}
    for share in shares.values():
        if (key := share.decoded.feeds[0].column.file) not in probes:
            batch = Dataset(folder, share.decoded, share.rows, None).batch(np.arange(count) % len(share.rows))
            probes[key] = batch, _run(network, share.decoded.title, batch.inputs)
    batch, outputs = probes[shares["validation"].decoded.feeds[0].column.file]
    labels = {role: _labels_of(share, folder) for role, share in shares.items() if share.decoded.labels is not None}
    if labels and not {"validation", "test"} <= labels.keys():
        titles = {found.title for found in labels.values()}
        decoding.warn(f"The labels of {listed(sorted(titles))} are unused: validation and test data both need labels.")
        labels = {}
    return Evidence(
        batch=batch,
        outputs=dict(zip(network.signature.outputs, outputs, strict=True)),
        labels=labels,
        from_text=any(feed.kind == "tokens" for feed in shares["validation"].decoded.feeds),
        options=decoding.options,
        preprocessing=decoding.preprocessing,
        run=partial(_run, network, "the data"),
        warn=decoding.warn,
    )


def _labels_of(share: Share, folder: Path) -> Labels:
    decoded = share.decoded
    assert decoded.labels is not None
    chunks = partial(ColumnReader(folder, decoded.labels).chunks, share.rows, NO_LABEL)
    return Labels(decoded.title, decoded.label_kind, decoded.label_names, decoded.label_numbers, chunks)


def _run(network: Network, title: str, inputs: tuple[Tensor, ...]) -> list[Tensor]:
    try:
        with torch.no_grad():
            outputs = [output.cpu() for output in network(*(x.to(network.device, copy=True) for x in inputs))]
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
    if any(output.is_floating_point() and output.isnan().any() for output in outputs):
        detail = f"The dense model's outputs on {title} hold NaN."
        raise InputError("model_not_finite", detail, "Check the model's weights, and the scale of the data.")
    return outputs
