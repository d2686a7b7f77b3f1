"""How fast a model generates text with its cache on, and what it writes: dense and pruned, both in transformers.

model.pt2 and the other runtimes' files have no cache, so the pruned model here is the result's pretrained/ folder.
"""

import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunery._export import first_lines
from prunery._pretrained import PRETRAINED_ZIP
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.libraries.pretrained.checking import open_folder
from pruning.origin.generating import generate, library_model
from pruning.origin.record import ORIGIN_FILE, origin_of
from pruning.skips import note_skip
from pruning.tasks.language import LanguageModelling
from pruning.tasks.sequences import SequenceTask
from pruning.timing.clock import Length, time_paired
from search.report import Generation, GenerationSample
from search.steps.prepared_job import PreparedJob
from search.steps.stopwatch import typical_inputs

_PROMPTS, _PROMPT_TOKENS = 3, 12
_TIMED_TOKENS, _SAMPLE_TOKENS = 16, 32
"""More would weigh the prompt less and show more text, and take that time from fine-tuning."""
LENGTH = Length(2.0, 6)
_BYTES_A_SECOND = 1e10
"""Each new token reads all the weights from memory."""


def generation_seconds(job: PreparedJob) -> float:
    """About how long `measure_generation` will take."""
    if not _generates(job):
        return 0
    tokens = 2 * (_SAMPLE_TOKENS + (LENGTH.turns + 1) * _TIMED_TOKENS)
    return LENGTH.seconds + tokens * 4 * job.dense.count_parameters() / _BYTES_A_SECOND


def measure_generation(job: PreparedJob, out: Path) -> Generation | None:
    """None unless `out` holds a model for transformers that writes text."""
    if not _generates(job) or not (out / PRETRAINED_ZIP).exists() or not (origin := origin_of(job.dense.extras)):
        return None
    job.context.progress("Generating text with the dense and the pruned model")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(out / PRETRAINED_ZIP) as archive:
        archive.extractall(folder)
        try:
            device, task = job.runtime.device, job.splits.task
            dense = library_model(origin, job.dense if str(job.dense.device) == device else job.dense.to(device))
            models = dense, open_folder(Path(folder), type(dense)).to(device)
            return _from_sources(job, task, models) if isinstance(task, SequenceTask) else _from_prompts(job, models)
        except Exception as error:  # The library may raise anything, and an aside must not cost the result.
            note_skip(f"Tokens a second were not measured: {first_lines(error)}")
            return None


def _generates(job: PreparedJob) -> bool:
    """Tokens a second cannot be compared between two vocabularies."""
    return (
        isinstance(job.splits.task, LanguageModelling | SequenceTask)
        and ORIGIN_FILE in job.dense.extras
        and not job.spec.cuts.trim_vocabulary
    )


def _from_prompts(job: PreparedJob, models: Sequence[Any]) -> Generation:
    prompts = [prompt.to(job.runtime.device) for prompt in _prompts(job)]
    inputs = {
        name: pad_sequence(rows, batch_first=True, padding_side="left")
        for name, rows in (("input_ids", prompts), ("attention_mask", [torch.ones_like(row) for row in prompts]))
    }
    room = (getattr(models[0].config, "max_position_embeddings", None) or 2**31) - max(map(len, prompts))
    samples = []
    if TOKENIZER_FILE in job.dense.extras:
        tokenizer, count = Tokenizer.from_str(job.dense.extras[TOKENIZER_FILE]), min(_SAMPLE_TOKENS, room)
        written = [prompts, *(list(generate(model, inputs, max_new_tokens=count)[:, -count:]) for model in models)]
        samples = _samples(*([tokenizer.decode(row.tolist(), False) for row in rows] for rows in written))
    opening = prompts[0][None, :_PROMPT_TOKENS]
    first = {"input_ids": opening, "attention_mask": torch.ones_like(opening)}
    return _timed(job, models, first, min(_TIMED_TOKENS, room), f"a prompt of {opening.shape[1]}", samples)


def _from_sources(job: PreparedJob, task: SequenceTask, models: Sequence[Any]) -> Generation:
    data, rules, names = job.splits.validation, task.rules, job.dense.signature.inputs

    def opened(inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        tensors = (*inputs[:-1], inputs[-1][:, : len(rules.opening)])
        return {name: tensor.to(job.runtime.device) for name, tensor in zip(names, tensors, strict=True)}

    inputs = opened(data.batch(np.random.default_rng(job.spec.seed).permutation(len(data))[:_PROMPTS]).inputs)
    written = [generate(model, inputs, **rules.generation_settings()).tolist() for model in models]
    if "input_ids" in inputs:
        pairs = zip(inputs["input_ids"], inputs.get("attention_mask", inputs["input_ids"]), strict=True)
        sources = Tokenizer.from_str(task.tokenizer).decode_batch([ids[real != 0].tolist() for ids, real in pairs])
    else:
        sources = ["(a clip of speech)"] * len(written[0])
    samples = _samples(sources, *(map(task.text_of, rows) for rows in written))
    count, start = min(_TIMED_TOKENS, rules.max_length - len(rules.opening)), rules.opening[0][0]
    typical = opened(typical_inputs(data, 1))
    return _timed(job, models, typical, count, "encoding a typical row", samples, decoder_start_token_id=start)


def _timed(
    job: PreparedJob,
    models: Sequence[Any],
    inputs: dict[str, Tensor],
    count: int,
    after: str,
    samples: list[GenerationSample],
    **settings: Any,
) -> Generation:
    device, threads = job.runtime.device, job.runtime.threads
    dense, pruned = (partial(generate, model, inputs, max_new_tokens=count, **settings) for model in models)
    timing = time_paired(dense, pruned, device, threads, LENGTH)
    return Generation(
        dense_tokens_per_second=1000 * count / timing.dense_ms.value,
        tokens_per_second=1000 * count / timing.candidate_ms.value,
        speedup=timing.speedup.value,
        speedup_interval=timing.speedup.interval,
        method=(
            f"Greedy generate() in transformers with the cache on, in float32, at batch 1 on {device} with "
            f"{threads} thread{'s' * (threads > 1)}: {count} new tokens after {after}, "
            "whose time is included. The dense model and pretrained/ take turns."
        ),
        samples=samples,
    )


def _samples(*columns: Iterable[str]) -> list[GenerationSample]:
    # A database may refuse NUL, which a byte-level tokenizer can write.
    rows = zip(*([text.replace("\0", "\ufffd") for text in column] for column in columns), strict=True)
    return [GenerationSample(prompt=prompt, dense=before, pruned=after) for prompt, before, after in rows]


def _prompts(job: PreparedJob) -> list[Tensor]:
    """The openings of a few validation rows that are long enough, or conversations up to their first answer."""
    data, task = job.splits.validation, job.splits.task
    assert isinstance(task, LanguageModelling)
    rows = np.random.default_rng(job.spec.seed).permutation(len(data))
    if data.lengths is not None:
        rows = rows[np.argsort(-data.lengths[rows].clip(max=_PROMPT_TOKENS), kind="stable")]
    batch = data.batch(rows[:_PROMPTS])
    ids = batch.inputs[task.ids].long()
    if batch.answers is not None:
        return [row[: int(answers.byte().argmax()) + 1] for row, answers in zip(ids, batch.answers, strict=True)]
    texts = list(ids) if batch.mask is None else [row[real] for row, real in zip(ids, batch.mask, strict=True)]
    return [text[:_PROMPT_TOKENS] for text in texts]
