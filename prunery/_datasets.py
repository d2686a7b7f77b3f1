"""A Dataset or a DataLoader as an `.npz` file, and a module as the export that takes it."""

import inspect
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from prunery._export import export, unwrapped
from prunery.errors import InputError

LABEL_KEYS = ("y", "labels", "label", "targets", "target")
IGNORED_LABEL = -100
_FORMS = "Give samples as x, (x, y) or a dict by argument name, all tensors or numbers."


@dataclass(frozen=True)
class Written:
    example: dict[str, Tensor]
    """One row of each input, as long as the rows in the file."""
    by_keyword: bool
    is_padded: bool


def write_dataset(source: Any, module: nn.Module | None, path: Path) -> Written:
    """One pass over `source`, holding one batch in memory at a time. Token sequences are padded to the longest."""
    columns: dict[str, _Column] = {}
    example: dict[str, Tensor] = {}
    by_keyword = False
    with ExitStack() as stack:
        for batch in _batches(source):
            inputs, label, by_keyword = _split(batch, module)
            fields = inputs if label is None else {**inputs, "y": label}
            if not columns:
                columns = {
                    name: _Column(name, stack.enter_context(tempfile.TemporaryFile(dir=path.parent))) for name in fields
                }
            if fields.keys() != columns.keys():
                raise _bad_data(f"Some samples have {', '.join(columns)} and others {', '.join(fields)}.")
            for name, tensor in fields.items():
                columns[name].append(tensor)
            if not example or any(inputs[name].shape[1:] > row.shape[1:] for name, row in example.items()):
                example = {name: tensor[:1].cpu() for name, tensor in inputs.items()}
        if not example:
            raise InputError("data_empty", "The data holds no samples.", "Give a Dataset or DataLoader that has some.")
        with zipfile.ZipFile(path, "w") as archive:
            for name, column in columns.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    column.write(member, *_padding(name, module))
    return Written(example, by_keyword, any(column.is_padded for column in columns.values()))


def _padding(name: str, module: nn.Module | None) -> tuple[int, bool]:
    """The value that a field is padded with, and whether on the left.

    A transformers classifier may find a text's end by its pad id, or read the last position of the row.
    """
    config = getattr(unwrapped(module), "config", None) if isinstance(module, nn.Module) else None
    pad_id = getattr(config, "pad_token_id", None)
    fill = pad_id if name in ("input_ids", "x", "x0") and isinstance(pad_id, int) and pad_id >= 0 else 0
    return IGNORED_LABEL if name == "y" else fill, getattr(config, "summary_type", None) == "last"


def export_for(module: nn.Module, example: Any, written: Mapping[str, Written], path: Path) -> Path:
    """The length of token sequences is dynamic if it varies in the data."""
    if example is None:
        train = written["dataset"]
        example = train.example if train.by_keyword else tuple(train.example.values())
    args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
    args = (args,) if isinstance(args, Tensor) else tuple(args)
    named = {**dict(zip(_parameters(module), args, strict=False)), **kwargs}
    sequences = [name for name, value in named.items() if _is_sequence(value)]
    rows = [*named.values(), *(row for data in written.values() for row in data.example.values())]
    varies = (
        any(data.is_padded for data in written.values()) or len({row.shape[1] for row in rows if _is_sequence(row)}) > 1
    )
    return export(module, args, path, kwargs=kwargs, dynamic={name: [1] for name in sequences if varies})


def _is_sequence(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.ndim == 2 and not tensor.is_floating_point()


def _batches(source: Any) -> Iterable[Any]:
    if isinstance(source, Tensor | np.ndarray | Mapping) or (isinstance(source, tuple) and hasattr(source[0], "shape")):
        raise _bad_data("The data is bare arrays.", "Wrap them: torch.utils.data.TensorDataset(x, y).")
    if isinstance(source, Dataset) or hasattr(source, "__getitem__"):
        # One sample at a time, since samples of unequal length cannot be stacked.
        return DataLoader(source, collate_fn=_collate_one)
    if not isinstance(source, Iterable):
        raise _bad_data(f"The data is a {type(source).__name__}.", "Give a path, a Dataset or a DataLoader.")
    return source


def _collate_one(samples: list[Any]) -> Any:
    def batched(value: Any) -> Any:
        try:
            return torch.as_tensor(value)[None]
        except (TypeError, ValueError, RuntimeError):
            return value

    (sample,) = samples
    if isinstance(sample, Mapping):
        return {name: batched(value) for name, value in sample.items()}
    if isinstance(sample, tuple | list):
        return [_collate_one([part]) if isinstance(part, tuple | Mapping) else batched(part) for part in sample]
    return batched(sample)


def _split(batch: Any, module: nn.Module | None) -> tuple[dict[str, Tensor], Tensor | None, bool]:
    """The inputs by their name in the file, the labels, and whether the model takes the inputs by keyword."""
    label = None
    if isinstance(batch, tuple | list):
        required = sum(parameter.default is parameter.empty for parameter in _parameters(module).values())
        if len(batch) > 1 and (len(batch) > required or isinstance(batch[0], tuple | list | Mapping)):
            *batch, label = batch
        batch = batch[0] if len(batch) == 1 else batch
    if isinstance(batch, Mapping):
        label = next((batch[key] for key in LABEL_KEYS if key in batch), label)
        tensors = {name: value for name, value in batch.items() if name not in LABEL_KEYS and isinstance(value, Tensor)}
        # In the order of the model's arguments, and without the columns that it has no argument for.
        known = {name: tensors[name] for name in _parameters(module) if name in tensors}
        if known or len(tensors) > 1:
            return known or tensors, _as_tensor(label), True
        batch = list(tensors.values()) or list(batch.values())
    parts = batch if isinstance(batch, tuple | list) else [batch]
    names = ["x"] if len(parts) == 1 else [f"x{index}" for index in range(len(parts))]
    return {name: _as_tensor(part) for name, part in zip(names, parts, strict=True)}, _as_tensor(label), False


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value)
    if value is not None and not (isinstance(value, Tensor) and value.ndim):
        hint = "Add a transform that makes tensors, or pass the folder or file that the Dataset reads."
        raise _bad_data(f"A sample holds a {type(value).__name__} where a tensor belongs.", f"{_FORMS} {hint}")
    return value


def _parameters(module: nn.Module | None) -> dict[str, inspect.Parameter]:
    if not isinstance(module, nn.Module):
        return {}
    parameters = inspect.signature(unwrapped(module).forward).parameters.items()
    return {name: p for name, p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _bad_data(detail: str, remedy: str = _FORMS) -> InputError:
    return InputError("data_format", detail, remedy)


class _Column:
    """One field's batches, kept on disk until the number of rows and the longest sequence are known."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._row: tuple[int, ...] = ()
        self.is_padded = False
        self._name, self._file = name, file
        self._rows = self._batches = 0
        self._dtype = np.dtype(bool)

    def append(self, tensor: Tensor) -> None:
        row = tuple(tensor.shape[1:])
        if self._batches and row != self._row and not (_is_sequence(tensor) and len(self._row) == 1):
            raise _bad_data(
                f"The samples of {self._name} differ in shape: {list(self._row)} and {list(row)}.",
                "Bring them to one size in the Dataset's transform.",
            )
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        np.save(self._file, array)
        self._row, self._dtype = max(row, self._row), np.result_type(self._dtype, array.dtype)
        self._rows, self._batches = self._rows + len(array), self._batches + 1

    def write(self, member: IO[bytes], fill: int, pads_left: bool) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._rows, *self._row)}
        np.lib.format.write_array_header_1_0(member, header)
        self._file.seek(0)
        for _ in range(self._batches):
            array = np.load(self._file).astype(self._dtype, copy=False)
            if array.shape[1:] != self._row:
                self.is_padded = True
                missing = self._row[0] - array.shape[1]
                array = np.pad(array, ((0, 0), (missing, 0) if pads_left else (0, missing)), constant_values=fill)
            member.write(array.tobytes())
