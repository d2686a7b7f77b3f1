"""What a trial does to the dense model. Importing this does not import torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Method = Literal["float", "static", "dynamic"]
Dtype = Literal["float32", "float16", "bfloat16"]


class Precision(BaseModel):
    """Which layers are quantised to int8, and how."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    method: Method = "float"
    """Static takes the activations' ranges from calibration data. Dynamic measures them in every call."""
    float_layers: tuple[str, ...] = ()
    """Layers that the method could quantise, but where int8 was slower or harmful."""
    reduce_range: bool = False
    """Whether the plan was made for 7-bit weights. Only a record: a file is built with them whatever this says."""

    @property
    def is_int8(self) -> bool:
        return self.method != "float"


FLOAT = Precision()


class Plan(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    widths: dict[str, int] = {}
    """What stays of each dimension. One that is not named stays whole."""
    dropped: list[str] = []
    """The residual branches that go."""
    precision: Precision = FLOAT
    scale: float = 1
    """The model first shrinks the height and width of its images by this factor."""
