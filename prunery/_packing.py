"""Whatever a user has as model and data, as single files to upload."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from prunery._progress import Display
from prunery.errors import InputError
from prunery.libraries.adapters import merge_adapter
from prunery.libraries.folders import ADAPTER_CONFIG, SETTINGS, WEIGHTS, check_folder, matching, names_in
from prunery.libraries.yolo_data import YAML_SUFFIXES, pack_yolo_data

HUB_PREFIXES = ("timm:", "hf:", "torchvision:")


class _Indexed(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


Source = str | os.PathLike[str] | Iterable[Any] | _Indexed


def pack(
    model: Any, sources: Mapping[str, Source | None], example: Any, scratch: Path, display: Display
) -> dict[str, Path | str]:
    """A file for `model` and for each source that is given, by role. A hub name stays text."""
    module = None if isinstance(model, str | os.PathLike) else model
    packed: dict[str, Path | str] = {}
    if module is None:
        packed["model"] = pack_model(model, scratch, display)
    paths = {role: existing(source) for role, source in sources.items() if isinstance(source, str | os.PathLike)}
    if module is not None and example is None and "dataset" in paths:
        raise InputError(
            "example_needed",
            "Exporting a module takes an example input, and the data is a file.",
            "Pass one, such as example=torch.randn(1, 3, 224, 224).",
        )

    written = {}
    for role, source in sources.items():
        folder = scratch / role
        folder.mkdir()
        if role in paths and paths[role].suffix.lower() in YAML_SUFFIXES:
            packed[role] = pack_yolo_data(paths[role], folder, display)
        elif role in paths:
            packed[role] = _zip_folder(paths[role], folder, display) if paths[role].is_dir() else paths[role]
        elif source is not None:
            from prunery._datasets import write_dataset

            name = "train" if role == "dataset" else role
            display.show(f"Reading the {name} data")
            packed[role] = file = folder / f"{name}.npz"
            written[role] = write_dataset(source, module, file)
    if module is not None:
        from prunery._datasets import export_for

        display.show("Exporting the model")
        packed["model"] = export_for(module, example, written, scratch / f"{type(module).__name__}.pt2")
    return packed


def existing(path: str | os.PathLike[str]) -> Path:
    found = Path(path).expanduser()
    if not os.path.exists(found):
        raise InputError("file_not_found", f"There is no file or folder {found}.", "Check the path.")
    if not os.access(found, os.R_OK):
        raise InputError("file_not_readable", f"{found} may not be read.", "Check its permissions.")
    return found


def pack_model(model: str | os.PathLike[str], scratch: Path, display: Display) -> Path | str:
    """A hub name stays text. Of a library's folder, only the settings and the weights are packed."""
    if isinstance(model, str) and model.startswith(HUB_PREFIXES):
        return model
    if not os.path.exists(Path(model).expanduser()):
        raise InputError(
            "file_not_found",
            f"There is no model file {model}.",
            "Give a .pt2 file, a folder, or a name such as timm:resnet18 or hf:distilbert/distilgpt2.",
        )
    source = existing(model)
    if not source.is_dir():
        return source
    title, target = str(source), scratch / f"{source.resolve().name or 'model'}.zip"
    if (source / ADAPTER_CONFIG).exists():
        display.show(f"Merging the adapter in {source}")
        merge_adapter(source, scratch / "merged")
        source = scratch / "merged"
    names = names_in(source)
    check_folder(names, title)
    return _zip(source, [source / name for name in sorted(matching(names, SETTINGS + WEIGHTS))], target, display)


def _zip_folder(source: Path, folder: Path, display: Display) -> Path:
    files = list(_files_in(source, frozenset({folder.parent.resolve()})))
    if not files:
        raise InputError("data_empty", f"The folder {source} holds no files.", "Check the path.")
    return _zip(source, files, folder / f"{source.resolve().name or 'data'}.zip", display)


def _zip(source: Path, files: list[Path], target: Path, display: Display) -> Path:
    # Images are compressed already and weights hardly shrink, so storing is as small and much quicker.
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        for done, file in enumerate(files):
            display.show(f"Packing {source}", done / len(files))
            name = os.fsencode(file.relative_to(source)).decode(errors="backslashreplace")
            try:
                archive.write(file, name)
            except PermissionError as error:
                raise InputError("file_not_readable", f"{file} may not be read.", "Check its permissions.") from error
    return target


def _files_in(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, as datasets are often assembled from them, but not in circles. Hidden files stay at home."""
    if folder.resolve() in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _files_in(path, above | {folder.resolve()})
        elif path.is_file():
            yield path
