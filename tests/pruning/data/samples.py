"""Small files as users have them, and tiny models that take them."""

import io
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn

from pruning.graph.network import Network
from tests.pruning.data.networks import network_of

Members = Mapping[str, bytes]


def picture(content: Any, size: tuple[int, int] = (8, 8), mode: str = "RGB", kind: str = "PNG", **saving: Any) -> bytes:
    """An array, an image, or a plain colour of `size`, as a file."""
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content)
    image = content if isinstance(content, Image.Image) else Image.new("RGB", size, content).convert(mode)
    image.save(buffer := io.BytesIO(), kind, **saving)
    return buffer.getvalue()


def pack(members: Members, path: Path) -> Path:
    """A zip, a tar or a folder, by the path's suffix."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    elif ".tar" in path.suffixes:
        with tarfile.open(path, f"w:{path.suffix[1:]}" if path.suffix != ".tar" else "w") as tar:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    else:
        for name, content in members.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def colour_network() -> Network:
    """Classes 0, 1 and 2 are red, green and blue."""
    return network_of(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.rand(2, 3, 8, 8))


def byte_tokenizer() -> Tokenizer:
    """One token for each byte, so that a test can read the text back."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class TextClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(256, 2)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return (self.table(input_ids) * attention_mask[..., None]).sum(1)


def text_network(module: nn.Module | None = None, inputs: int = 2, dynamic: tuple[int, ...] = (0, 1)) -> Network:
    example = [torch.ones(2, 16, dtype=torch.long) for _ in range(inputs)]
    network = network_of(module or TextClassifier(), *example, dynamic=dynamic)
    return network.with_extras({"tokenizer.json": byte_tokenizer().to_str()})


def texts_in(batch: Any) -> list[str]:
    tokenizer = byte_tokenizer()
    return [tokenizer.decode(ids[real].tolist()) for ids, real in zip(batch.inputs[0], batch.mask, strict=True)]
