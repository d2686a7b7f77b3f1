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
"""By position among the rows' chunks: the batch, and the teacher's outputs if they are kept."""


def training_batches(
    rows: Rows, models: TeacherStudent, is_augmented: bool, seed: int, done: int, kept: BatchCache
) -> Generator[StepInputs, None, None]:
    """Endless batches from step `done` on. Those that fit stay on the device, and the rest are read ahead."""
    device, count = models.teacher.device, len(rows.chunks)
    is_on_card = device.type == "cuda"
    room = torch.cuda.mem_get_info(device)[0] // 4 if is_on_card else _CACHE_BYTES
    room -= sum(_bytes(*entry) for entry in kept.values())
    epochs = (np.random.default_rng([seed, epoch]).permutation(count) for epoch in itertools.count(done // count))
    positions = itertools.islice(itertools.chain.from_iterable(epochs), done % count, None)

    def read(position: int) -> Batch:
        if position in kept:
            return kept[position][0]
        batch = rows.batch(position, "cpu")
        return batch.map(Tensor.pin_memory) if is_on_card else batch

    keeps_outputs = any(outputs for _, outputs in kept.values())
    # On a CPU, reading ahead would only take a core from the step.
    with closing(read_ahead(read, positions, _READERS * is_on_card)) as batches:
        for step, (position, batch) in enumerate(batches, start=done):
            batch = batch.map(lambda tensor: tensor.to(device, non_blocking=True))
            if step == done and not kept and not is_augmented:
                # A replayed step takes the teacher's outputs always or never, so on a card all of them must fit.
                wanted = count * _bytes(batch, models.run_teacher(batch))
                keeps_outputs = room >= wanted * (1 if is_on_card else _LEAST_CACHED)
            is_kept = (keeps_outputs or room > 0) if is_on_card else (keeps_outputs and room > 0)
            if is_kept and position not in kept:
                kept[position] = batch, models.run_teacher(batch) if keeps_outputs else []
                room -= _bytes(*kept[position])
            draws = draw(len(batch.inputs[0]), int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
            teacher_outputs = kept[position][1] if position in kept else []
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
