"""Training for one slice of a fine-tune."""

from pathlib import Path

import torch

from pruning.graph.shrink import Cut
from pruning.repair.batch_norm import batch_norms
from pruning.training.distil import DistilConfig, distil
from pruning.training.recipe import LEAST_BATCH_FOR_NORMS
from search.records import STATE_FILE, CurvePoint, RunRequest, Slice, SliceResult, Trained
from search.space import TrainingChoices
from search.steps.prepared_job import PreparedJob


@torch.no_grad()
def training_choices(job: PreparedJob) -> TrainingChoices:
    batch = job.rows(job.splits.train, 2).batch(0, job.context.device)
    has_labels = batch.target is not None and job.splits.task.label_loss(job.dense(*batch.inputs), batch) is not None
    return TrainingChoices(
        norms=bool(batch_norms(job.dense)) and len(job.splits.train) >= LEAST_BATCH_FOR_NORMS,
        images=len(job.splits.train.image_inputs) == 1,
        labels=has_labels,
    )


def train_slice(
    job: PreparedJob, order: RunRequest, cut: Cut, resumed: Path | None, out: Path
) -> tuple[SliceResult, list[CurvePoint]]:
    """`resumed` holds the files of the slice before. Unless this is the last, `out` gets the state for the next."""
    piece, context = order.slice or Slice(first=order.index), job.context
    if resumed is None:
        steps = order.steps and order.steps - piece.trained.steps
        length = f"{steps} steps" if steps else f"{order.seconds:.0f} s"
        context.progress(
            f"Fine-tuning trial {order.trial} for {length}" + (f": {order.training}" if order.training else "")
        )
    job.calibration.make_room()
    # The next slice is likely to come to this process too, and can then do without running the teacher again.
    job.batch_caches = {piece.first: job.batch_caches.get(piece.first, {})}

    def should_pause(seconds: float) -> bool:
        return order.slice is not None and (context.should_stop() or seconds >= (piece.seconds or float("inf")))

    config = DistilConfig(
        data=job.splits.train,
        task=job.splits.task,
        batch=job.effort.training_batch,
        seconds=order.seconds,
        steps=order.steps,
        seed=job.spec.seed + 3 * order.trial + order.rung,
        recipe=order.training,
        masked=job.cutter.masked(order.plan),
        steps_done=piece.trained.steps,
        seconds_done=piece.trained.seconds,
        resume=resumed and resumed / STATE_FILE,
        should_pause=should_pause,
        cache=job.batch_caches[piece.first],
    )
    done = distil(job.analysis, cut, config, out / STATE_FILE)
    if done.is_finished:
        job.batch_caches = {}
    result = SliceResult(
        trained=Trained(steps=done.steps, seconds=done.seconds),
        is_last=done.is_finished,
        is_scored=done.is_finished or piece.is_scored or context.should_stop(),
    )
    return result, [CurvePoint(step=step, seconds=seconds, loss=loss) for step, seconds, loss in done.curve]
