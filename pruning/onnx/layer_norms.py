"""Keeping ONNX Runtime from fusing a residual addition into the layer norm after it.

On the CPU its SkipLayerNormalization takes several times as long as the two operators that it replaces.
"""

import onnx_ir as ir


def keep_additions_apart(model: ir.Model) -> None:
    """Sum does what Add does, and no fusion matches it. A bias stays an Add, which does fuse well with its layer."""
    for norm in (node for node in model.graph if node.op_type == "LayerNormalization"):
        add = value.producer() if (value := norm.inputs[0]) else None
        if add and add.op_type == "Add" and not any(side and side.is_initializer() for side in add.inputs):
            add.op_type = "Sum"
