"""The user's options for reading their data. Importing this does not import torch."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from pruning.options import Options

MAX_SIDE = 4096
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Name = Annotated[str, Field(max_length=1000)]
Resize = Literal["crop", "stretch", "pad", "shortest"]
BoxFormat = Literal["yolov5", "yolov8", "xyxy", "detr", "detr-sigmoid"]


class DataOptions(Options):
    """How files become model inputs and what the metric covers."""

    task: Name | None = None
    """What the model does. The default is inferred from the model and the labels."""
    output: Name | None = None
    """The output that holds the prediction, for a model with several."""
    classes: Literal["all", "present"] = "all"
    """With `present`, the model chooses only among the classes that occur in the data."""
    label_map: dict[Name, Annotated[int, Field(ge=0, lt=2**31)]] = Field(default={}, max_length=100_000)
    """The model's class number for each folder name or label in the data."""
    size: list[Side] | None = Field(default=None, min_length=1, max_length=2)
    """The side, or the height and width, that images are brought to."""
    resize: Resize | None = None
    """How: crop the centre, stretch, pad to fit, or scale the shortest side and keep the shape."""
    input_range: tuple[float, float] | None = None
    """The values that the model takes for black and white, such as 0 and 255. The default is found from the model."""
    mean: list[float] | None = Field(default=None, min_length=1, max_length=64)
    """Subtracted from each channel, after pixels are scaled to 0-1 or to `input_range`."""
    std: list[Annotated[float, Field(gt=0)]] | None = Field(default=None, min_length=1, max_length=64)
    """Each channel is then divided by this."""
    input_columns: list[Name] | None = Field(default=None, min_length=1, max_length=100_000)
    """The table's text column, its pair of text columns, or its numeric features."""
    label_column: Name | None = None
    """The table's column of labels."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between the cells of a CSV, or `tab`."""
    header: bool | None = None
    """Whether the table's first row names its columns."""
    skip_rows: int | None = Field(default=None, ge=0, le=10_000)
    """The lines above the table, such as a title."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in a table's numbers. The other mark then separates thousands."""
    sheet: Name | None = None
    """The sheet of an .xlsx file that holds the table."""
    encoding: Name | None = None
    """The encoding of tables and text, such as cp1250."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits."""
    max_length: int | None = Field(default=None, ge=2, le=1_000_000)
    """Texts are cut to this many tokens; plain text for a language model is packed into rows of this length."""
    prefix: Name | None = None
    """Put before each text that an encoder-decoder reads, such as T5's `summarize:`."""
    box_format: BoxFormat | None = None
    """How a detector's outputs are laid out. The default is inferred from their shapes."""

    @property
    def ignores_labels(self) -> bool:
        return self.task in ("agreement", "output-agreement")

    @field_validator("delimiter", mode="before")
    @classmethod
    def _take_a_name_for_tab(cls, given: Any) -> Any:
        return "\t" if given in ("tab", "\\t") else given

    @field_validator("encoding")
    @classmethod
    def _know_the_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"There is no encoding {name!r}. Give Python's name for it, such as cp1250.") from None
        return name

    @field_validator("pixel_range", "input_range")
    @classmethod
    def _order_the_range(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and ends[0] >= ends[1]:
            raise ValueError("Give the value of black, then the greater value of white, such as 0,4095.")
        return ends

    @field_validator("size", "mean", "std", "input_columns", mode="before")
    @classmethod
    def _take_one_for_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, int | float | str) else given
