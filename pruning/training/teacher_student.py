"""The dense model and a cut one, wired to show their inner features side by side."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from prunery._modes import set_training
from pruning.data.batch import Batch
from pruning.graph.analysis import Analysis
from pruning.graph.branches import find_branches
from pruning.graph.ledger import Ids
from pruning.graph.network import Network
from pruning.graph.shrink import Cut
from pruning.tasks.base import Task
from pruning.training.layout import keep_gradient_layouts
from pruning.training.norms import fold_narrow_norms

_MOST_FEATURES = 9
_FEATURES_TO_OUTPUTS, _LABELS_TO_OUTPUTS = 3.0, 1.0
"""How much each counts beside the outputs' divergence. Labels buy accuracy with likeness to the dense model."""
_MOST_LABEL_WEIGHT = 16.0
"""Once the training rows are learnt their loss nears zero, and the few that are left must not take over."""
_LOOK_UP, _LARGE_TABLE = torch.ops.aten.embedding.default, 2**20


class TeacherStudent:
    """The student is a copy of the cut network, so that a failed attempt leaves that as it was."""

    def __init__(
        self, analysis: Analysis, cut: Cut, task: Task, train_norms: bool, channels_last: bool, mixed: bool
    ) -> None:
        self._mixed = mixed
        # A gentle fine-tune has too few steps to match the teacher everywhere, so labels show it where that matters.
        self._uses_labels = task.always_uses_labels or not train_norms
        self._task, self._outputs, self._channels_last = task, len(cut.network.signature.outputs), channels_last
        self.loss_means: Tensor | None = None
        """The running mean of each part of the loss."""
        features = _choose_features(analysis, cut)
        self._kept = [cut.kept(analysis.coupling.axes[name]) for name in features]
        self.teacher = _showing(analysis.network, features, False).map_tensors(self._laid_out)
        self.student = _showing(cut.network, features, train_norms).map_tensors(lambda x: self._laid_out(x).clone())
        for tensor in self.student.tensors.values():
            tensor.requires_grad_(isinstance(tensor, nn.Parameter) and tensor.is_floating_point())
        for table in _large_tables(self.student):
            table.requires_grad_(False)

    @torch.no_grad()
    def run_teacher(self, batch: Batch) -> list[Tensor]:
        shown = self._run(self.teacher, batch)
        features = [x.bfloat16() if self._mixed else x for x in shown[self._outputs :]]
        return [*shown[: self._outputs], *map(_select, features, self._kept)]

    def loss(self, batch: Batch, teacher_outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """What to minimise, and the part of it that is the outputs' divergence."""
        shown, count = self._run(self.student, batch), self._outputs
        divergence = self._task.divergence(shown[:count], teacher_outputs[:count], batch)
        extras = []
        if self._kept:
            pairs = zip(shown[count:], teacher_outputs[count:], strict=True)
            errors = [_relative_error(ours, theirs, batch.mask) for ours, theirs in pairs]
            extras.append((torch.stack(errors).mean(), _FEATURES_TO_OUTPUTS, math.inf))
        if self._uses_labels and (label_loss := self._task.label_loss(shown[:count], batch)) is not None:
            extras.append((label_loss, _LABELS_TO_OUTPUTS, _MOST_LABEL_WEIGHT))
        # Tasks measure divergence on scales of their own, so the parts are balanced by their running means.
        now = torch.stack([part.detach().float() for part in (divergence, *(part for part, _, _ in extras))])
        now = now.nan_to_num(0, 0, 0)
        self.loss_means = usual = now if self.loss_means is None else self.loss_means.lerp(now, 0.05)
        total = divergence
        for (part, share, most), mean in zip(extras, usual[1:], strict=True):
            total = total + (share * usual[0] / mean.abs().clamp_min(1e-12)).clamp_max(most) * part
        return total, divergence

    def _run(self, network: Network, batch: Batch) -> list[Tensor]:
        with torch.autocast(network.device.type, torch.bfloat16) if self._mixed else nullcontext():
            shown = network(*(self._laid_out(tensor).clone() for tensor in batch.inputs))
        outputs = (x.float() if x.dtype == torch.bfloat16 else x for x in shown[: self._outputs])
        return [*outputs, *shown[self._outputs :]]

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return (
            tensor.contiguous(memory_format=torch.channels_last) if self._channels_last and tensor.ndim == 4 else tensor
        )


def _large_tables(network: Network) -> list[Tensor]:
    """Embeddings that are only looked up. A batch touches few rows, yet each step would pay for all of them."""
    tensors, reads = network.tensors, network.graph.find_nodes(op="get_attr")
    computed = {node.target for node in reads if any(user.target is not _LOOK_UP for user in node.users)}
    tables = (tensors[node.target] for node in reads if node.target not in computed)
    return [table for table in tables if table.numel() > _LARGE_TABLE]


def _relative_error(ours: Tensor, theirs: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None and ours.shape[:2] == mask.shape:
        ours, theirs = ours[mask], theirs[mask]
    if ours.shape != theirs.shape and (ours.ndim != 4 or ours.shape[:2] != theirs.shape[:2]):
        # The student sees smaller images. Where their pixels are not the last two axes, only the means can be compared.
        pixels = [dim for dim in range(ours.ndim) if ours.shape[dim] != theirs.shape[dim]]
        ours, theirs = ours.mean(pixels), theirs.mean(pixels)
    elif ours.shape != theirs.shape:
        theirs = nn.functional.adaptive_avg_pool2d(theirs, (ours.shape[-2], ours.shape[-1]))
    if ours.ndim == 4 and ours.is_contiguous(memory_format=torch.channels_last):
        # The loss hands back its gradient in the default layout, and kernels are slow on mixed layouts.
        ours, theirs = ours.permute(0, 2, 3, 1), theirs.permute(0, 2, 3, 1)
    ours, theirs = ours.float(), theirs.float()
    return nn.functional.mse_loss(ours, theirs) / theirs.square().mean().clamp_min(1e-12)


def _choose_features(analysis: Analysis, cut: Cut) -> list[str]:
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
    return names[:: -max(1, math.ceil(len(names) / _MOST_FEATURES))]


def _showing(network: Network, features: list[str], train_norms: bool) -> Network:
    graph = network.copy_graph()
    nodes, output = {node.name: node for node in graph.nodes}, graph.output_node()
    output.args = ((*output.args[0], *(nodes[name] for name in features)),)  # type: ignore[misc]
    keep_gradient_layouts(graph)
    if train_norms:
        set_training(graph, True, dropout=False)
        fold_narrow_norms(graph)
    return Network.build(graph, network.tensors, network.signature, {})


def _select(value: Tensor, kept: dict[int, Ids]) -> Tensor:
    for dim, index in kept.items():
        # Indexing keeps a channels-last layout, which index_select does not.
        value = value[(slice(None),) * dim + (torch.as_tensor(index, device=value.device),)]
    return value
