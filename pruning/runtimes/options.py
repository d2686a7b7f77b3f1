"""What a user may say about timing. Importing this does not import torch."""

from typing import Literal

from pydantic import Field, field_validator

from pruning.options import Options
from pruning.plan import Dtype
from pruning.runtimes import runtime_names


class LatencyOptions(Options):
    """Where latency is measured."""

    runtime: str = Field(default="torch", json_schema_extra=lambda schema: schema.update(enum=[*runtime_names()]))
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Dtype = "float32"
    """What the dense and the pruned model both compute in when they are timed, and when the result is verified."""
    batch: int = Field(default=1, ge=1, le=65536)
    threads: int = Field(default=1, ge=1, le=1024)

    @field_validator("runtime")
    @classmethod
    def _know_the_runtime(cls, name: str) -> str:
        if name not in runtime_names():
            raise ValueError(f"There is no runtime {name!r}. The runtimes are: {', '.join(runtime_names())}.")
        return name
