"""All that a fine-tune needs to go on in another process as if it had never stopped."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from pruning.graph.network import Network
from pruning.training.optimiser import Optimiser, unique_tensors
from pruning.training.teacher_student import TeacherStudent

_AVERAGE, _WEIGHT, _LOSS_MEANS = "average", "weight", "loss_means"
AVERAGE_EVERY = 4
_AVERAGED_SHARE = 1 / 8
"""The average is of about this last share of the steps so far."""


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

    @classmethod
    def read(cls, path: Path) -> "Setup":
        with safe_open(path, "pt") as file:
            return cls.model_validate_json(file.metadata()["setup"])


@dataclass(frozen=True)
class TrainingState:
    setup: Setup
    models: TeacherStudent
    optimiser: Optimiser
    average: Network
    """A moving average of the student (Polyak and Juditsky 1992). At a high rate it is nearer to the end result."""

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        share = min(AVERAGE_EVERY / (_AVERAGED_SHARE * (step - self.setup.first_step)), 1)
        if self._changing:
            averages, weights = map(list, zip(*self._changing.values(), strict=True))
            torch._foreach_lerp_(averages, weights, share)

    @torch.no_grad()
    def end_average(self) -> None:
        """The rate has fallen to nothing, so the last weights are the best."""
        for average, weight in self._changing.values():
            average.copy_(weight)

    def save(self, path: Path) -> None:
        tensors = {f"{_AVERAGE}:{name}": tensor for name, tensor in unique_tensors(self.average).items()}
        tensors |= {f"{_WEIGHT}:{name}": weight for name, (_, weight) in self._changing.items()}
        moments = self.optimiser.moments
        tensors |= {f"{kind}:{name}": value for name, own in moments.items() for kind, value in own.items()}
        tensors[f"{_LOSS_MEANS}:"] = self.models.loss_means
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        save_file(stored, path, {"setup": self.setup.model_dump_json()})

    @torch.no_grad()
    def load(self, path: Path) -> None:
        averages, weights = self.average.tensors, self.models.student.tensors
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                (kind, _, name), value = key.partition(":"), file.get_tensor(key)
                if kind == _AVERAGE:
                    averages[name].copy_(value)
                if kind == _WEIGHT or (kind == _AVERAGE and name not in self._changing):
                    weights[name].copy_(value)
                elif kind == _LOSS_MEANS:
                    self.models.loss_means[: len(value)] = value
                elif kind != _AVERAGE:
                    self.optimiser.moments[name][kind].copy_(value)

    @cached_property
    def _changing(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The average and the student's value of each tensor that training moves, unless the two are one."""
        averages = self.average.tensors
        pairs = {name: (averages[name], weight) for name, weight in self.models.changing_tensors().items()}
        return {name: pair for name, pair in pairs.items() if pair[0].data_ptr() != pair[1].data_ptr()}
