"""What a user may say about timing. Importing this does not import torch."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from pruning.options import Options
from pruning.plan import Dtype
from pruning.runtimes import runtime_names


def _know_the_runtime(name: str) -> str:
    if name not in runtime_names():
        raise ValueError(f"There is no runtime {name!r}. The runtimes are: {', '.join(runtime_names())}.")
    return name


RuntimeName = Annotated[
    str,
    Field(json_schema_extra=lambda schema: schema.update(enum=[*runtime_names()])),
    AfterValidator(_know_the_runtime),
]


class LatencyOptions(Options):
    """Where latency is measured."""

    runtime: RuntimeName = "torch"
    """Candidates are timed in it, and the result is the file that it loads."""
    device: Literal["cpu", "cuda"] = "cpu"
    """What the model will run on."""
    dtype: Dtype = "float32"
    """What the dense and the pruned model both compute in when they are timed, and when the result is verified."""
    batch: int = Field(default=1, ge=1, le=65536)
    """The rows in one call."""
    threads: int = Field(default=1, ge=1, le=1024)
    """The threads that one call may use."""
