"""Small models, each with one construct that people report pruning tools break on.

`CASES` maps a name to a function that returns the model in eval mode, and example inputs with a batch of two.
"""

import torch
import torch.nn.functional as F
from torch import nn

CASES = {}


def conv(inputs, outputs, kernel=3, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.BatchNorm2d(outputs), nn.ReLU())


def case(*shapes, dtype=torch.float32):
    """Register a model class under its name, with one input of each shape (default: an RGB image)."""

    def register(cls):
        def build():
            torch.manual_seed(0)
            inputs = tuple(torch.randn(2, *shape).to(dtype) for shape in shapes or [(3, 16, 16)])
            return cls().to(dtype).eval(), inputs

        CASES[cls.__name__] = build
        return cls

    return register


@case()
class CustomL2Norm(nn.Module):
    """SSD: a hand-written norm with a bare per-channel parameter, on a branch."""

    def __init__(self):
        super().__init__()
        self.a, self.b = conv(3, 32), conv(32, 32)
        self.scale = nn.Parameter(torch.rand(32) + 10)
        self.near, self.far = nn.Conv2d(32, 4, 1), nn.Conv2d(32, 4, 1)

    def forward(self, x):
        x = self.a(x)
        unit = x / (x.pow(2).sum(1, keepdim=True).sqrt() + 1e-10)
        return self.near(self.scale.view(1, -1, 1, 1) * unit), self.far(self.b(x))


@case()
class LazyGrid(nn.Module):
    """YOLOv7: the head caches a grid on its first call, writes slices in place and has implicit terms."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(3, 32), conv(32, 32, stride=2))
        self.shift = nn.Parameter(torch.randn(1, 32, 1, 1))
        self.head = nn.Conv2d(32, 3 * 7, 1)
        self.grid = [torch.zeros(1)]

    def forward(self, x):
        raw = self.head(self.body(x) + self.shift)
        n, _, h, w = raw.shape
        raw = raw.view(n, 3, 7, h, w).permute(0, 1, 3, 4, 2).contiguous()
        if self.training:
            return [raw]
        if self.grid[0].shape[2:4] != (h, w):
            rows, cols = torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij")
            self.grid[0] = torch.stack((cols, rows), 2).view(1, 1, h, w, 2).float()
        boxes = raw.sigmoid()
        boxes[..., :2] = (boxes[..., :2] + self.grid[0]) * 2
        return boxes.view(n, -1, 7), [raw]


@case()
class InceptionConcat(nn.Module):
    """InceptionV3: unlike branches, one of them only pooled, joined and read by two layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.one = conv(3, 16), conv(16, 24, 1)
        self.five = nn.Sequential(conv(16, 16, 1), conv(16, 32, 5))
        self.left, self.right, self.fc = conv(72, 32, 1), conv(72, 16), nn.Linear(48, 10)

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([self.one(x), self.five(x), F.avg_pool2d(x, 3, 1, 1)], 1)
        return self.fc(torch.cat([self.left(x), self.right(x)], 1).mean((2, 3)))


@case()
class ChannelsLast(nn.Module):
    """Weights in channels_last, which must stay so."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(conv(3, 32), conv(32, 32), nn.Conv2d(32, 4, 3))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.net(x)


@case()
class FunctionalFlatten(nn.Module):
    """torch.flatten over a 2x2 map, so each channel feeds four inputs of the linear layer."""

    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Sequential(conv(3, 32), conv(32, 32, stride=2)), nn.Linear(128, 10)

    def forward(self, x):
        return self.fc(torch.flatten(F.avg_pool2d(self.body(x), 7, 1), 1))


@case()
class LiteralView(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.fc = conv(3, 32), nn.Linear(128, 10)

    def forward(self, x):
        return self.fc(F.max_pool2d(self.a(x), 8).view(-1, 128))


@case()
class ChunkedBlock(nn.Module):
    """YOLOv8's C2f: halves of one conv go different ways and are joined again."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = conv(3, 64, 1), conv(32, 32), nn.Conv2d(96, 4, 1)

    def forward(self, x):
        left, right = self.a(x).chunk(2, 1)
        return self.out(torch.cat([left, right, right + self.b(right)], 1))


@case()
class InputInConcat(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.out = conv(3, 32), nn.Conv2d(35, 4, 3)

    def forward(self, x):
        return self.out(torch.cat([x, self.a(x)], 1))


@case()
class ChannelShuffle(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = conv(3, 32), conv(3, 32, 1), nn.Conv2d(64, 4, 3)

    def forward(self, x):
        x = torch.cat([self.a(x), self.b(x)], 1)
        n, _, h, w = x.shape
        return self.out(x.view(n, 2, 32, h, w).transpose(1, 2).reshape(n, 64, h, w))


@case()
class GroupedConvAndNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            conv(3, 32), nn.Conv2d(32, 64, 3, groups=4), nn.GroupNorm(8, 64), nn.ReLU(), nn.Conv2d(64, 4, 1)
        )

    def forward(self, x):
        return self.net(x)


@case()
class Upsampler(nn.Module):
    """PixelShuffle, then a transposed conv of unequal widths with output padding."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            conv(3, 64),
            nn.PixelShuffle(2),
            nn.ConvTranspose2d(16, 24, 3, 2, 1, output_padding=1),
            nn.PReLU(24),
            nn.Conv2d(24, 3, 3, padding=1),
        )

    def forward(self, x):
        return self.net(x)


@case((12, 8))
class Recurrent(nn.Module):
    """Nearly all parameters are in the two-layer LSTM, so its hidden width has to shrink."""

    def __init__(self):
        super().__init__()
        self.a, self.fc = nn.Linear(8, 8), nn.Linear(128, 3)
        self.rnn = nn.LSTM(8, 64, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.fc(self.rnn(self.a(x))[0][:, -1])


@case()
class SharedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.head = conv(3, 32), conv(3, 32, stride=2), nn.Conv2d(32, 4, 3)

    def forward(self, x):
        return self.head(self.a(x)), self.head(self.b(x))


@case((10, 16))
class FusedQKV(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 3 * 8 * 8), nn.Linear(64, 16)

    def forward(self, x):
        n, t, _ = x.shape
        qkv = self.qkv(x).reshape(n, t, 3, 8, 8).permute(2, 0, 3, 1, 4)
        weights = (qkv[0] @ qkv[1].transpose(-2, -1) / 8**0.5).softmax(-1)
        return x + self.out((weights @ qkv[2]).transpose(1, 2).reshape(n, t, 64))


@case((10, 64))
class StockAttention(nn.Module):
    """nn.MultiheadAttention between a fixed input and a fixed output: only heads can go."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 8, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


@case((4, 64))
class WeightNormConv1d(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.utils.parametrizations.weight_norm
        self.net = nn.Sequential(
            norm(nn.Conv1d(4, 32, 3)), nn.ReLU(), norm(nn.Conv1d(32, 32, 3)), nn.ReLU(), nn.Conv1d(32, 2, 1)
        )

    def forward(self, x):
        return self.net(x)


@case()
class Frozen(nn.Module):
    """No parameter asks for a gradient; the last conv has one output channel and is not depthwise."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(conv(3, 32), conv(32, 32), conv(32, 1)).requires_grad_(False)

    def forward(self, x):
        return self.net(x)


@case((3, 16, 16), (5,))
class TwoInputsDictOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.extra = conv(3, 32), nn.Linear(5, 32)
        self.label, self.mask = nn.Linear(32, 10), nn.Conv2d(32, 3, 1)

    def forward(self, image, extra):
        x = self.image(image) + self.extra(extra)[:, :, None, None]
        return {"label": self.label(x.amax((2, 3))), "masks": [self.mask(x)]}


@case((16,), dtype=torch.bfloat16)
class HalfPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))

    def forward(self, x):
        return self.net(x)
