"""A small residual network, trained on scikit-learn's digits, for tests that need real accuracy."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, 2 * width, 3, padding=1, bias=False), nn.BatchNorm2d(2 * width)
        self.conv2, self.bn2 = nn.Conv2d(2 * width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        out += x
        return F.relu(out, inplace=True)


class Residual(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, 2, 1)
        self.blocks, self.head = nn.Sequential(Block(width), Block(width)), nn.Linear(16 * width, 10)

    def forward(self, x):
        return self.head(self.blocks(F.relu(self.stem(x))).reshape(-1, self.head.in_features))


@cache
def digits():
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    return (data.images[order, None] / 8 - 1).astype(np.float32), data.target[order]


class Pooled(nn.Module):
    """Takes images of any size."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Conv2d(1, 16, 5, 2, 2), Block(16), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(F.adaptive_avg_pool2d(self.block(F.relu(self.stem(x))), 1).flatten(1))


@cache
def large_digits():
    x, y = digits()
    return F.interpolate(torch.from_numpy(x), scale_factor=2, mode="bilinear").numpy(), y


@cache
def trained():
    torch.manual_seed(0)
    return _fit(Residual(), *digits())


@cache
def pooled():
    torch.manual_seed(0)
    return _fit(Pooled(), *large_digits())


def _fit(model, x, y):
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(80):
        rows = torch.randint(len(x), (48,))
        optimiser.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
    return model.eval()
