"""The private parts of torch that reading, writing and loading models need, in one place for when they move."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

__all__ = [
    "any_recurrent_length",
    "drop_guards",
    "drop_loop_symbols",
    "line_that_fixed",
    "pytree",
    "schema_of",
    "share_state",
    "silence_onnx_log",
]

_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")


def schema_of(operator: Any) -> Any:
    return operator._schema


def drop_guards(program: ExportedProgram, unwanted: Callable[[str], bool] = lambda guard: True) -> None:
    """Forget conditions on the input sizes that tracing met. Each dimension's range stays."""
    program._guards_code = [guard for guard in program._guards_code if not unwanted(guard)]


@contextmanager
def any_recurrent_length() -> Iterator[None]:
    """Tracing unrolls an LSTM or a GRU to learn its shapes, which pins the length. In here it loops instead."""
    from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition

    def forget_kernels() -> None:
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()

    forget_kernels()
    try:
        with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
            yield
    finally:
        forget_kernels()


def drop_loop_symbols(program: ExportedProgram) -> None:
    """The loops of `any_recurrent_length` leave their counters' ranges behind, and loading would warn of each."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    modules = (module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    bound = {name for m in modules for node in m.graph.nodes for name in node.meta.get("unbacked_bindings") or ()}
    for size in list(program.range_constraints):
        if set(free_unbacked_symbols(size)) - bound:
            del program.range_constraints[size]


def line_that_fixed(traced: Tensor) -> traceback.FrameSummary | None:
    """If tracing made one of this input's dynamic sizes a constant: the first line outside torch to take its value."""
    for size in traced.shape:
        if isinstance(size, torch.SymInt) and size.node.expr.is_number:
            for guard in size.node.shape_env.guards:
                line = guard.sloc.framework_loc
                is_own = isinstance(line, traceback.FrameSummary) and not line.filename.startswith(_TORCH_FOLDER)
                if is_own and guard.expr.is_Equality and guard.expr.has(size.node._expr):
                    return line
    return None


def share_state(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the very tensors and children of `source`, under the same names."""
    target._parameters.update(source._parameters)
    target._buffers.update(source._buffers)
    target._modules.update(source._modules)


def silence_onnx_log() -> None:
    torch._C._jit_set_onnx_log_enabled(False)
