"""What a trial does to the dense model. Importing this does not import torch."""

from pydantic import BaseModel, ConfigDict


class Plan(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    widths: dict[str, int] = {}
    """What stays of each dimension. One that is not named stays whole."""
    dropped: list[str] = []
    """The residual branches that go."""
