"""All that a fine-tune needs to go on in another process as if it had never stopped."""

from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from pruning.graph.network import Network

_WEIGHT = "weight"


class Setup(BaseModel):
    """What is decided once, before the first step."""

    batch: int
    channels_last: bool
    mixed: bool
    changes: list[str]
    """The augmentations, by name."""
    scales: dict[str, float]
    """Each tensor's learning rate, relative to the recipe's."""
    first_step: int
    """Where the optimiser started afresh."""


@dataclass(frozen=True)
class TrainingState:
    network: Network
    setup: Setup
    moments: dict[str, dict[str, Tensor]]
    """The optimiser's state, by tensor."""
    loss_means: Tensor | None

    def save(self, path: Path) -> None:
        tensors = {f"{_WEIGHT}:{name}": tensor for name, tensor in unique_tensors(self.network).items()}
        tensors |= {f"{kind}:{name}": value for name, own in self.moments.items() for kind, value in own.items()}
        if self.loss_means is not None:
            tensors["loss_means:"] = self.loss_means
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        save_file(stored, path, {"setup": self.setup.model_dump_json()})

    @classmethod
    @torch.no_grad()
    def load(cls, path: Path, network: Network) -> "TrainingState":
        """The weights go into `network`, in place."""
        weights, moments, loss_means = network.tensors, dict[str, dict[str, Tensor]](), None
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                (kind, _, name), value = key.partition(":"), file.get_tensor(key)
                if kind == _WEIGHT:
                    weights[name].copy_(value)
                elif name:
                    moments.setdefault(name, {})[kind] = value
                else:
                    loss_means = value.to(network.device, copy=True)
            return cls(network, Setup.model_validate_json(file.metadata()["setup"]), moments, loss_means)


def unique_tensors(network: Network) -> dict[str, Tensor]:
    """A tied tensor appears under its first name only."""
    return dict(reversed({id(tensor): (name, tensor) for name, tensor in reversed(network.tensors.items())}.values()))
