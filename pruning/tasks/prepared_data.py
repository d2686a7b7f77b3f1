"""A job's three decoded splits and its task, in a folder that any worker can open."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from pruning.data.dataset import Dataset
from pruning.data.holdout import SplitRows, hold_out
from pruning.data.preprocessing import PREPROCESSING_FILE, Preprocessing, preprocessing_of
from pruning.data.source import DecodeContext, Decoded, Role
from pruning.data.splits import decode_splits
from pruning.data_options import DataOptions
from pruning.graph.network import Network
from pruning.graph.state import check_stateless
from pruning.tasks.base import Task
from pruning.tasks.choice import describe_choice
from pruning.tasks.evidence import gather_evidence
from pruning.tasks.other_outputs import in_todays_form, with_dense_batches, with_other_outputs
from pruning.tasks.pixel_scale import settle_pixel_scale
from pruning.tasks.registry import choose_task, task_named
from pruning.tasks.user_functions import UserFunctions

_MANIFEST = "splits.json"
_ROLES: tuple[Role, ...] = ("train", "validation", "test")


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
    functions: UserFunctions | None = None


def prepare_splits(
    network: Network,
    data: Path | None,
    validation: Path | None,
    test: Path | None,
    options: DataOptions,
    seed: int,
    folder: Path,
    say: Callable[[str], None] = lambda line: None,
    wanted: int = 0,
) -> None:
    """Decode the files for `network` into `folder`, split off what is missing, and settle the task."""
    check_stateless(network)
    if functions := UserFunctions.asked_for(options, network.signature):
        options = options.model_copy(update={"task": functions.task})
    if options.task:
        task_named(options.task)
    folder.mkdir(parents=True, exist_ok=True)
    context = DecodeContext(network, options, preprocessing_of(network.extras, options), folder, say=say)
    decoded = decode_splits(data, validation, test, context)
    splits = hold_out(decoded, folder, seed, context.warn, wanted)
    evidence = gather_evidence(splits, context)
    if settle_pixel_scale(splits, context, evidence):
        evidence = gather_evidence(splits, context)
    drawn = splits["validation"]
    evidence = with_dense_batches(evidence, network, Dataset(folder, drawn.decoded, drawn.rows, None))
    task = with_other_outputs((functions.choose_task if functions else choose_task)(evidence), evidence)
    if context.unread_labels and options.task is None and task.scores_against_dense:
        raise context.unread_labels
    say(describe_choice(task, evidence, functions.metric if functions else None))
    for role, split in splits.items():
        np.save(folder / f"{role}.npy", split.rows)
    preprocessing = context.preprocessing
    manifest = _Manifest(
        splits={role: split.decoded for role, split in splits.items()},
        task=task.name,
        settings=asdict(task),
        warnings=context.warnings,
        validation_given="validation" in decoded,
        test_given="test" in decoded,
        extras={} if preprocessing == Preprocessing() else {PREPROCESSING_FILE: preprocessing.as_text()},
        functions=functions,
    )
    (folder / _MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
    if functions:
        opened = open_splits(folder)
        functions.check(network, opened.train, max(len(opened.validation), len(opened.test)))


def open_splits(folder: Path) -> Splits:
    manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    task = task_named(manifest.task)(**in_todays_form(manifest.task, manifest.settings))
    task = manifest.functions.added_to(task) if manifest.functions else task
    train, validation, test = (
        Dataset(folder, split.decoded, split.rows, task.targets) for split in stored_rows(folder).values()
    )
    given = manifest.validation_given, manifest.test_given
    return Splits(train, validation, test, task, manifest.warnings, *given, manifest.extras)


def stored_rows(folder: Path) -> dict[Role, SplitRows]:
    manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    return {role: SplitRows(manifest.splits[role], np.load(folder / f"{role}.npy")) for role in _ROLES}


def keep_rows(folder: Path, role: Role, kept: np.ndarray) -> None:
    """Narrow a split to the rows that `kept` selects. Splits that are open already do not change."""
    np.save(folder / f"{role}.npy", np.load(folder / f"{role}.npy")[kept])
