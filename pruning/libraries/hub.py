"""A repository of the Hugging Face hub. Only settings and weights are downloaded."""

from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from huggingface_hub import snapshot_download

from prunery.libraries.folders import CHAT_TEMPLATES, CONFIG, MODULES, SETTINGS, WEIGHTS, check_folder, no_weights
from pruning.data.files import open_files
from pruning.libraries.exporting import downloading, export_loaded
from pruning.libraries.folders import loader_for, stage

_PICKLES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")
"""For a repository without safetensors. The libraries open these with torch's weights-only loader."""
_MODULE_FOLDERS = "[0-9]*_*/"


def export_repository(repository: str, title: str, target: Path) -> None:
    name, _, revision = repository.partition("@")

    def download(patterns: Collection[str], place: str = "") -> Path:
        allowed, ignored = [place + pattern for pattern in patterns], "*/*/*" if place else "*/*"
        with downloading(title):
            return Path(
                snapshot_download(name, revision=revision or None, allow_patterns=allowed, ignore_patterns=ignored)
            )

    folder = download(SETTINGS)
    # A snapshot's folder is named after its commit, which cannot move between downloads as a branch can.
    revision = folder.name
    # What the settings alone rule out is said before the weights are downloaded.
    check_folder([path.name for path in folder.glob("*.json")] + [WEIGHTS[0]], title)
    load = loader_for((folder / CONFIG).read_bytes(), title)
    download(WEIGHTS)
    weights = WEIGHTS if any(folder.glob("model*.safetensors")) else _PICKLES
    if weights is _PICKLES and not any(download(_PICKLES).glob(_PICKLES[0])):
        raise no_weights(title)
    download(["*.jinja"], f"{CHAT_TEMPLATES}/")
    if (folder / MODULES).exists():
        download((CONFIG, WEIGHTS[0]), _MODULE_FOLDERS)
    with ExitStack() as stack:
        export_loaded(load(stage(open_files(folder, stack, title), stack, (*WEIGHTS, *weights))), target)
