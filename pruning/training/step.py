"""One step of training: a function of tensors, which reads nothing back, takes no lock and asks the system nothing.

A card can therefore run ahead of the host, and replay the step from a graph. All else is in `distil.py`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.training.augment import augment
from pruning.training.optimiser import Optimiser
from pruning.training.teacher_student import TeacherStudent


@dataclass(frozen=True)
class StepInputs:
    batch: Batch
    draws: Tensor
    """The random numbers that augment it."""
    teacher_outputs: Sequence[Tensor] = ()
    """Empty unless they are known from an earlier epoch."""

    def tensors(self) -> list[Tensor]:
        return [*self.batch.tensors(), self.draws, *self.teacher_outputs]

    def map(self, change: Callable[[Tensor], Tensor]) -> "StepInputs":
        return StepInputs(self.batch.map(change), change(self.draws), list(map(change, self.teacher_outputs)))


class TrainingStep:
    def __init__(
        self,
        models: TeacherStudent,
        optimiser: Optimiser,
        images: Sequence[int],
        augmentations: Sequence[str],
        masked: Collection[str],
    ) -> None:
        """`masked` names the tensors whose zeros stay zero."""
        self._models, self._optimiser, self._images, self._augmentations = models, optimiser, images, augmentations
        self._zeros = [(tensor, tensor == 0) for name, tensor in models.student.tensors.items() if name in masked]

    def __call__(self, inputs: StepInputs, rate: Tensor) -> Tensor:
        """Changes the student and the optimiser in place, and returns the outputs' divergence."""
        batch = augment(inputs.batch, self._images, self._augmentations, inputs.draws)
        loss, divergence = self._models.loss(batch, inputs.teacher_outputs or self._models.run_teacher(batch))
        self._optimiser.step(loss, rate)
        with torch.no_grad():
            for tensor, is_zero in self._zeros:
                tensor.masked_fill_(is_zero, 0)
        return divergence.detach()

    def state(self) -> list[Tensor]:
        """Every tensor that a step may change."""
        models, optimiser = self._models, self._optimiser
        moments = [tensor for own in optimiser.moments.values() for tensor in own.values()]
        return [*models.changing_tensors().values(), models.loss_means, *moments, optimiser.skipped_steps]
