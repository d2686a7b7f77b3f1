"""Attention as one operator of ONNX Runtime."""

from dataclasses import replace

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pruning.archive.reader import read
from pruning.plan import DYNAMIC_INT8
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime

MASKS = {
    "none": lambda keep: {},
    "of keys": lambda keep: {"attn_mask": keep[:, None, None] > 0},
    "added, with a scale": lambda keep: {"attn_mask": keep[:, None, None].float().log(), "scale": 0.9},
    "causal": lambda keep: {"is_causal": True},
}


class Attends(nn.Module):
    """Its values are narrower than its keys, as they are after a cut."""

    def __init__(self, mask):
        super().__init__()
        self.mask, self.out = MASKS[mask], nn.Linear(12, 4)
        self.parts = nn.ModuleList(nn.Linear(16, width) for width in (24, 24, 12))

    def forward(self, x, keep):
        parts = (part(x).unflatten(2, (3, -1)).transpose(1, 2) for part in self.parts)
        attended = F.scaled_dot_product_attention(*parts, **self.mask(keep))
        # transformers has such a reshape, which changes nothing.
        return self.out(attended.reshape(x.shape[0], -1, x.shape[1], 4).transpose(1, 2).flatten(2))


def inputs(rows, length):
    return torch.randn(rows, length, 16), (torch.arange(length) < torch.randint(1, length, (rows, 1))).long()


@torch.no_grad()
@pytest.mark.parametrize("is_draft", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_it_is_fused_and_right_at_other_sizes_in_float_and_in_int8(mask, is_draft, tmp_path):
    torch.manual_seed(0)
    model, free = Attends(mask).eval(), {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    torch.export.save(torch.export.export(model, inputs(2, 7), dynamic_shapes=[free, free]), tmp_path / "m.pt2")
    network, runtime, other = read(tmp_path / "m.pt2"), OnnxRuntime(), inputs(5, 11)
    source = Source(network, inputs(2, 7), is_draft=is_draft)

    for built, tolerance in ((source, 1e-5), (replace(source, scheme=DYNAMIC_INT8), 0.05)):
        runtime.build(built, tmp_path)
        operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
        assert ("MultiHeadAttention" in operators) == ("Softmax" not in operators) == (mask != "causal")
        assert operators.count("MatMulInteger") == 4 * built.scheme.rounds
        got = runtime.load(tmp_path, network.signature)(*other)[0]
        torch.testing.assert_close(got, model(*other), atol=tolerance, rtol=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attends, self.back, self.norm = Attends("of keys"), nn.Linear(4, 16), nn.LayerNorm(16)

    def forward(self, x, keep):
        return self.norm(x + self.back(self.attends(x, keep)))


@torch.no_grad()
@pytest.mark.parametrize("is_draft", [False, True])
def test_the_runtime_is_left_no_slow_fused_norm_and_no_heads_to_split_and_join(is_draft, tmp_path):
    model, free = Block().eval(), {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    torch.export.save(torch.export.export(model, inputs(2, 7), dynamic_shapes=[free, free]), tmp_path / "m.pt2")
    network, runtime, other = read(tmp_path / "m.pt2"), OnnxRuntime(), inputs(5, 11)
    runtime.build(Source(network, inputs(2, 7), is_draft=is_draft), tmp_path)
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", settings)

    nodes = onnx.load(tmp_path / "optimised.onnx").graph.node
    (attended,) = (node.output[0] for node in nodes if node.op_type == "MultiHeadAttention")
    assert {"Sum", "LayerNormalization"} <= {node.op_type for node in nodes}
    assert [node.op_type for node in nodes if attended in node.input] == ["MatMul"]
    torch.testing.assert_close(runtime.load(tmp_path, network.signature)(*other)[0], model(*other))
