"""Operators that treat every element alike, and those that make new tensors."""

from pruning.operators.op import Op, UnsupportedError
from pruning.operators.registry import couples


# Operators that PyTorch tags as pointwise come here too; these are the ones that it leaves untagged.
@couples("""
    add sub rsub mul div true_divide divide multiply subtract floor_divide pow square sqrt rsqrt exp log abs absolute
    neg negative clamp clamp_min clamp_max clip where masked_fill lerp addcmul addcdiv fmod remainder sigmoid tanh
    relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh hardshrink softshrink softplus
    threshold log_sigmoid rrelu rrelu_with_noise_functional special_erf special_expit special_erfc special_log1p
    special_expm1 special_exp2 special_logit arctan arcsin arccos arctan2 arctanh arcsinh arccosh fix isfinite isclose
    greater greater_equal less less_equal not_equal __and__ __or__ __xor__ __iand__ __ior__ __ixor__
    dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout copy fill zero
    to _to_copy clone contiguous detach alias lift_fresh lift_fresh_copy resolve_conj resolve_neg positive
    zeros_like ones_like full_like empty_like fake_quantize_per_tensor_affine
""")
def pointwise(op: Op) -> None:
    for shape in (*op.inputs, *op.outputs[1:]):
        op.broadcast(shape, op.output)


@couples("type_as")
def type_as(op: Op) -> None:
    op.tie_each(op.first, op.output)
    op.free(*op["other"])


@couples("prelu _prelu_kernel")
def prelu(op: Op) -> None:
    x, weight = op.first, op["weight"]
    op.tie_each(x, op.output)
    if op.name == "_prelu_kernel":
        op.broadcast(weight, x)
    elif weight and not weight[0].is_one:
        op.tie(weight[0], x[1])


@couples("glu")
def glu(op: Op) -> None:
    (dim,) = op.dims()
    op.join(op.first[dim], [op.output[dim]] * 2)
    op.tie_except([dim], op.first, op.output)


@couples("zeros ones empty full new_zeros new_ones new_empty new_full")
def filled(op: Op) -> None:
    for shape in op.inputs:
        op.free(*shape)
    op.sized_by("size", op.output)


@couples("arange linspace logspace eye scalar_tensor rand randn randint rand_like randn_like meshgrid")
def generated(op: Op) -> None:
    raise UnsupportedError("makes a different value at each position")


@couples("sym_size sym_numel")
def size(op: Op) -> None:
    if op.name == "sym_size":
        op.free(*op.first)
