"""Training for one slice of a fine-tune."""

import math
from pathlib import Path

from pruning.repair.batch_norm import batch_norms
from pruning.structure.shrink import Candidate
from pruning.training.distil import DistilConfig, distil
from pruning.training.recipe import TrainingRecipe, default_recipe
from search.records import STATE_FILE, CurvePoint, SliceResult, Trained
from search.runs import Train
from search.steps.prepared_job import PreparedJob


def recipe_for(job: PreparedJob) -> TrainingRecipe:
    batch = min(job.dense.signature.fixed_batch or job.effort.training_batch, len(job.splits.train))
    return default_recipe(bool(batch_norms(job.dense)), batch)


def train_slice(
    job: PreparedJob, step: Train, candidate: Candidate, resumed: Path | None, out: Path
) -> tuple[SliceResult, list[CurvePoint]]:
    """`resumed` holds the files of the slice before. Unless this is the last, `out` gets the state for the next."""
    piece, context = step.slice, job.context
    if resumed is None:
        length = f"{step.steps - piece.trained.steps} steps" if step.steps else f"{step.seconds:.0f} s"
        context.progress(f"Fine-tuning trial {step.trial} for {length}: {step.recipe}")
    job.free_calibration()
    # The next slice is likely to come to this process too, and can then do without running the teacher again.
    job.batch_caches = {piece.first: job.batch_caches.get(piece.first, {})}
    config = DistilConfig(
        data=job.splits.train,
        task=job.splits.task,
        batch=job.effort.training_batch,
        seconds=step.seconds,
        steps=step.steps,
        seed=job.spec.seed + step.trial,
        recipe=step.recipe,
        steps_done=piece.trained.steps,
        seconds_done=piece.trained.seconds,
        resume=resumed and resumed / STATE_FILE,
        should_pause=lambda seconds: context.should_stop() or seconds >= (piece.seconds or math.inf),
        cache=job.batch_caches[piece.first],
    )
    done = distil(job.analysis, candidate, config, out / STATE_FILE)
    if done.is_finished:
        job.batch_caches = {}
    result = SliceResult(
        trained=Trained(steps=done.steps, seconds=done.seconds),
        is_last=done.is_finished,
        is_scored=done.is_finished or piece.is_scored or context.should_stop(),
    )
    return result, [CurvePoint(step=at, seconds=seconds, loss=loss) for at, seconds, loss in done.curve]
