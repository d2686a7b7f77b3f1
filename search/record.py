"""The base of everything that is stored as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)
