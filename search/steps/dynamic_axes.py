"""Checking that a result's files work at a second size of every axis that the dense file calls dynamic."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from prunery._export import first_lines
from prunery._other_sizes import at_other_sizes, distinct_axes
from pruning.graph.batch_axes import original_axis
from pruning.graph.indices import indexed_axes
from pruning.graph.network import Dynamic, Network, Signature
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.runtimes.onnx_runtime import OnnxRuntime
from search.steps.prepared_job import PreparedJob, sample_of

Model = Callable[..., list[Tensor]]


def check_dynamic_axes(job: PreparedJob, shipped: Model, out: Path) -> list[str]:
    """Warnings about the shipped file, which is loaded already, and about the model.onnx in `out`."""
    is_bounded = job.runtime.input_note(job.source(job.dense)) is not None
    files, onnx = {} if is_bounded else {job.runtime.shipped: shipped}, OnnxRuntime()
    if onnx.shipped not in files and (out / onnx.shipped).exists():
        files[onnx.shipped] = onnx.load(out, job.dense.signature)
    return dynamic_axis_warnings(
        job.dense, files, job.for_any_vocabulary(sample_of(job.dense, job.splits)), job.spec.cuts.trim_vocabulary
    )


@torch.no_grad()
def dynamic_axis_warnings(
    dense: Network, files: Mapping[str, Model], sample: Sequence[Tensor], is_trimmed: bool = False
) -> list[str]:
    """Each of the loaded `files` must run where the dense model does, and give outputs of the same shapes."""
    signature, found = dense.signature, []
    infos, names = list(signature.inputs.values()), list(signature.inputs)
    dynamic = [
        (at, axis) for at, info in enumerate(infos) for axis, n in enumerate(info.shape) if isinstance(n, Dynamic)
    ]
    # On a GPU, an index out of range breaks every later call, so what indices point into is never tried smaller.
    indexed = {size.expression for _, size in indexed_axes(dense.graph) if isinstance(size, Dynamic)}
    growing = [(at, axis) for at, axis in dynamic if getattr(infos[at].shape[axis], "expression", None) in indexed]
    for at, axis in distinct_axes(sample, dynamic):
        where, size = f"axis {original_axis(signature, at, axis)} of {names[at]}", sample[at].shape[axis]
        trials = at_other_sizes(sample, dynamic, (at, axis), smaller_first=True)
        allowed = [
            inputs
            for inputs in trials
            if _within_ranges(signature, inputs) and all(inputs[i].shape[n] >= sample[i].shape[n] for i, n in growing)
        ]
        for inputs in allowed:
            if isinstance(expected := _output_shapes(dense, [x.to(dense.device) for x in inputs]), str):
                continue
            for name, model in files.items():
                got = _output_shapes(model, inputs)
                # A trimmed language model scores fewer tokens.
                if isinstance(got, str) or (got != expected and not is_trimmed):
                    cause = got if isinstance(got, str) else f"its outputs have the shapes {got}, not {expected}"
                    found.append(
                        f"{name} was measured with {size} on {where}, and fails with {inputs[at].shape[axis]}: {cause}"
                    )
            break
        else:
            if allowed:
                found.append(
                    f"The dense file calls {where} dynamic, but ran at no other size that was tried. "
                    f"Expect the result to need {size} there too."
                )
    return found


def _within_ranges(signature: Signature, inputs: Sequence[Tensor]) -> bool:
    for info, tensor in zip(signature.inputs.values(), inputs, strict=True):
        for size, given in zip(info.shape, tensor.shape, strict=True):
            least, greatest = (
                signature.ranges.get(size.expression, (1, None)) if isinstance(size, Dynamic) else (0, None)
            )
            if not least <= given <= (greatest or given):
                return False
    return True


def _output_shapes(model: Model, inputs: Sequence[Tensor]) -> list[list[int]] | str:
    """Or why it failed."""
    try:
        return [list(output.shape) for output in model(*(tensor.clone() for tensor in inputs))]
    except Exception as error:  # The runtimes' errors share no base class.
        raise_if_out_of_memory(error)
        return first_lines(error)
