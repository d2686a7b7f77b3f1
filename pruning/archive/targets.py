"""The functions that a model file may call. Nothing is looked up by a name that is not listed."""

import math
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from importlib.resources import files
from typing import Any

import torch

from prunery._torch_internals import schema_of
from prunery.errors import InputError
from pruning.archive.refusals import quote, unsupported

ALLOWED_OPERATORS = frozenset(
    re.sub(r"#.*", "", files("pruning.archive").joinpath("allowed_operators.txt").read_text("utf-8")).split()
)

_ARITHMETIC = "add and_ eq floordiv ge gt le lshift lt mod mul ne neg or_ pos pow rshift sub truediv"
_SYMBOLIC = "sym_float sym_int sym_ite sym_max sym_min sym_not"
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "torch._sym_sqrt": torch.sym_sqrt,
}

ASSERTIONS = frozenset(
    f"torch.ops.aten.{name}"
    for name in (
        "_assert_async.default",
        "_assert_async.msg",
        "_assert_scalar.default",
        "_assert_tensor_metadata.default",
        "_linalg_check_errors.default",
        "sym_constrain_range.default",
        "sym_constrain_range_for_size.default",
    )
)

_ATEN = re.compile(r"torch\.ops\.aten\.(\w+)\.(\w+)", re.ASCII)
_RANDOM = re.compile(r"\.aten\.(bernoulli|exponential|multinomial|normal|poisson|rand|uniform)")


@lru_cache(maxsize=4096)
def resolve_operator(target: str) -> Callable[..., Any]:
    match = _ATEN.fullmatch(target)
    if match and (match[1] in ALLOWED_OPERATORS or match[1].removesuffix("_") in ALLOWED_OPERATORS):
        packet = getattr(torch.ops.aten, match[1], None)
        if packet is not None and match[2] in packet.overloads():
            overload = getattr(packet, match[2])
            # TorchScript's functions on strings and lists share these names.
            if "Tensor" in str(schema_of(overload)).partition("(")[2]:
                return overload
    raise _refusal(target)


def _refusal(target: str) -> InputError:
    name = quote(target.removeprefix("torch.ops."))
    if _RANDOM.search(target) or "_native_batch_norm_legit_functional" in target:
        return unsupported(
            f"The model calls {name}, so it does not give the same outputs twice. Was it exported in train mode?",
            "Call model.eval() before exporting, and pass any noise that it needs as an input.",
        )
    if target.startswith("torch.ops.higher_order."):
        return unsupported(
            f"The model calls {name}, and Prunery cannot follow control flow inside a graph.",
            "Export the part of the model that holds the weights, without that call.",
        )
    return InputError(
        "operator_not_allowed",
        f"The model calls {name}, which is not among the operators that a model file may call.",
        "Export the model without that step (post-processing such as NMS can stay outside), or write it with "
        "ordinary tensor operations.",
    )
