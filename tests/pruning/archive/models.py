"""Small models with the constructs that a file has to carry, and ways to save and to tamper with one."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.5))
        self.head = nn.Linear(4, 5)
        nn.init.normal_(self.body[1].running_mean)

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.body(x).chunk(2, 1)
        return self.head((left * right).view(x.shape[0], 4, -1).mean(2))


class Text(nn.Module):
    """Tied weights, a constant, keyword and constant inputs, regions, a dynamic length and nested outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.out.weight = self.embed.weight
        self.scale = torch.rand(8)
        self.register_buffer("positions", torch.arange(32.0).expand(1, -1), persistent=False)

    def forward(self, ids: Tensor, double: bool, *, mask: Tensor, unused: None = None) -> dict[str, Any]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            waves = self.positions[:, : ids.shape[1], None].sin() * self.scale
        hidden = (self.embed(ids) + waves) * (2 if double else 1)
        scores = (hidden @ hidden.transpose(1, 2)).masked_fill(mask[:, None] == 0, float("-inf"))
        hidden = F.softmax(scores, -1) @ hidden + torch.arange(ids.shape[1], device=ids.device).float()[:, None]
        return {"logits": self.out(hidden), "more": [hidden.max(1).values, (None, 3)]}


def text_call(batch: int = 2, length: int = 6) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (torch.randint(11, (batch, length)), True), {"mask": torch.ones(batch, length).long(), "unused": None}


def export_cnn(model: nn.Module | None = None) -> torch.export.ExportedProgram:
    return torch.export.export(model or Cnn().eval(), (torch.randn(2, 3, 8, 8),), dynamic_shapes=[{0: Dim.AUTO}])


def export_text(model: nn.Module) -> torch.export.ExportedProgram:
    axes = {0: Dim.AUTO, 1: Dim("length", max=31)}
    return torch.export.export(
        model, *text_call(), dynamic_shapes={"ids": axes, "double": None, "mask": axes, "unused": None}
    )


def saved(program: torch.export.ExportedProgram, folder: Path, **options: Any) -> Path:
    torch.export.save(program, folder / "model.pt2", **options)
    return folder / "model.pt2"


def members_of(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}


def zipped(members: dict[str, bytes], path: Path, compression: int = zipfile.ZIP_STORED) -> Path:
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(f"model/{name}", content)
    return path


def with_json(members: dict[str, bytes], name: str, change: Callable[[Any], Any]) -> dict[str, bytes]:
    content = json.loads(members[name])
    change(content)
    return {**members, name: json.dumps(content).encode()}
