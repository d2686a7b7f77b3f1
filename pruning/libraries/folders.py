"""A library's folder, or an archive of one. It is data: the library only ever sees a copy without code or pickles."""

import json
import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from prunery.errors import InputError
from prunery.libraries.folders import ADAPTER_CONFIG, CONFIG, SETTINGS, WEIGHTS, check_folder, matching
from pruning.data.files import Files, open_files, rejecting_corrupt
from pruning.libraries.exporting import EXPORT_IT, LoadedModel, export_loaded
from pruning.libraries.staged import VOCABULARY_SUFFIXES, Staged
from pruning.origin.installed import require
from pruning.origin.record import MAX_CHARACTERS, MAX_FILES, as_data


def export_folder(source: Path, target: Path) -> bool:
    """False, with nothing written, if the source is not a library's folder or an archive of one."""
    with ExitStack() as stack:
        try:
            files = open_files(source, stack)
        except InputError as error:
            if error.code == "data_too_large":
                raise
            return False  # The reader of .pt2 files says what is wrong with it.
        is_library = any(name.rpartition("/")[2] in (CONFIG, ADAPTER_CONFIG) for name in files.names)
        if files.single or "archive_format" in files.names or not (is_library or source.is_dir()):
            return False
        export_loaded(load_folder(files, stack), target)
        return True


def load_folder(files: Files, stack: ExitStack) -> LoadedModel:
    """The weights may be mapped from files that last until `stack` closes."""
    check_folder(files.names, files.title)
    staged = stage(files, stack, WEIGHTS)
    return loader_for(staged.texts[CONFIG], files.title)(staged)


def loader_for(config: str | bytes, title: str) -> Callable[[Staged], LoadedModel]:
    settings = json.loads(_as_data(CONFIG, config, title))
    if "architectures" in settings or "model_type" in settings:
        require("transformers", title)
        from pruning.libraries import from_transformers

        return partial(from_transformers.load_folder, from_transformers.architecture(settings, title))
    if "architecture" in settings:
        require("timm", title)
        from pruning.libraries import from_timm

        return from_timm.load_folder
    raise InputError("model_unsupported", f"The config of {title} is neither transformers' nor timm's.", EXPORT_IT)


def stage(files: Files, stack: ExitStack, weights: Collection[str]) -> Staged:
    """Settings are copied without what names code, and the files that match `weights` are linked."""
    folder, texts = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prunery-model-"))), dict[str, str]()
    settings, stored = matching(files.names, SETTINGS), matching(files.names, weights)
    if len(settings) > MAX_FILES:
        detail = f"{files.title} holds more than {MAX_FILES} files of settings."
        raise InputError("model_too_large", detail, "Give only what save_pretrained wrote.")
    with rejecting_corrupt(files.title):
        for name in {*settings, *stored}:
            (folder / name).parent.mkdir(exist_ok=True)
            if name.endswith(".index.json"):
                _check_shards(files, name, stored)
            if name in stored or name.endswith(VOCABULARY_SUFFIXES):
                (folder / name).symlink_to(files.on_disk(name).resolve())
            else:
                room = MAX_CHARACTERS - sum(map(len, texts.values()))
                texts[name] = _as_data(name, files.read(name, room), files.title)
                (folder / name).write_bytes(texts[name].encode())
    return Staged(folder, files.title, dict(sorted(texts.items())))


def _as_data(name: str, content: str | bytes, title: str) -> str:
    try:
        return as_data(name, content if isinstance(content, str) else content.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError("model_damaged", f"In {title}: {error}.", "Save the model again.") from error


def _check_shards(files: Files, index: str, stored: Collection[str]) -> None:
    """The library opens whatever an index names."""
    with rejecting_corrupt(files.title_of(index), ValueError, LookupError, TypeError, AttributeError):
        shards = set(json.loads(files.read(index, MAX_CHARACTERS))["weight_map"].values())
    if missing := sorted(map(str, shards - {name for name in stored if not name.endswith(".json")})):
        detail = f"{files.title} lacks the shard {missing[0][:200]}, which its index names."
        raise InputError("model_damaged", detail, "Copy the whole folder, or save the model again.")
