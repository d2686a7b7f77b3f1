"""Convolutions of every rank: plain, grouped, depthwise and transposed."""

from pruning.operators.op import Op, UnsupportedError
from pruning.operators.registry import couples


@couples("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution")
def convolution(op: Op) -> None:
    x, weight, out = op["input"], op["weight"], op.output
    if not isinstance(op.value("groups"), int):
        raise UnsupportedError("has a dynamic number of groups")
    transposed = "transpose" in op.name or bool(op.value("transposed"))
    channel = len(x) - len(weight) + 1
    groups = op.new_axis(op.value("groups"))
    # Weight axis 0 spans one side whole; axis 1 spans one group of the other side.
    whole, grouped = (x, out) if transposed else (out, x)
    op.tie(weight[0], whole[channel])
    op.product(whole[channel], groups, op.new_axis(whole[channel].size // groups.size))
    op.product(grouped[channel], groups, weight[1])
    op.tie(out[channel], op.optional("bias", 0))
    op.tie_each(x[:channel], out[:channel])
    op.lock(*x[channel + 1 :], *out[channel + 1 :], *weight[2:], why="slides along this axis")
    op.rewrite([groups], lambda edit: edit.set("groups", edit.width(groups)))

    depthwise = groups.size > 1 and groups.size == x[channel].size
    op.macs("depthwise" if depthwise else "conv", *whole, *weight[1:])
    op.produces(op.value("weight"), out[channel])
    if transposed and not depthwise:
        op.consumes(x[channel], op.value("weight"), 0)
    elif not depthwise:
        op.consumes(
            x[channel], op.value("weight"), 1, "conv" if channel == 1 else None, op.value("input"), op.value("bias")
        )
