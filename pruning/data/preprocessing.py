"""How raw images, sound and text become a model's inputs: the content of preprocessing.json."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from prunery.errors import InputError
from pruning.data_options import MAX_SIDE, DataOptions, Resize, Side

PREPROCESSING_FILE = "preprocessing.json"
TOKENIZER_FILE = "tokenizer.json"
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
DECODER_INPUT = "decoder_input_ids"
Token = Annotated[int, Field(ge=0, lt=2**31)]
TextSide = Literal["left", "right"]
_MAX_LENGTH = 1_000_000
_ONLY_FOR_TEXT = {"pad_type_id", "padding_side", "truncation_side", "special_tokens"}
_PAD_TOKEN = re.compile(r"[<\[|]+pad(ding)?[|\]>]+", re.IGNORECASE)


class Decoding(BaseModel):
    """How an encoder-decoder writes text, greedily."""

    opening: list[Annotated[list[Token], Field(min_length=1)]] = Field(min_length=1, max_length=100)
    """The tokens before the text. Where a place has several, such as languages, the model chooses among them."""
    end: list[Token] = Field(min_length=1)
    suppressed: list[Token] = []
    suppressed_first: list[Token] = []
    """Never chosen as the first token of the text."""
    max_length: int = Field(ge=2, le=_MAX_LENGTH)
    """With the opening."""
    positions: int | None = None
    """The most tokens that the decoder can hold."""

    def generation_settings(self) -> dict[str, Any]:
        """For a call of transformers' `generate` that is given the opening as its decoder's input."""
        return {
            "decoder_start_token_id": self.opening[0][0],
            "eos_token_id": self.end,
            "pad_token_id": self.end[0],
            "suppress_tokens": self.suppressed or None,
            "begin_suppress_tokens": self.suppressed_first or None,
            "max_length": self.max_length,
        }


class Preprocessing(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    format_version: int = 1
    size: tuple[Side, Side] | None = None
    """Height and width. With `resize` "shortest": the shortest side, and the limit for the longest."""
    resize: Resize | None = None
    crop_share: float = Field(default=1, ge=0.1, le=2)
    """The share of the resized image's side that the centre crop keeps. Above 1, the rest is black."""
    crop_after_stretch: bool = False
    """Whether `crop_share` also applies with `resize` "stretch"."""
    bgr: bool = False
    """Whether the model takes blue first. `mean` and `std` are in the model's order."""
    interpolation: Interpolation = "bilinear"
    mean: list[float] | None = Field(default=None, min_length=1)
    std: list[Annotated[float, Field(gt=0)]] | None = Field(default=None, min_length=1)
    pixel_range: tuple[float, float] | None = None
    """Black and white in images of more than 8 bits."""
    max_length: int | None = Field(default=None, ge=2, le=_MAX_LENGTH)
    pad_id: Token = 0
    pad_type_id: Token = 0
    """What the token types are padded with."""
    padding_side: TextSide = "right"
    truncation_side: TextSide = "right"
    """The end that a text longer than `max_length` loses."""
    prompt: str | None = Field(default=None, max_length=100_000)
    """Put before each text, or before the first of a pair."""
    chat_template: str | None = Field(default=None, max_length=1_000_000)
    """The Jinja template that turns a conversation into text."""
    special_tokens: dict[str, str] = {}
    """The template's variables, such as `bos_token`."""
    sampling_rate: int | None = Field(default=None, ge=1000, le=384_000)
    """In Hz, for a model of sound."""
    decoding: Decoding | None = None
    labels: list[str] = []
    """The name of each class. Commas separate synonyms."""
    label_ids: list[str] = []
    """Another key for each class, such as ImageNet's WordNet ids."""

    def as_text(self) -> str:
        return self.model_dump_json(exclude=_ONLY_FOR_TEXT - self.model_fields_set, exclude_none=True, indent=1)


class _TokenizerSettings(BaseModel):
    """The part of tokenizer.json that says how rows are padded and cut."""

    padding: dict[str, Any] | None = None
    truncation: dict[str, Any] | None = None
    added_tokens: list[dict[str, Any]] = []


def preprocessing_of(extras: Mapping[str, str], options: DataOptions) -> Preprocessing:
    """The settings of the model's tokenizer, overridden by its preprocessing.json, and those by the user's options."""
    try:
        carried = Preprocessing.model_validate_json(extras.get(PREPROCESSING_FILE, "{}"))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "its text"
        detail = f"The {PREPROCESSING_FILE} inside the model is not valid: {place}: {fault['msg']}."
        raise InputError("bad_preprocessing", detail, "Correct it and export the model again.") from error
    given = options.model_dump(include={"resize", "mean", "std", "pixel_range", "max_length"}, exclude_none=True)
    if carried.resize == "shortest" and carried.size and options.resize not in (None, "shortest"):
        given["size"] = (carried.size[0], carried.size[0])
    if options.resize:
        given["crop_after_stretch"] = False
    if options.size:
        given["size"] = (options.size[0], options.size[-1])
        if len(options.size) == 1 and (options.resize or carried.resize) == "shortest":
            shortest, longest = carried.size if carried.size and carried.resize == "shortest" else (1, 2)
            given["size"] = (options.size[0], min(MAX_SIDE, round(options.size[0] * longest / shortest)))
    implied = _settings_in(extras.get(TOKENIZER_FILE, "{}")).model_dump(exclude_unset=True)
    return carried.model_copy(update={k: v for k, v in implied.items() if k not in carried.model_fields_set} | given)


def _settings_in(tokenizer: str) -> Preprocessing:
    try:
        stored = _TokenizerSettings.model_validate_json(tokenizer)
        pads = (token["id"] for token in stored.added_tokens if _PAD_TOKEN.fullmatch(token["content"]))
        settings = {} if (pad_id := next(pads, None)) is None else {"pad_id": pad_id}
        if padding := stored.padding:
            settings |= {name: padding[name] for name in ("pad_id", "pad_type_id")}
            settings["padding_side"] = padding["direction"].lower()
        if truncation := stored.truncation:
            settings["truncation_side"] = truncation.get("direction", "right").lower()
            settings["max_length"] = min(truncation["max_length"], _MAX_LENGTH)
        return Preprocessing.model_validate(settings)
    except (ValidationError, KeyError, TypeError, AttributeError) as error:
        detail = f"The {TOKENIZER_FILE} inside the model is not valid: {str(error)[:200]}."
        raise InputError("bad_tokenizer", detail, "Export the model again with its own tokenizer.") from error
