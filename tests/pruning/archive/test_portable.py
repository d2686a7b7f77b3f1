"""A graph must not depend on the kernels of the device that it was exported on."""

from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from pruning.archive.reader import read
from pruning.archive.writer import write

aten = torch.ops.aten


class Attention(nn.Module):
    def __init__(self, attend=F.scaled_dot_product_attention):
        super().__init__()
        self.attend, self.qkv, self.out = attend, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        heads = self.qkv(x).view(x.shape[0], 5, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
        merged = self.attend(*heads).transpose(1, 2).contiguous().view(x.shape[0], 5, 16)
        merged += x
        return self.out(merged)


class AttentionLaidOut(TorchFunctionMode):
    def __init__(self, order):
        super().__init__()
        self.order = order

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is aten.scaled_dot_product_attention.default:
            return torch.empty_permuted(result.shape, self.order).copy_(result)
        return result


def exported(model, x, path):
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), path)
    return path


@torch.no_grad()
def test_a_view_after_attention_survives_each_layout(tmp_path):
    model, x = Attention().eval(), torch.randn(3, 5, 16)
    upload = exported(model, x, tmp_path / "upload.pt2")
    network = read(upload)
    write(network, tmp_path / "download.pt2")
    download, expected = torch.export.load(tmp_path / "download.pt2").module(), model(x)

    original = torch.export.load(upload).module()
    with AttentionLaidOut((0, 1, 2, 3)), pytest.raises(RuntimeError, match="view size is not compatible"):
        original(x)
    for order in permutations(range(4)):
        with AttentionLaidOut(order):
            results = network(x)[0], download(x)
        torch.testing.assert_close(results, (expected, expected))


def test_a_view_that_is_written_through_stays_a_view(tmp_path):
    class Writes(nn.Module):
        def forward(self, x):
            y = x + 1
            y.view(-1)[::2].zero_()
            return y

    x = torch.randn(3, 4)
    network = read(exported(Writes(), x, tmp_path / "model.pt2"))

    assert aten.view.default in {node.target for node in network.graph.nodes}
    torch.testing.assert_close(network(x)[0], Writes()(x))


BIAS = torch.linspace(-1, 1, 25).view(1, 1, 5, 5)
FUSED = {
    "flash": (
        lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k[:, :1], v[:, :1], 0.0, True, scale=0.2)[0],
        lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, scale=0.2),
    ),
    "efficient": (
        lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, BIAS, False)[0],
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, BIAS),
    ),
    "cudnn": (
        lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True)[0],
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    ),
}


@pytest.mark.parametrize("kernel", FUSED)
def test_the_fused_attention_of_cuda_is_read_and_runs_on_the_cpu(kernel, tmp_path):
    model, x = Attention(FUSED[kernel][0]).eval(), torch.randn(3, 5, 16)
    network = read(exported(model, x, tmp_path / "model.pt2"))
    model.attend = FUSED[kernel][1]

    torch.testing.assert_close(network(x)[0], model(x))
