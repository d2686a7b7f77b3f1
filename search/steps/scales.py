"""The input scales that a job's trials choose from."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from prunery._export import first_lines
from prunery.errors import InputError
from pruning.cutters.opening import open_cutter
from pruning.graph.network import Network
from pruning.graph.rescale import rescale, with_true_shapes
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.skips import note_skip
from search.space import ScaleOption
from search.steps.prepared_job import PreparedJob, sample_of

_REMEDY = "Leave out rescale."
_MOST_SCALES = 5


@torch.no_grad()
def possible_scales(network: Network, images: Sequence[int], sample: Sequence[Tensor]) -> list[float]:
    """Down to half, at sizes that strides divide well. Refuses a model that can take none of them."""
    if len(images) != 1 or not sample[images[0]].is_floating_point():
        detail = "Rescaling needs a model with one float input of images, channels first, and no pixel mask."
        raise InputError("cannot_rescale", detail, _REMEDY)
    side = min(sample[images[0]].shape[-2:])
    step = 2 ** max(0, math.floor(math.log2(side / 8)))
    sides = list(range(math.ceil(side / 2 / step) * step, side, step))
    sides = sides if len(sides) <= _MOST_SCALES else [size for size in sides if size % (2 * step) == 0]
    shapes, found = [output.shape for output in network(*(tensor.clone() for tensor in sample))], []
    cause = f"its images are only {side} pixels wide"
    for size in reversed(sides):
        # A binary fraction, so that every runtime rounds the size alike.
        scale = math.ceil(size / side * 1024) / 1024
        try:
            outputs = rescale(network, images, scale)(*(tensor.clone() for tensor in sample))
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            cause = f"it fails on images of {size} pixels ({first_lines(error)})"
            continue
        if [output.shape for output in outputs] == shapes:
            found.append(scale)
        else:
            cause = "the size of its outputs depends on the size of its images"
    if not found:
        raise InputError("cannot_rescale", f"The model cannot be rescaled, because {cause}.", _REMEDY)
    if len(found) < len(sides):
        note_skip(f"The search went without {len(sides) - len(found)} of {len(sides)} image sizes, because {cause}.")
    return found


def measure_scales(job: PreparedJob, scales: Sequence[float]) -> list[ScaleOption]:
    scorer, sample = job.scorer_on(job.splits.validation, 2 * job.effort.probe), sample_of(job.dense, job.splits)
    options = []
    for scale in scales:
        network = job.rescaled(job.dense, scale)
        counted = with_true_shapes(network, [tensor.to(job.context.device) for tensor in sample]).to("cpu")
        cutter = open_cutter(counted, sample, job.spec.cuts, unproven=job.cutter.unproven)
        if cutter.dimensions == job.cutter.dimensions and len(cutter.analysis.branches) == len(job.analysis.branches):
            options.append(ScaleOption(scale=scale, damage=scorer.score(network).divergence, costs=cutter.costs))
    if 0 < len(options) < len(scales):
        lost = len(scales) - len(options)
        note_skip(f"The search went without {lost} image sizes that change how the model's layers are coupled.")
    return options
