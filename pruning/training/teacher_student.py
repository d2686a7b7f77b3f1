"""Distillation: the dense model teaches a cut one its outputs (Hinton, Vinyals and Dean 2015) and its inner features
(Romero and others 2015, "FitNets").
"""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn

from prunery._modes import set_training
from pruning.data.batch import Batch
from pruning.graph.arguments import has_argument, operator_name, set_argument
from pruning.graph.network import Network, TensorInfo
from pruning.structure.analysis import Analysis
from pruning.structure.branches import find_branches
from pruning.structure.shrink import Candidate
from pruning.tasks.base import Task
from pruning.training.fusion import fuse
from pruning.training.layout import keep_gradient_layouts
from pruning.training.norms import fold_narrow_norms
from pruning.training.optimiser import unique_tensors
from pruning.training.recipe import TrainingRecipe

_MOST_FEATURES = 9
_MOST_PARAMS_AVERAGED = 100e6
"""A larger student trains the cut network's own tensors, which saves a copy and goes without the moving average."""
_NORM_MOMENTUM = 0.1
"""A model's own may be 0.001, with which its statistics would lag far behind a short fine-tune."""
_MOST_LABEL_WEIGHT = 16.0
"""Once the training rows are learnt their loss nears zero, and the few that are left must not take over."""
_LOOK_UP, _LARGE_TABLE = torch.ops.aten.embedding.default, 2**20


class TeacherStudent:
    """The student is a copy of the cut network, laid out for training."""

    def __init__(
        self, analysis: Analysis, cut: Candidate, task: Task, recipe: TrainingRecipe, channels_last: bool, mixed: bool
    ) -> None:
        self._mixed, self.recipe = mixed, recipe
        self._labels = recipe.labels or float(task.always_uses_labels)
        self._task, self._outputs, self._channels_last = task, len(cut.network.signature.outputs), channels_last
        self.loss_means = torch.zeros(3, device=cut.network.device)
        """The running mean of each part of the loss. 0 until the first step."""
        features, device = _choose_features(analysis, cut) if recipe.features else [], cut.network.device
        kept = (cut.kept(analysis.coupling.axes[name]) for name in features)
        self._kept = [{dim: torch.as_tensor(ids, device=device) for dim, ids in own.items()} for own in kept]
        self.teacher = _showing(analysis.network, features).map_tensors(self._laid_out)
        fuse(self.teacher.graph)
        self.teacher.module.recompile()
        own = torch.clone if cut.network.count_parameters() <= _MOST_PARAMS_AVERAGED else Tensor.detach
        self._shown = _showing(cut.network, features).map_tensors(lambda x: own(self._laid_out(x)))
        self.student, self.has_live_norms = _for_training(self._shown, recipe.train_norms), recipe.train_norms
        buffers = self.student.module.named_buffers() if recipe.train_norms else ()
        self._trained_statistics = {name for name, buffer in buffers if buffer.is_floating_point() and buffer.ndim == 1}
        """The buffers that a norm in training mode may change."""
        for tensor in self.student.tensors.values():
            tensor.requires_grad_(isinstance(tensor, nn.Parameter) and tensor.is_floating_point())
        for table in _large_tables(self.student, cut.indices):
            table.requires_grad_(False)

    def changing_tensors(self) -> dict[str, Tensor]:
        """The student's that training moves."""
        tensors = unique_tensors(self.student).items()
        return {name: tensor for name, tensor in tensors if tensor.requires_grad or name in self._trained_statistics}

    def freeze_norms(self) -> None:
        """The student keeps its tensors, so the optimiser carries on."""
        self.student, self.has_live_norms = _for_training(self._shown, train_norms=False), False

    @torch.no_grad()
    def run_teacher(self, batch: Batch) -> list[Tensor]:
        shown = self._run(self.teacher, batch)
        features = [x.bfloat16() if self._mixed else x for x in shown[self._outputs :]]
        return [*shown[: self._outputs], *map(_select, features, self._kept)]

    def loss(self, batch: Batch, teacher_outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """What to minimise, and the part of it that is the outputs' divergence."""
        shown, count = self._run(self.student, batch), self._outputs
        divergence = self._task.whole_divergence(shown[:count], teacher_outputs[:count], batch)
        extras = []
        if self._kept:
            pairs = zip(shown[count:], teacher_outputs[count:], strict=True)
            errors = [_relative_error(ours, theirs, batch.scored) for ours, theirs in pairs]
            extras.append((torch.stack(errors).mean(), self.recipe.features, math.inf))
        if self._labels and (label_loss := self._task.label_loss(shown[:count], batch)) is not None:
            extras.append((label_loss, self._labels, _MOST_LABEL_WEIGHT))
        # Tasks measure divergence on scales of their own, so the parts are balanced by their running means.
        now = torch.stack([part.detach().float() for part in (divergence, *(part for part, _, _ in extras))])
        now = now.nan_to_num(0, 0, 0)
        usual = self.loss_means[: len(now)]
        usual.copy_(torch.where(usual == 0, now, usual.lerp(now, 0.05)))
        total = divergence
        for (part, share, most), mean in zip(extras, usual[1:], strict=True):
            total = total + (share * usual[0] / mean.abs().clamp_min(1e-12)).clamp_max(most) * part
        return total, divergence

    def _run(self, forward: Network, batch: Batch) -> list[Tensor]:
        # A replayed step cannot use autocast's cache of cast weights.
        device = self.teacher.device.type
        with torch.autocast(device, torch.bfloat16, cache_enabled=False) if self._mixed else nullcontext():
            shown = forward(*(self._laid_out(tensor).clone() for tensor in batch.inputs))
        outputs = (x.float() if x.dtype == torch.bfloat16 else x for x in shown[: self._outputs])
        return [*outputs, *shown[self._outputs :]]

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return (
            tensor.contiguous(memory_format=torch.channels_last) if self._channels_last and tensor.ndim == 4 else tensor
        )


def _large_tables(network: Network, narrowed: Collection[str]) -> list[Tensor]:
    """Embeddings. A batch touches few rows, yet each step would pay for all of them.

    One that is also the output layer has had no repair, so it must be trained if it was cut.
    """
    tensors, reads = network.tensors, network.graph.find_nodes(op="get_attr")
    looked_up = {node.target for node in reads if any(user.target is _LOOK_UP for user in node.users)}
    computed = {node.target for node in reads if any(user.target is not _LOOK_UP for user in node.users)}
    tables = (tensors[name] for name in looked_up - computed.intersection(narrowed))
    return [table for table in tables if table.numel() > _LARGE_TABLE]


def _relative_error(ours: Tensor, theirs: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None and ours.shape[:2] == mask.shape:
        # Zeros on both sides leave the ratio below as it is, and indexing by a mask would wait for the device.
        ours, theirs = (x.where(mask.view(*mask.shape, *[1] * (x.ndim - 2)), 0) for x in (ours, theirs))
    if ours.shape != theirs.shape and (ours.ndim != 4 or ours.shape[:2] != theirs.shape[:2]):
        # The student sees smaller images. Where their pixels are not the last two axes, only the means can be compared.
        pixels = [dim for dim in range(ours.ndim) if ours.shape[dim] != theirs.shape[dim]]
        ours, theirs = ours.mean(pixels), theirs.mean(pixels)
    elif ours.shape != theirs.shape:
        theirs = nn.functional.adaptive_avg_pool2d(theirs, (ours.shape[-2], ours.shape[-1]))
    if ours.ndim == 4 and ours.is_contiguous(memory_format=torch.channels_last):
        # The loss hands back its gradient in the default layout, and kernels are slow on mixed layouts.
        ours, theirs = ours.permute(0, 2, 3, 1), theirs.permute(0, 2, 3, 1)
    return _RelativeError.apply(ours.float().flatten(), theirs.float().flatten())


class _RelativeError(torch.autograd.Function):
    """The squared error over the target's square, in half the passes over memory that `mse_loss` would take."""

    @staticmethod
    def forward(ctx: Any, ours: Tensor, theirs: Tensor) -> Tensor:
        error, size = ours - theirs, theirs.dot(theirs).clamp_min(1e-12 * max(len(theirs), 1))
        ctx.save_for_backward(error, size)
        return error.dot(error) / size

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        error, size = ctx.saved_tensors
        return error * (2 * gradient / size), None


def _choose_features(analysis: Analysis, cut: Candidate) -> list[str]:
    """Residual sums, spread over the depth and ending with the last; in a model without them, the layers' inputs."""
    present, axes = {node.name for node in cut.network.graph.nodes}, analysis.coupling.axes
    sums = [branch.join for branch in find_branches(analysis.network.graph, analysis.coupling)]
    inputs = [consumer.input for consumer in analysis.ledger.consumers[1:] if consumer.input]
    names = [
        name
        for name in dict.fromkeys(sums or inputs)
        if name in present
        and name not in analysis.coupling.weights
        and not any(axis.dynamic and analysis.groups_on(axis) for axis in axes[name])
    ]
    chosen = names[:: -max(1, math.ceil(len(names) / _MOST_FEATURES))]
    return list(dict.fromkeys(chosen + [name for name in _before_choices(analysis.network) if name in present]))


def _before_choices(network: Network) -> list[str]:
    """The real values that integer and boolean outputs are chosen from. No gradient passes an argmax."""
    waiting = [node for node in network.graph.output_node().all_input_nodes if not _is_real(node)]
    seen, found = set(waiting), list[fx.Node]()
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if source not in seen and source.op == "call_function":
                seen.add(source)
                (found if _is_real(source) else waiting).append(source)
    return [node.name for node in found]


def _is_real(node: fx.Node) -> bool:
    return isinstance(info := node.meta.get("info"), TensorInfo) and info.dtype.is_floating_point


def _showing(network: Network, features: list[str]) -> Network:
    graph = network.copy_graph()
    nodes, output = {node.name: node for node in graph.nodes}, graph.output_node()
    output.args = ((*output.args[0], *(nodes[name] for name in features)),)  # type: ignore[misc]
    return Network.build(graph, network.tensors, network.signature, {})


def _for_training(network: Network, train_norms: bool) -> Network:
    """Even with frozen norms it is in training mode, without which cuDNN refuses a recurrent layer's backward pass."""
    graph = network.copy_graph()
    set_training(graph, True, dropout=False, norms=train_norms)
    for node in graph.nodes:
        if "batch_norm" in operator_name(node) and has_argument(node, "momentum"):
            set_argument(node, "momentum", _NORM_MOMENTUM)
    fuse(graph)
    keep_gradient_layouts(graph)
    if train_norms:
        fold_narrow_norms(graph)
    return Network.build(graph, network.tensors, network.signature, {})


def _select(value: Tensor, kept: dict[int, Tensor]) -> Tensor:
    for dim, index in kept.items():
        # Indexing keeps a channels-last layout, which index_select does not.
        value = value[(slice(None),) * dim + (index,)]
    return value
