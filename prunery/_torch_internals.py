"""The private parts of torch that reading, writing and loading models need, in one place for when they move."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

__all__ = ["drop_guards", "pytree", "schema_of", "share_state", "silence_onnx_log"]


def schema_of(operator: Any) -> Any:
    return operator._schema


def drop_guards(program: ExportedProgram, unwanted: Callable[[str], bool] = lambda guard: True) -> None:
    """Forget conditions on the input sizes that tracing met. Each dimension's range stays."""
    program._guards_code = [guard for guard in program._guards_code if not unwanted(guard)]


def share_state(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the very tensors and children of `source`, under the same names."""
    target._parameters.update(source._parameters)
    target._buffers.update(source._buffers)
    target._modules.update(source._modules)


def silence_onnx_log() -> None:
    torch._C._jit_set_onnx_log_enabled(False)
