"""The batches of a fine-tune. Each follows from the seed and the step alone, so training can resume at any step."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.scoring import Rows
from pruning.training.augment import Change, augment
from pruning.training.teacher_student import TeacherStudent

_CACHE_BYTES = 512 * 2**20

BatchCache = dict[int, tuple[Batch, list[Tensor]]]
"""By position among the rows' chunks: the batch, and the teacher's outputs unless it is augmented."""


def training_batches(
    rows: Rows, models: TeacherStudent, changes: Sequence[Change], seed: int, done: int, kept: BatchCache
) -> Iterator[tuple[Batch, list[Tensor]]]:
    """Endless batches from step `done` on, with the teacher's outputs. Those that come again unchanged are kept."""
    device, generator, count = models.teacher.device, torch.Generator(), len(rows.chunks)
    room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _CACHE_BYTES * (not changes)
    room -= sum(_bytes(*entry) for entry in kept.values())
    epochs = (np.random.default_rng([seed, epoch]).permutation(count) for epoch in itertools.count(done // count))
    positions = itertools.islice(itertools.chain.from_iterable(epochs), done % count, None)
    for step, position in enumerate(positions, start=done):
        batch, teacher_outputs = kept.get(position) or (rows.batch(position, device), [])
        if not changes and not teacher_outputs:
            teacher_outputs = models.run_teacher(batch)
        if position not in kept and room > 0:
            kept[position] = batch, teacher_outputs
            room -= _bytes(batch, teacher_outputs)
        if changes:
            generator.manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
            batch = augment(batch, rows.dataset.image_inputs, changes, generator)
            teacher_outputs = models.run_teacher(batch)
        yield batch, teacher_outputs


def _bytes(batch: Batch, teacher_outputs: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in (*batch.inputs, *teacher_outputs))
