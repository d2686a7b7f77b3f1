"""The demo's model and data: a small CNN, trained on the spot on the handwritten digits that scikit-learn ships."""

from collections import OrderedDict

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from prunery import Client, Job

EPOCHS = 8


def submit_demo(client: Client) -> Job:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    train, validation, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.6, 0.2, 0.2])
    return client.submit(
        _trained(_cnn(), train),
        train,
        validation=validation,
        test=test,
        name="Demo: handwritten digits",
        macs=0.125,
        precision="auto",
        runtime="onnxruntime",
        trials=12,
        minutes=0.75,
        # One 8x8 image takes so little work that its latency is nearly all overhead.
        spec={"latency": {"batch": 32}},
    )


def _cnn() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    features = nn.Sequential(block(1, 32), block(32, 64), block(64, 96, stride=2), block(96, 96))
    return nn.Sequential(
        OrderedDict(features=features, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), classifier=nn.Linear(96, 10))
    )


def _trained(model: nn.Module, data: Dataset) -> nn.Module:
    batches = DataLoader(data, batch_size=64, shuffle=True)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=5e-3, total_steps=EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for images, labels in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            schedule.step()
    return model.eval()
