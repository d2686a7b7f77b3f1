"""What makes a fine-tuning step quicker leaves its result as it was."""

import pytest
import torch
from torch import nn

from pruning.data.batch import Batch
from pruning.graph.network import Network
from pruning.repair.batch_norm import batch_norms
from pruning.structure.analysis import analyse
from pruning.structure.shrink import shrink
from pruning.tasks.classification import Classification
from pruning.training.fusion import fuse
from pruning.training.norms import folded_batch_norm
from pruning.training.precision import rounding_is_harmless
from pruning.training.recipe import GENTLE
from pruning.training.teacher_student import TeacherStudent, _relative_error
from tests.pruning.graph.cutting import export

TASK = Classification(0, False)


def halved(model, x):
    analysis = analyse(export(model.eval(), x))
    kept = {group.name: torch.arange(group.width // 2).numpy() for group in analysis.groups}
    return analysis, shrink(analysis, kept, ())


@pytest.mark.parametrize("channels", [2, 5, 23])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_the_folded_norm_equals_the_stock_one(channels, dtype, tolerance):
    def results(norm):
        torch.manual_seed(0)
        # Columns differ in mean, so that pooling the lanes wrongly would show.
        x = (torch.randn(8, channels, 4, 16) + torch.arange(16) / 4).to(dtype, memory_format=torch.channels_last)
        weight, bias, mean, variance = torch.rand(4, channels).add(0.5).unbind()
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
        y = norm(*leaves, mean, variance, True, 0.1, 1e-5, False)
        name = y.grad_fn.name()
        return name, [y, mean, variance, *torch.autograd.grad(y.mul_(2), leaves, torch.randn(y.shape).to(dtype) + x)]

    (name, ours), (_, stock) = results(folded_batch_norm), results(torch.ops.aten.batch_norm)

    assert "Folded" in name
    for got, expected in zip(ours, stock, strict=True):
        assert (got - expected).float().norm() < tolerance * expected.float().norm()


class Norms(nn.Module):
    """Only the first two norms can be folded: the third's input is used again, and the fourth's weight is large."""

    def __init__(self):
        super().__init__()
        widths = [(3, 8), (8, 8), (8, 8), (8, 8)]
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1, bias=at % 2 == 1) for at, pair in enumerate(widths))
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in widths)
        for norm in self.norms:
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        x = self.norms[0](self.convs[0](x)).relu()
        x = self.norms[1](self.convs[1](x))
        y = self.convs[2](x.relu() + x)
        x = (self.norms[2](y) + y).relu().mean((2, 3), keepdim=True)
        return self.norms[3](self.convs[3](x))


def test_fusing_changes_neither_outputs_nor_gradients():
    torch.manual_seed(0)
    x = torch.randn(4, 3, 8, 8)
    plain = export(Norms().eval(), x).map_tensors(torch.clone)
    fuse(graph := plain.copy_graph())
    fused = Network.build(graph, plain.tensors, plain.signature, {})
    weights = [weight.requires_grad_() for weight in plain.module.parameters()]

    def results(network):
        return [y := network(x)[0], *torch.autograd.grad(y.square().sum(), weights)]

    assert (len(batch_norms(plain)), len(batch_norms(fused))) == (4, 2)
    torch.testing.assert_close(results(fused), results(plain), rtol=1e-4, atol=1e-4)


def test_the_features_loss_and_its_gradient_are_those_of_the_relative_squared_error():
    ours, theirs = torch.randn(2, 4, 3, 5, 5).unbind()
    ours = ours.contiguous(memory_format=torch.channels_last).requires_grad_()
    errors = _relative_error(ours, theirs, None), (ours - theirs).square().mean() / theirs.square().mean()

    torch.testing.assert_close(*([error, *torch.autograd.grad(3 * error, ours)] for error in errors))


def test_gradients_stay_channels_last_behind_a_mean():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 4)

        def forward(self, x):
            return self.head(self.conv(x).mean((2, 3)))

    x, layouts = torch.randn(4, 3, 8, 8), []
    pair = TeacherStudent(*halved(Pooled(), x), TASK, GENTLE, True, False)
    loss, _ = pair.loss(Batch((x,)), pair.run_teacher(Batch((x,))))
    steps = [loss.grad_fn]
    while "Convolution" not in (step := steps.pop()).name():
        steps += [source for source, _ in step.next_functions if source]
    step.register_prehook(lambda given: layouts.append(given[0].is_contiguous(memory_format=torch.channels_last)))
    loss.backward()

    assert layouts == [True]


@pytest.mark.parametrize(("offset", "is_harmless"), [(0, True), (300, False)])
def test_large_logits_rule_out_bfloat16(offset, is_harmless):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(32, 6)
    model[2].bias.data += offset
    analysis, cut = halved(model, x)

    assert rounding_is_harmless(analysis.network, cut.network, TASK, Batch((x,))) == is_harmless


@pytest.mark.parametrize(("rows", "is_trained"), [(100, True), (300_000, False)])
def test_only_small_embeddings_are_trained(rows, is_trained):
    model = nn.Sequential(nn.Embedding(rows, 8), nn.Flatten(), nn.Linear(24, 4))
    tensors = TeacherStudent(*halved(model, torch.randint(100, (4, 3))), TASK, GENTLE, False, False).student.tensors

    assert tensors["0.weight"].requires_grad == is_trained
    assert tensors["2.weight"].requires_grad


def test_a_large_embedding_that_is_also_the_output_layer_is_trained_only_if_it_was_cut():
    model = nn.Sequential(nn.Embedding(150_000, 16), nn.Linear(16, 16), nn.Linear(16, 150_000, bias=False))
    model[2].weight = model[0].weight
    analysis, cut = halved(model, torch.randint(100, (4,)))
    whole = shrink(analysis, {})

    def is_trained(cut):
        return TeacherStudent(analysis, cut, TASK, GENTLE, False, False).student.tensors["0.weight"].requires_grad

    assert is_trained(cut) and not is_trained(whole)
