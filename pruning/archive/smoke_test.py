"""One run of a freshly read model, to learn whether its file told the truth."""

from typing import Any

import torch
from torch import Tensor, fx

from prunery.errors import InputError
from pruning.archive.refusals import damaged, quote, unsupported
from pruning.archive.samples import sample_inputs
from pruning.graph.network import Network, TensorInfo
from pruning.graph.state import check_stateless


def check_runs(network: Network) -> None:
    """Refuse a model that fails on its own example sizes, or whose values differ in shape from the record.

    The analysis trusts the recorded shapes, so an upload goes through this once. It costs a forward pass.
    """
    check_stateless(network)
    try:
        with torch.no_grad():
            _Checker(network.module).run(*sample_inputs(network.signature))
    except (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError, MemoryError) as error:
        raise unsupported(
            f"The model fails on random inputs of its example's shape: {quote(str(error).partition(chr(10))[0])}",
            "Check that torch.export.load(path).module() runs on the CPU, and export the model again.",
        ) from error


class _Checker(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.op == "get_attr" and isinstance(value, torch.nn.Parameter) and value.isnan().any():
            raise InputError(
                "model_has_nan",
                f"The weights {quote(n.target)} hold NaN.",
                "Export a checkpoint from before training diverged.",
            )
        info = n.meta.get("info")
        # Nothing depends on a value that is not read. torch 2.11 records a wrong shape for an LSTM's last state.
        if n.users and not _matches(info, value):
            raise damaged(f"the value {quote(n.name)} does not have the shape that the file records")
        return value


def _matches(info: TensorInfo | list[Any] | None, value: Any) -> bool:
    if isinstance(info, list):
        return isinstance(value, tuple | list) and len(value) == len(info)
    if info is None:
        return not isinstance(value, Tensor | tuple | list)
    if not isinstance(value, Tensor):
        return False
    # Spare results, such as a batch norm's saved statistics, are empty on some devices and not on others.
    if not value.numel() or 0 in info.sizes:
        return True
    return value.ndim == len(info.shape) and all(
        size == actual for size, actual in zip(info.shape, value.shape, strict=True) if isinstance(size, int)
    )
