"""What a user may say about cutting. Importing this does not import torch."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Options(BaseModel):
    """Settings that refuse an unknown field and name the nearest known one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name in cls.model_fields:
                kind = cls.model_fields[name].annotation
                if isinstance(given[name], bool) and bool not in (kind, *get_args(kind)):
                    raise ValueError(f"{name} is not true or false. Give it a value, or leave it out.")
                continue
            for section, field in cls.model_fields.items():
                if isinstance(field.default, Options) and name in type(field.default).model_fields:
                    raise ValueError(f"{name!r} belongs under {section}.")
            near = get_close_matches(str(name), cls.model_fields, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The fields are: {', '.join(cls.model_fields)}."
            raise ValueError(f"There is no field {name!r}. {hint}")
        return given


class CutOptions(Options):
    """What may be removed, and how units are ranked."""

    sparsity: Literal["structured", "unstructured"] = "structured"
    """Structured removes whole channels, heads and blocks. Unstructured zeroes single weights and is no faster."""
    criterion: Literal["reconstruction", "l1", "l2", "fpgm"] | None = None
    """How units are ranked. The default is reconstruction with data and l2 without."""
    keep: list[str] = Field(default=[], max_length=1000)
    """Layers whose outputs stay whole, as name patterns such as `layer1.*`."""
    keep_operators: list[str] = Field(default=[], max_length=1000)
    """Operators whose outputs stay whole, such as `linear`."""
    max_ratio: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default={}, max_length=1000)
    """The greatest share to remove from the layers that match each name pattern."""
    alignment: int | None = Field(default=None, ge=1, le=1024)
    """Widths are multiples of this. The default is found by timing for a speed-up goal."""
    depth: bool = True
    """Whether residual branches may be dropped whole."""
    keep_code: bool = False
    """Make only cuts that `prunery.apply_recipe` can apply without a change to the model's `forward`."""
    rescale: bool = False
    """Whether images may be shrunk inside the model. Its inputs stay as they were."""
    factorise: bool = False
    """Whether a layer may become two thinner ones."""
    trim_vocabulary: bool = False
    """Whether tokens that the data's languages do not need may go. The result then has a tokenizer of its own."""
    stock: bool = False
    """Only shapes that the model's own transformers config can state, so that plain `from_pretrained` loads it."""

    @model_validator(mode="after")
    def _match_each_other(self) -> Self:
        if self.stock and self.rescale:
            raise ValueError("A config cannot state that the model shrinks its images. Give stock or rescale.")
        if self.factorise and self.stock:
            raise ValueError("A config cannot state that a layer is factorised. Give stock or factorise.")
        if (self.factorise or self.trim_vocabulary) and not self.saves_work:
            what = "Factorising" if self.factorise else "Trimming the vocabulary"
            raise ValueError(f"{what} changes shapes, which unstructured sparsity keeps. Give one of them.")
        return self

    @property
    def saves_work(self) -> bool:
        """Whether a cut lowers MACs, latency and the size of the file."""
        return self.sparsity == "structured"
