"""Pooling, resampling, padding and shuffles."""

import re

from pruning.graph.edit import Edit
from pruning.operators.op import Op
from pruning.operators.registry import couples


@couples("""
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    max_unpool2d max_unpool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
""")
def windowed(op: Op) -> None:
    rank = int(re.findall(r"(\d)d", op.name)[0])
    shapes = [*op.inputs, *op.outputs]
    op.tie_each(*(shape[:-rank] for shape in shapes))
    op.lock(*(axis for shape in shapes for axis in shape[-rank:]), why="slides along this axis")


@couples("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(op: Op) -> None:
    op.tie_each(op.first[:2], op.output[:2])
    op.tie(op.first[0], op["grid"][0])


@couples("pad constant_pad_nd")
def pad(op: Op) -> None:
    """Constant padding is concatenation with constants, so padded channels are units like any other."""
    x, out, amounts = op.first, op.output, list(op.value("pad"))
    padded = len(amounts) // 2
    op.tie_each(x[: len(x) - padded], out[: len(x) - padded])
    for position in range(padded):
        before, after = amounts[2 * position : 2 * position + 2]
        inner, outer = x[-1 - position], out[-1 - position]
        if before == after == 0:
            op.tie(inner, outer)
        elif op.value("mode") in (None, "constant") and all(isinstance(n, int) and n >= 0 for n in (before, after)):
            added = op.new_axis(before + after)
            ends = [added.part(0, before), added.part(before, before + after)]
            op.join(outer, [ends[0], inner, ends[1]])

            def change(edit: Edit, at: int = 2 * position, ends: list = ends) -> None:
                now = list(edit.value("pad"))
                edit.set("pad", [*now[:at], *map(edit.width, ends), *now[at + 2 :]])

            op.rewrite(ends, change)
        else:
            op.lock(inner, outer, why="depends on position along this axis")


@couples("pixel_shuffle pixel_unshuffle im2col col2im")
def pixel_shuffle(op: Op) -> None:
    """One side's channels are the other side's channels times a patch of pixels."""
    x, out = op.first, op.output
    channel = max(len(x), len(out)) - 3
    many, few = sorted((x[channel], out[channel]), key=lambda axis: -axis.size)
    op.product(many, few, op.fixed(many.size // few.size))
    op.tie_each(x[:channel], out[:channel])


@couples("channel_shuffle native_channel_shuffle")
def channel_shuffle(op: Op) -> None:
    x, out = op.first, op.output
    groups, members = op.fixed(op.value("groups")), op.new_axis(x[1].size // op.value("groups"))
    op.product(x[1], groups, members)
    op.product(out[1], members, groups)
    op.tie_except([1], x, out)
