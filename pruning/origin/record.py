"""Where a model came from: the content of origin.json, which holds what is needed to give it back to its library.

Only the dense archive carries it, since the config does not describe a cut model. It arrives in uploads, so it is
data: paths stay inside the folder, sizes are capped, and settings that name code or files are dropped on reading.
"""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, Field, StringConstraints, ValidationError, field_validator

from prunery.errors import InputError
from pruning.data_options import DataOptions

ORIGIN_FILE = "origin.json"
SENTENCE_MODULES = "sentence_modules"
"""The attribute that holds the steps of a sentence-transformers model after the first, by place in modules.json."""
MAX_FILES = 200
MAX_CHARACTERS = 100_000_000

_STEP = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
Folder = Annotated[str, StringConstraints(pattern=rf"^({_STEP})?$")]
TextFile = Annotated[str, StringConstraints(pattern=rf"^({_STEP}/)?{_STEP}\.(json|txt|jinja|codes)$")]
BinaryFile = Annotated[str, StringConstraints(pattern=rf"^{_STEP}\.(model|spm)$")]
Dtype = Literal["float32", "float16", "bfloat16"]
Stage = Literal["tokens", "truncation", "pixels", "outputs"]

_SETTINGS_FILE = re.compile(r"config[^/]*\.json$|special_tokens_map\.json$")
# Kernels and remote classes are fetched from the hub and run. The others name files, anywhere on this machine.
_NAMES_CODE = re.compile(
    r"_?(attn|experts)_implementation(_internal)?|auto_map|custom_pipelines|trust_remote_code|fusion_config"
    r"|transformers_weights|configuration_files|fast_tokenizer_files|init_inputs|checkpoint_path"
)
_NAMES_FILE = re.compile(r".*_(file|path)|vocab|merges")


_REMEDIES: dict[Stage, str] = {
    "tokens": "Tokenize the texts with the library, and give an .npz with an array for each input.",
    "truncation": "Set max_length to cut them as Prunery does, or give the library's token ids as an .npz.",
    "pixels": "Give the outputs of the library's processor as an .npz, or make your own choice with resize or size.",
    "outputs": "Wrap the model in a module that computes what you deploy, and export that with prunery.export.",
}


class Mismatch(BaseModel):
    """Where Prunery first departs from the model's library, on the rows of `parity.py`."""

    stage: Stage
    detail: Annotated[str, StringConstraints(max_length=2000)]

    def error(self) -> InputError:
        detail = (
            f"Prunery would not run this model as its library does. They differ in the {self.stage}: {self.detail}."
        )
        return InputError("library_mismatch", detail, _REMEDIES[self.stage])

    def applies(self, feeds: Collection[str], options: DataOptions) -> bool:
        """Whether it touches data with these kinds of feed, where the user's options do not overrule the library."""
        if self.stage == "pixels":
            return "pixels" in feeds and not (options.resize or options.size)
        return "tokens" in feeds and not (self.stage == "truncation" and options.max_length)


class Origin(BaseModel):
    format_version: Literal[1] = 1
    library: Literal["transformers", "sentence-transformers", "timm", "torchvision"]
    class_name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,127}$")]
    """The class in transformers (for sentence-transformers, that of its first module), or else the architecture."""
    dtype: Dtype = "float32"
    """Of the source's weights. The archive's are float32."""
    files: dict[TextFile, str] = Field(default={}, max_length=MAX_FILES)
    """The source's config, tokenizer, processor and so on, by their path in its folder."""
    vocabularies: dict[BinaryFile, Base64Bytes] = Field(default={}, max_length=MAX_FILES)
    """Its SentencePiece files, which converters and older tokenizers read."""
    weight_folders: dict[str, Folder] = Field(default={"": ""}, max_length=MAX_FILES)
    """By the prefix of tensors' names in the archive: the folder whose weights they are. See `locate`."""
    warnings: list[Annotated[str, StringConstraints(max_length=2000)]] = Field(default=[], max_length=20)
    """Where the archive differs from the model in its library."""
    alignment: int | None = Field(default=None, ge=1, le=1024)
    """The library's kernels take only widths that are multiples of this."""
    mismatch: Mismatch | None = None
    """It stops a job on raw data, and not one on arrays that the library made."""

    @field_validator("files")
    @classmethod
    def _keep_data_only(cls, files: dict[str, str]) -> dict[str, str]:
        if sum(map(len, files.values())) > MAX_CHARACTERS:
            raise ValueError(f"they hold more than {MAX_CHARACTERS // 10**6} MB of text")
        return {path: as_data(path, text) for path, text in files.items()}

    def locate(self, tensor: str) -> tuple[str, str]:
        """The folder that an archive's tensor belongs to, and its name in the state dict of that folder's module.

        The main model's tensors have the names of its own state dict. Beside them, an archive holds buffers that are
        not persistent and constants from tracing, which no state dict has.
        """
        prefix = max((prefix for prefix in self.weight_folders if tensor.startswith(prefix)), key=len, default="")
        return self.weight_folders.get(prefix, ""), tensor.removeprefix(prefix)

    def write_files(self, folder: Path) -> None:
        for path, text in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(text.encode())
        for path, content in self.vocabularies.items():
            (folder / path).write_bytes(content)


def origin_of(extras: Mapping[str, str]) -> Origin | None:
    """None for a model that came from no library."""
    if ORIGIN_FILE not in extras:
        return None
    try:
        return Origin.model_validate_json(extras[ORIGIN_FILE])
    except ValidationError as error:
        detail = f"The {ORIGIN_FILE} inside the model is not valid: {_first_fault(error)}."
        raise InputError("bad_origin", detail, "Submit the model's own folder or hub name instead.") from error


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc']))[:200] or 'its text'}: {fault['msg'].removeprefix('Value error, ')}"


def as_data(path: str, text: str) -> str:
    """A file's text without the settings that name code or other files. Raises `ValueError` for broken settings."""
    if not _SETTINGS_FILE.search(path):
        return text

    def keep(settings: dict[str, Any]) -> dict[str, Any]:
        for key in ("backbone", "architecture"):
            # timm reads `hf-hub:NAME` and `local-dir:PATH` as the place to load from.
            if isinstance(name := settings.get(key), str) and ":" in name:
                raise ValueError(f"{path} takes its {key} from {name[:100]!r}, outside the model's folder")
        return {
            key: value
            for key, value in settings.items()
            if not (_NAMES_CODE.fullmatch(key) or (isinstance(value, str) and _NAMES_FILE.fullmatch(key)))
        }

    try:
        settings, kept = json.loads(text), json.loads(text, object_hook=keep)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from error
    if not isinstance(kept, dict):
        raise ValueError(f"{path} holds no settings")
    return text if kept == settings else json.dumps(kept, indent=2)
