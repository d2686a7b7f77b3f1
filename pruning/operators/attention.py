"""Fused attention. Attention written by hand is matrix products and a softmax, which have their own rules."""

from pruning.operators.op import Op
from pruning.operators.registry import couples


@couples("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu")
def scaled_dot_product_attention(op: Op) -> None:
    query, key, value, out = op["query"], op["key"], op["value"], op.output
    op.lock(query[-1], key[-1], why="scales by the head size")
    op.lock(query[-2], key[-2], value[-2], out[-2], why="works along the sequence")
    op.tie(value[-1], out[-1])
    op.broadcast(query[:-2], out[:-2])
    for shared in (key, value):
        if op.value("enable_gqa") and shared[-3].size != query[-3].size:
            op.product(query[-3], shared[-3], op.new_axis(query[-3].size // shared[-3].size))
            op.broadcast(shared[:-3], out[:-3])
        else:
            op.broadcast(shared[:-2], out[:-2])
    if op.value("attn_mask") is not None:
        op.broadcast(op["attn_mask"], [*out[:-1], key[-2]])
    for statistics in op.outputs[1:]:
        op.tie_each(statistics, out[:-1])
    op.heads(*out[:-2])
    op.macs("matmul", *out[:-1], key[-2], query[-1])
    op.macs("matmul", *out, key[-2])
