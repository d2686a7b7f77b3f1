"""Making a package from AOTInductor check its inputs.

Compiled kernels read raw memory, on trust that it has the type, sizes and strides that they were built for. torch's own
checks run only under an environment variable, and miss dynamic sizes. These are C++ at the start of every call.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

from pruning.graph.network import Dynamic, Signature, TensorInfo

_DESCRIBE_AND_COMPACT = """{{
    int64_t rank;
    int32_t dtype, device, index;
    bool is_contiguous;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim({tensor}, &rank));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype({tensor}, &dtype));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type({tensor}, &device));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index({tensor}, &index));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_is_contiguous({tensor}, &is_contiguous));
    {check}
    if (!is_contiguous) {{
        std::vector<int64_t> strides(rank, 1);
        for (int64_t axis = rank - 1; axis > 0; axis--) strides[axis - 1] = strides[axis] * {tensor}.size(axis);
        AtenTensorHandle handle;
        AOTI_TORCH_ERROR_CODE_CHECK(
            aoti_torch_empty_strided(rank, {tensor}.sizes(), strides.data(), dtype, device, index, &handle));
        RAIIAtenTensorHandle copy(handle);
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, {tensor}, 0));
        {tensor} = std::move(copy);
    }}
}}"""


@contextmanager
def checking_inputs(signature: Signature) -> Iterator[None]:
    """What is compiled in here copies inputs that are not contiguous, and refuses any other misfit."""
    read_sizes = CppWrapperCpu.codegen_inputs

    def check_and_read_sizes(wrapper: Any) -> None:
        if V.graph.is_const_graph:
            return read_sizes(wrapper)
        tensors: dict[str, Any] = {name: x for name, x in V.graph.graph_inputs.items() if hasattr(x, "get_size")}
        wanted = dict(zip(tensors, (_wanted(*entry, signature) for entry in signature.inputs.items()), strict=True))
        for name, value in tensors.items():
            dtype, device = str(value.get_dtype()).removeprefix("torch."), value.get_device().type
            holds = (
                f"rank == {len(value.get_size())} && dtype == aoti_torch_dtype_{dtype}() "
                f"&& device == aoti_torch_device_type_{device}()"
            )
            check = _require(holds, f"{wanted[name]}, on {device}.")
            wrapper.prefix.splice(_DESCRIBE_AND_COMPACT.format(tensor=name, check=check))
        read_sizes(wrapper)
        wrapper.prefix.writelines(list(_size_checks(tensors, wanted, signature)))

    with patch.object(CppWrapperCpu, "codegen_inputs", check_and_read_sizes):
        yield


def _size_checks(tensors: Mapping[str, Any], wanted: Mapping[str, str], signature: Signature) -> Iterator[str]:
    """Each symbol has by now been read from the first axis that has it."""
    shapes, symbols = V.graph.sizevars.shape_env, set[sympy.Symbol]()
    for (name, value), info in zip(tensors.items(), signature.inputs.values(), strict=True):
        for axis, (size, exported) in enumerate(zip(map(sympy.sympify, value.get_size()), info.shape, strict=True)):
            symbols |= size.free_symbols
            # The export's own range. The compiler's is narrowed by its choice of kernels, such as for small batches.
            lowest, highest = signature.ranges.get(getattr(exported, "expression", ""), (0, None))
            given = f"{name}.size({axis})"
            # Tracing raises a least size of 1 to 2.
            least, most = [f"{given} >= {lowest}"] * (lowest > 2), [f"{given} <= {highest}"] * bool(highest)
            holds = " && ".join([f"{given} == {cexpr(size)}", *least, *most])
            yield _require(holds, f"{wanted[name]}, but its axis {axis} does not fit.")
    # These are what the operators need, such as a height that survives being halved and doubled. The other guards
    # only record which kernel was chosen.
    for guard in dict.fromkeys(shapes.simplify(guard.expr) for guard in shapes.guards):
        if isinstance(guard, sympy.Eq) and guard.free_symbols <= symbols:
            yield _require(cexpr(guard), f"The inputs' sizes do not fit the compiled model, which needs {guard}.")


def _wanted(name: str, info: TensorInfo, signature: Signature) -> str:
    def spelt(size: int | Dynamic) -> str:
        if isinstance(size, int):
            return str(size)
        most = signature.ranges.get(size.expression, (1, None))[1]
        return f"{size.expression} up to {most}" if most else size.expression

    return f"The input {name} must be {info.dtype} of the shape [{', '.join(map(spelt, info.shape))}]"


def _require(condition: str, message: str) -> str:
    # The names in it come from an upload, and must stay text.
    return f"if (!({condition})) throw std::runtime_error({json.dumps(ascii(message)[1:-1])});"
