"""Normalisation of activations and of weights."""

from pruning.operators.op import Op
from pruning.operators.registry import couples

BATCH_NORMS = """
    batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional _batch_norm_no_update cudnn_batch_norm
"""


@couples(BATCH_NORMS + "instance_norm")
def batch_norm(op: Op) -> None:
    x = op.first
    op.tie_each(x, op.output)
    op.tie(x[1], *(op.optional(name, 0) for name in ("weight", "bias", "running_mean", "running_var")))
    for statistics in op.outputs[1:]:
        if statistics[0].size == x[1].size:
            op.tie(statistics[0], x[1])
    if op.value("running_mean") is None or op.value("use_input_stats"):
        op.mixes(*x[2:])


@couples("layer_norm native_layer_norm rms_norm _fused_rms_norm")
def layer_norm(op: Op) -> None:
    x = op.first
    normalised = x[-len(op.value("normalized_shape")) :]
    for out in op.outputs:
        op.broadcast(out, x)
    for name in ("weight", "bias"):
        if op.value(name) is not None:
            op.tie_each(op[name], normalised)
    op.mixes(*normalised)
    op.sized_by("normalized_shape", normalised)


@couples("group_norm native_group_norm")
def group_norm(op: Op) -> None:
    x = op.first
    count = "num_groups" if op.has("num_groups") else "group"
    groups, members = op.new_axis(op.value(count)), op.new_axis(x[1].size // op.value(count))
    op.tie_each(x, op.output)
    op.tie(x[1], op.optional("weight", 0), op.optional("bias", 0))
    op.product(x[1], groups, members)
    op.mixes(members)
    op.lock(*x[2:], why="normalises over positions")
    for statistics in op.outputs[1:]:
        op.tie_each(statistics, [x[0], groups])
    op.rewrite([groups], lambda edit: edit.set(count, edit.width(groups)))
    if op.has("C"):
        op.rewrite([x[1]], lambda edit: edit.set("C", edit.width(x[1])))


@couples("_weight_norm _weight_norm_interface")
def weight_norm(op: Op) -> None:
    direction = op["v"]
    for shape in (op["g"], *op.outputs):
        op.broadcast(shape, direction)
    op.mixes(*(axis for dim, axis in enumerate(direction) if dim != op.value("dim")))


@couples("softmax _softmax _safe_softmax log_softmax _log_softmax special_softmax special_log_softmax renorm")
def softmax(op: Op) -> None:
    op.tie_each(op.first, op.output)
    op.mixes(*(op.first if op.name == "renorm" else [op.first[dim] for dim in op.dims()]))
