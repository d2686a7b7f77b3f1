"""How fast a language model generates with its cache on, and what it writes: dense and pruned, both in transformers.

model.pt2 and the other runtimes' files have no cache, so the pruned model here is the result's pretrained/ folder.
"""

import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from prunery._export import first_lines
from prunery._pretrained import PRETRAINED_ZIP
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.libraries.generating import generate, library_model
from pruning.libraries.origin import origin_of
from pruning.libraries.pretrained.checking import open_folder
from pruning.skips import note_skip
from pruning.tasks.language import LanguageModelling
from pruning.timing.clock import Length, time_paired
from search.records import Generation, GenerationSample
from search.steps.prepared_job import PreparedJob

_PROMPTS, _PROMPT_TOKENS = 3, 12
_TIMED_TOKENS, _SAMPLE_TOKENS = 16, 32
"""More would weigh the prompt less and show more text, and take that time from fine-tuning."""
LENGTH = Length(2.0, 6)
_BYTES_A_SECOND = 1e10
"""Each new token reads all the weights from memory."""


def generation_seconds(job: PreparedJob) -> float:
    """About how long `measure_generation` will take."""
    if not isinstance(job.splits.task, LanguageModelling) or origin_of(job.dense.extras) is None:
        return 0
    tokens = 2 * (_SAMPLE_TOKENS + (LENGTH.turns + 1) * _TIMED_TOKENS)
    return LENGTH.seconds + tokens * 4 * job.dense.count_parameters() / _BYTES_A_SECOND


def measure_generation(job: PreparedJob, out: Path) -> Generation | None:
    """None unless `out` holds a language model for transformers."""
    origin, task = origin_of(job.dense.extras), job.splits.task
    if origin is None or not isinstance(task, LanguageModelling) or not (out / PRETRAINED_ZIP).exists():
        return None
    job.context.progress("Generating text with the dense and the pruned model")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(out / PRETRAINED_ZIP) as archive:
        archive.extractall(folder)
        try:
            device = job.runtime.device
            dense = library_model(origin, job.dense if str(job.dense.device) == device else job.dense.to(device))
            return _compare(job, task, dense, open_folder(Path(folder), type(dense)).to(device))
        except Exception as error:  # The library may raise anything, and an aside must not cost the result.
            note_skip(f"Tokens a second were not measured: {first_lines(error)}")
            return None


def _compare(job: PreparedJob, task: LanguageModelling, *models: Any) -> Generation:
    device, threads = job.runtime.device, job.runtime.threads
    prompts = _prompts(job, task).to(device)
    room = (getattr(models[0].config, "max_position_embeddings", None) or 2**31) - prompts.shape[1]
    timed = min(_TIMED_TOKENS, room)
    dense, pruned = (partial(_generate, model, prompts[:1], timed) for model in models)
    timing = time_paired(dense, pruned, device, threads, LENGTH)

    samples = []
    if TOKENIZER_FILE in job.dense.extras:
        decode = partial(Tokenizer.from_str(job.dense.extras[TOKENIZER_FILE]).decode_batch, skip_special_tokens=False)
        texts = (prompts, *(_generate(model, prompts, min(_SAMPLE_TOKENS, room)) for model in models))
        # A database may refuse NUL, which a byte-level tokenizer can write.
        rows = zip(*([text.replace("\0", "\ufffd") for text in decode(ids.tolist())] for ids in texts), strict=True)
        samples = [GenerationSample(prompt=prompt, dense=before, pruned=after) for prompt, before, after in rows]
    return Generation(
        dense_tokens_per_second=1000 * timed / timing.dense_ms.value,
        tokens_per_second=1000 * timed / timing.candidate_ms.value,
        speedup=timing.speedup.value,
        speedup_interval=timing.speedup.interval,
        method=(
            f"Greedy generate() in transformers with the cache on, in float32, at batch 1 on {device} with "
            f"{threads} thread{'s' * (threads > 1)}: {timed} new tokens after a prompt of {prompts.shape[1]}, "
            "whose time is included. The dense model and pretrained/ take turns."
        ),
        samples=samples,
    )


def _prompts(job: PreparedJob, task: LanguageModelling) -> Tensor:
    """The openings of a few validation rows: the longest, so that none is padded."""
    data = job.splits.validation
    rows = np.random.default_rng(job.spec.seed).permutation(len(data))
    if data.lengths is not None:
        rows = rows[np.argsort(-data.lengths[rows].clip(max=_PROMPT_TOKENS), kind="stable")]
    batch = data.batch(rows[:_PROMPTS])
    real = _PROMPT_TOKENS if batch.mask is None else int(batch.mask.sum(1).min())
    return batch.inputs[task.ids][:, : min(real, _PROMPT_TOKENS)].long()


def _generate(model: Any, prompts: Tensor, count: int) -> Tensor:
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    return generate(model, inputs, max_new_tokens=count)[:, -count:]
