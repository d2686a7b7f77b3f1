"""The models and data of the search benchmarks, written as the files that a user would upload."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

import prunery
from benchmarks.records import import_file

TUNING_IMAGES = 3000
"""Defaults are tuned on this many CIFAR-10 test images, and on no others."""


@dataclass(frozen=True)
class Inputs:
    name: str
    model: Path | str
    data: Path
    validation: Path | None = None
    test: Path | None = None
    accuracy: Callable[[nn.Module], dict[str, float]] | None = None
    """Scores the download on data that the job was never given."""
    options: dict[str, Any] = field(default_factory=dict)
    """The spec's `data`."""


@dataclass(frozen=True)
class Cifar:
    """`data` holds cifar10/ and `models` holds cifar_resnet.py."""

    data: Path
    models: Path
    folder: Path

    def module(self, depth: int) -> nn.Module:
        model = import_file(self.models / "cifar_resnet.py").make(depth)
        model.load_state_dict(load_file(self.data / "cifar10" / f"resnet{depth}.safetensors"))
        return model.eval()

    def export(self, depth: int) -> Path:
        return prunery.export(self.module(depth), (torch.randn(2, 3, 32, 32),), self.folder / f"resnet{depth}.pt2")

    def arrays(self, split: str) -> tuple[Tensor, Tensor]:
        stored = np.load(self.data / "cifar10" / f"{split}.npz")
        return import_file(self.models / "cifar_resnet.py").normalise(stored["x"]), torch.from_numpy(stored["y"])

    def file(self, split: str, rows: slice = slice(None)) -> Path:
        x, y = self.arrays(split)
        path = self.folder / f"{split}.npz"
        np.savez(path, x=x[rows].numpy(), y=y[rows].numpy())
        return path

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> dict[str, float]:
        x, y = self.arrays("test")
        right = torch.cat([model(part).argmax(1) for part in x.split(100)]) == y
        return {
            "accuracy": round(100 * right.double().mean().item(), 2),
            "accuracy_on_last_7000": round(100 * right[TUNING_IMAGES:].double().mean().item(), 2),
        }


def resnet(depth: int, validated: bool = False, images: int | None = None) -> Callable[[Cifar], Inputs]:
    def inputs(cifar: Cifar) -> Inputs:
        validation = cifar.file("test", slice(TUNING_IMAGES)) if validated else None
        name = f"ResNet-{depth} on CIFAR-10"
        return Inputs(
            name, cifar.export(depth), cifar.file("train", slice(images)), validation, accuracy=cifar.accuracy
        )

    return inputs


def imagenette(model: str, size: int = 176) -> Callable[[Cifar], Inputs]:
    """The archive's folders are the three splits."""
    options = {"size": [size, size], "classes": "present"}
    return lambda cifar: Inputs(model, model, cifar.data / "imagenette.zip", options=options)


def distilbert(cifar: Cifar) -> Inputs:
    """The job reads its test data only to verify the winner."""
    name, sst2 = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", cifar.data / "sst2"
    return Inputs("DistilBERT on SST-2", name, sst2 / "train.tsv", test=sst2 / "dev.tsv")


def mobilenet(cifar: Cifar, name: str = "mobilenet_v2") -> Inputs:
    """For timing only, so its weights are random. Its batch norms are fitted to some enlarged images."""
    torch.manual_seed(0)
    model, images = torchvision.models.get_model(name), nn.functional.interpolate(cifar.arrays("train")[0][:96], 224)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn(images[:32].split(16), model)
    np.savez(cifar.folder / "images.npz", x=images.numpy())
    exported = prunery.export(model.eval(), (images[:2],), cifar.folder / "mobilenet.pt2")
    return Inputs(name, exported, cifar.folder / "images.npz")
