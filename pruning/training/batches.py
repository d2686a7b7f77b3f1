"""The batches of a fine-tune. Each follows from the seed and the step alone, so training can resume at any step."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.scoring import Rows
from pruning.training.augment import draw
from pruning.training.step import StepInputs
from pruning.training.teacher_student import TeacherStudent

_CACHE_BYTES = 512 * 2**20
_LEAST_CACHED = 0.1
"""Room for less than this share of the batches saves too little time to be worth its memory."""
_READERS = 6
"""Threads that read batches for a GPU. NumPy and torch let go of the interpreter's lock while they copy."""

BatchCache = dict[int, tuple[Batch, list[Tensor]]]
"""By position among the rows' chunks: the batch, and the teacher's outputs unless it is augmented."""


def training_batches(
    rows: Rows, models: TeacherStudent, is_augmented: bool, seed: int, done: int, kept: BatchCache
) -> Generator[StepInputs, None, None]:
    """Endless batches from step `done` on. Those that fit stay on the device, and the rest are read ahead."""
    device, count = models.teacher.device, len(rows.chunks)
    room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _CACHE_BYTES * (not is_augmented)
    room -= sum(_bytes(*entry) for entry in kept.values())
    epochs = (np.random.default_rng([seed, epoch]).permutation(count) for epoch in itertools.count(done // count))
    positions = itertools.islice(itertools.chain.from_iterable(epochs), done % count, None)

    def read(position: int) -> Batch:
        if position in kept:
            return kept[position][0]
        batch = rows.batch(position, "cpu")
        return batch.map(Tensor.pin_memory) if device.type == "cuda" else batch

    # On a CPU, reading ahead would only take a core from the step.
    with closing(read_ahead(read, positions, 0 if device.type == "cpu" else _READERS)) as batches:
        for step, (position, batch) in enumerate(batches, start=done):
            batch = batch.map(lambda tensor: tensor.to(device, non_blocking=True))
            teacher_outputs = kept[position][1] if position in kept else []
            if position not in kept and room > 0:
                teacher_outputs = [] if is_augmented else models.run_teacher(batch)
                if kept or room >= _LEAST_CACHED * count * _bytes(batch, teacher_outputs):
                    kept[position] = batch, teacher_outputs
                    room -= _bytes(batch, teacher_outputs)
                else:
                    room = 0
            draws = draw(len(batch.inputs[0]), int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
            yield StepInputs(batch, draws.to(device, non_blocking=True), teacher_outputs)


def read_ahead(
    read: Callable[[int], Batch], positions: Iterable[int], threads: int
) -> Generator[tuple[int, Batch], None, None]:
    """In order, while `threads` further batches are being read."""
    if not threads:
        yield from ((position, read(position)) for position in positions)
        return
    with ThreadPoolExecutor(threads) as pool:
        asked = ((position, pool.submit(read, position)) for position in positions)
        waiting = deque(itertools.islice(asked, threads))
        while waiting:
            waiting.extend(itertools.islice(asked, 1))
            position, future = waiting.popleft()
            yield position, future.result()


def _bytes(batch: Batch, teacher_outputs: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in (*batch.inputs, *teacher_outputs))
