"""Each operator family between two layers: the width passes through it, or is locked with a reason."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pruning.operators.registry import RULES
from pruning.plan import Plan
from pruning.structure.analysis import analyse
from tests.pruning.graph.cutting import cutter_for, export, halved, proven, resized

C = 24


class Between(nn.Module):
    """A layer, the construct, and a layer that reads whatever comes out."""

    def __init__(self, construct, is_image):
        super().__init__()
        self.construct, self.is_image = construct, is_image
        self.first = nn.Conv2d(3, C, 1) if is_image else nn.Linear(3, C)
        made = construct(self.first(self.example()))
        self.last = nn.Linear(made.shape[1 if is_image else -1], 2)

    def example(self):
        return torch.randn(2, 3, 6, 6) if self.is_image else torch.randn(2, 5, 3)

    def forward(self, x):
        x = self.construct(self.first(x))
        return self.last(x.movedim(1, -1) if self.is_image else x)


class With(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts) if isinstance(parts[0], nn.Module) else nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def grouped_query(x, key, value):
    out = F.scaled_dot_product_attention(heads(x, 6), heads(key(x), 3), heads(value(x), 3), enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def einsum_attention(x, qkv):
    q, k, v = qkv(x).unflatten(-1, (3, 4, 6)).unbind(2)
    weights = torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def written_in_place(x):
    y = x.clone()
    y[:, 4:12] = y[:, 4:12].sigmoid()
    return y


IMAGES = {
    "depthwise with a multiplier": lambda: nn.Conv2d(C, 2 * C, 3, groups=C, padding="same"),
    "grouped": lambda: nn.Conv2d(C, 12, 3, groups=3, dilation=2, padding=2),
    "grouped and transposed": lambda: nn.ConvTranspose2d(C, 16, 2, 2, groups=2),
    "three dimensions": lambda: With(lambda x, conv: conv(x[:, :, None]).squeeze(2), nn.Conv3d(C, 8, 1)),
    "one dimension": lambda: With(
        lambda x, conv: conv(x.flatten(2)), nn.Conv1d(C, 8, 3, padding_mode="circular", padding=1)
    ),
    "batch norm": lambda: nn.BatchNorm2d(C),
    "instance norm": lambda: nn.InstanceNorm2d(C, affine=True),
    "group norm": lambda: nn.GroupNorm(4, C),
    "prelu": lambda: nn.PReLU(C),
    "pools": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0), nn.AdaptiveAvgPool2d(2)),
    "pixel shuffles": lambda: nn.Sequential(nn.PixelShuffle(2), nn.PixelUnshuffle(3)),
    "channel shuffle": lambda: nn.ChannelShuffle(3),
    "padded channels": lambda: lambda x: F.pad(x, (1, 1, 0, 0, 3, 5)),
    "reflection": lambda: nn.ReflectionPad2d(1),
    "unfold": lambda: nn.Unfold(2),
    "glu": lambda: nn.GLU(1),
    "uneven split": lambda: lambda x: torch.cat(x.split(10, 1)[::-1], 1),
    "slices": lambda: lambda x: x[:, -16:].narrow(1, 2, 8) * x[:, :8],
    "written in place": lambda: written_in_place,
    "channels last flatten": lambda: lambda x: x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 1),
    "repeat": lambda: lambda x: x.repeat(1, 2, 1, 1).repeat_interleave(2, 1),
    "spatial attention": lambda: lambda x: x * (x.amax(1, keepdim=True) + x.max(1, keepdim=True)[0]).sigmoid(),
    "indexed positions": lambda: lambda x: x[:, :, torch.tensor([0, 2])].roll(1, 3),
    "zeros joined": lambda: lambda x: torch.cat([x, x.new_zeros(x.shape[0], 8, 6, 6)], 1),
    "squeeze": lambda: lambda x: x.mean((2, 3), keepdim=True).squeeze((1, 2)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(C, 8, 1)),
}
SEQUENCES = {
    "layer norm": lambda: nn.LayerNorm(C),
    "rms norm": lambda: nn.RMSNorm(C),
    "gated": lambda: With(lambda x, gate, up: F.silu(gate(x)) * up(x), nn.Linear(C, 16), nn.Linear(C, 16)),
    "grouped queries": lambda: With(grouped_query, nn.Linear(C, 12), nn.Linear(C, 12)),
    "einsum attention": lambda: With(einsum_attention, nn.Linear(C, 72)),
    "einsum weights": lambda: With(lambda x, w: torch.einsum("...i,oi->...o", x, w), torch.randn(8, C)),
    "matmul weights": lambda: With(lambda x, w: x @ w, torch.randn(C, 8)),
    "attention with weights": lambda: With(lambda x, m: m(x, x, x)[0], nn.MultiheadAttention(C, 4, batch_first=True)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(C, 4, 32, batch_first=True),
    "bilinear": lambda: With(lambda x, m: m(x, x), nn.Bilinear(C, C, 8)),
    "gru": lambda: With(lambda x, m: m(x)[0], nn.GRU(C, 8, 2, batch_first=True)),
    "projected lstm": lambda: With(lambda x, m: m(x)[0], nn.LSTM(C, 16, proj_size=6, batch_first=True)),
    "lstm cell": lambda: With(lambda x, m: m(x[:, 1], m(x[:, 0]))[0], nn.LSTMCell(C, 8)),
}
DECOMPOSED = [
    "grouped and transposed", "batch norm", "group norm", "pools", "uneven split", "written in place", "prelu",
    "layer norm", "encoder layer", "einsum attention", "gated",
]  # fmt: skip


def build(name):
    torch.manual_seed(0)
    model = Between({**IMAGES, **SEQUENCES}[name](), name in IMAGES).eval()
    return model, (model.example(),)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "decompose"), [(name, False) for name in {**IMAGES, **SEQUENCES}] + [(name, True) for name in DECOMPOSED]
)
def test_the_width_passes_through(name, decompose):
    model, inputs = build(name)
    analysis = proven(export(model, *inputs, decompose=decompose), inputs)
    cutter = cutter_for(analysis)
    widths = cutter.widths.uniform(0.5).of("narrow")
    pruned = cutter.cut(Plan(choices={"narrow": widths})).network

    assert not analysis.coupling.unknown
    assert len(pruned.tensors["first.weight"]) < C
    assert pruned(*resized(inputs, 3))[0].shape == model(*resized(inputs, 3)).shape
    assert cutter.costs.count("params", Plan(choices={"narrow": widths})) == pruned.count_parameters()
    narrowest = cutter.cut(Plan(choices={"narrow": dict.fromkeys(widths, 1)})).network
    assert narrowest(*inputs)[0].shape == model(*inputs).shape


@pytest.mark.parametrize("name", ["grouped", "grouped and transposed", "three dimensions", "gated", "einsum attention"])
def test_macs_agree_with_torch(name):
    model, inputs = build(name)
    cutter = cutter_for(analyse(export(model, *inputs)))
    widths = cutter.widths.uniform(0.5).of("narrow")
    with FlopCounterMode(display=False) as counter:
        cutter.cut(Plan(choices={"narrow": widths})).network(*resized(inputs, 1))

    assert cutter.costs.count("macs", Plan(choices={"narrow": widths})) == pytest.approx(counter.get_total_flops() / 2)


@pytest.mark.parametrize(
    ("construct", "reason"),
    [
        (lambda x: x.cumsum(1), "cumsum depends on position"),
        (lambda x: x.roll(1, 1), "roll depends on position"),
        (lambda x: x[:, ::2], "slice picks by position"),
        (lambda x: x * x.max(1, keepdim=True)[1], "max returns positions"),
        (lambda x: F.avg_pool3d(x[:, None], (3, 1, 1), 1)[:, 0], "avg_pool3d slides"),
        (lambda x: torch.fft.fft(x, dim=1).abs(), "fft_fft has no pruning rule"),
    ],
)
def test_an_axis_that_cannot_be_cut_is_locked_with_its_reason(construct, reason):
    model = Between(construct, True)
    analysis = analyse(export(model, model.example()))

    assert analysis.groups == []
    assert analysis.locks()[0].layer == "first"
    assert reason in analysis.locks()[0].reason


def test_tied_weights_stay_tied():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.mix, self.head = nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 50, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids):
            return self.head(self.mix(self.table(ids)).tanh())

    inputs = (torch.randint(50, (2, 4)),)
    tensors = halved(proven(export(Tied(), *inputs), inputs)).network.tensors

    assert tensors["head.weight"] is tensors["table.weight"]
    assert tensors["head.weight"].shape == (50, 8)


def test_every_rule_names_an_operator_that_exists():
    assert [
        name for name in RULES if not hasattr(torch.ops.aten, name) and not hasattr(torch.ops.aten, f"{name}_")
    ] == []
