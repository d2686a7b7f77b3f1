"""Small models of the four kinds, and a ResNet of any size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKENS, VOCABULARY = 16, 256
DETECTOR_PIXELS, DETECTOR_STRIDE = 32, 8


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.mix = conv_norm(inputs, width, 1), conv_norm(width, width, 3, stride)
        self.widen = conv_norm(width, 4 * width, 1)
        self.shortcut = nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)
        # As after training, each branch adds little to its stream.
        nn.init.constant_(self.widen[1].weight, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.shortcut(x)).relu_()


class ResNet(nn.Sequential):
    """ResNet-50 by default."""

    def __init__(self, depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000) -> None:
        layers, inputs = [conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))

    @torch.no_grad()
    def calibrated(self, images: Tensor) -> "ResNet":
        """In eval mode with the statistics of these images, so that its values neither vanish nor explode."""
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        self.train()(images)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 0.1
        return self.eval()


class Attention(nn.Module):
    def __init__(self, width: int, head_width: int = 8) -> None:
        super().__init__()
        self.head_width, self.norm = head_width, nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128), nn.GELU(), nn.Linear(128, width))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        heads = (
            layer(normed).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # Export drops this `contiguous` where it is idle, so the `view` depends on the kernel's layout.
        merged = F.scaled_dot_product_attention(*heads).transpose(1, 2).contiguous().view(x.shape[0], TOKENS, -1)
        x = x + self.out(merged)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, 10)
        self.blocks = nn.Sequential(Attention(width), Attention(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens)).mean(1))


class Recurrent(nn.Module):
    """Reads a digit row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.lstm(rows)[0].mean(1))


class Detector(nn.Module):
    """Gives one box and two class scores for each cell of a grid, in YOLOv8's layout."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        stages = [conv_norm(inputs, width, 3, 2) for inputs in (3, width, width)]
        self.backbone = nn.Sequential(*(layer for stage in stages for layer in (stage, nn.SiLU())))
        self.coarse, self.neck = conv_norm(width, width, 3, 2), conv_norm(2 * width, width, 3)
        self.head = nn.Conv2d(width, 6, 1)
        steps = torch.arange(DETECTOR_STRIDE / 2, DETECTOR_PIXELS, DETECTOR_STRIDE)
        self.register_buffer("centres", torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.backbone(images)
        coarse = F.interpolate(F.silu(self.coarse(fine)), scale_factor=2.0)
        raw = self.head(F.silu(self.neck(torch.cat([fine, coarse], 1)))).flatten(2)
        boxes = [self.centres + DETECTOR_STRIDE * raw[:, :2], 24 * raw[:, 2:4].sigmoid()]
        return torch.cat([*boxes, raw[:, 4:].sigmoid()], 1)
