"""A layer as a pair of thinner ones."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunery
from pruning.archive.reader import read
from pruning.checkpoint import write_checkpoint
from pruning.cutter import open_cutter
from pruning.data.batch import Batch
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.ranking.gradients import covariance_of, gradient_covariances
from pruning.repair.calibration import Calibration
from pruning.repair.low_rank import decompose
from pruning.skips import collecting_skips, noted_skips
from pruning.tasks.classification import Classification
from search.planning.allocation import Allocator
from search.space import Effort, Space
from tests.pruning.graph.cutting import export

LAYERS = {
    "3 x 3": lambda: nn.Conv2d(16, 24, 3, padding=1),
    "strided and dilated": lambda: nn.Conv2d(16, 24, 3, stride=2, padding=(2, 1), dilation=(2, 1), bias=False),
    "not square": lambda: nn.Conv2d(16, 24, (3, 5), stride=(1, 2), padding=(0, 2)),
    "same": lambda: nn.Conv2d(16, 24, 3, padding="same"),
    "reflected": lambda: nn.Conv2d(16, 24, 3, padding=1, padding_mode="reflect"),
    "strided 1 x 1": lambda: nn.Conv2d(16, 24, 1, stride=2),
    "one column": lambda: nn.Conv2d(16, 24, (3, 1), stride=2, padding=1),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16 * 144, 24), nn.Unflatten(1, (24, 1, 1))),
}


def opened(name, folder):
    torch.manual_seed(0)
    head = nn.BatchNorm2d(24), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 3)
    model, x = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), LAYERS[name](), *head).eval(), torch.randn(256, 3, 12, 12)
    network = read(prunery.export(model, (x[:2],), folder / "dense.pt2"))
    cutter = open_cutter(network, [x[:1]], CutOptions(factorise=True, criterion="l2"))
    (choice,) = (choice for choice in cutter.choices() if choice.modifier == "factorise")
    return model, x, cutter, choice, Calibration(cutter.analysis, [Batch((part,)) for part in x.split(64)], 0)


@torch.no_grad()
@pytest.mark.parametrize("name", LAYERS)
def test_at_full_rank_the_pair_equals_the_layer(name, tmp_path, monkeypatch):
    model, x, cutter, choice, calibration = opened(name, tmp_path)
    for module in ("modifiers.factorise", "repair.refit"):
        monkeypatch.setattr(f"pruning.{module}.refit_site", lambda *_: True)
    pair = cutter.cut(Plan(choices={"factorise": {choice.name: choice.options[-1]}}), calibration).network

    assert f"{choice.name}.first.weight" in pair.tensors
    torch.testing.assert_close(pair(x)[0], model(x), atol=1e-4, rtol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("name", LAYERS)
def test_a_narrowed_pair_costs_what_was_counted_and_goes_back_into_the_module(name, tmp_path):
    model, x, cutter, choice, calibration = opened(name, tmp_path)
    cutter.rank_by_weights()
    plan = cutter.widths.uniform(0.25).with_choices("factorise", {choice.name: choice.options[0]})
    write_checkpoint(cut := cutter.cut(plan, calibration), cutter.analysis.network, tmp_path / "result")
    resized = prunery.apply_recipe(copy.deepcopy(model), tmp_path / "result")
    with FlopCounterMode(display=False) as counter:
        resized(x[:1])

    assert cutter.costs.count("macs", plan) == counter.get_total_flops() / 2
    assert cutter.costs.count("params", plan) == sum(weight.numel() for weight in resized.parameters())
    assert (cut.network(x)[0] - model(x)).norm() < (cutter.cut(plan).network(x)[0] - model(x)).norm()
    torch.testing.assert_close(copy.deepcopy(resized)(x), cut.network(x)[0])


@torch.no_grad()
def test_the_layers_after_a_pair_make_up_for_it(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 3)).eval(), torch.randn(4096, 32)
    cutter = open_cutter(read(prunery.export(model, (x[:2],), tmp_path / "d.pt2")), [x[:1]], CutOptions(factorise=True))
    cut = cutter.cut(Plan(choices={"factorise": {"0": 16}}), Calibration(cutter.analysis, [Batch((x,))], 0)).network
    error = (cut(x)[0] - model(x)).norm()
    cut.tensors["2.weight"].copy_(model[2].weight)

    assert error < 0.99 * (cut(x)[0] - model(x)).norm()


def test_the_one_rank_that_is_kept_is_the_one_that_the_outputs_depend_on():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 2, bias=False)), torch.randn(512, 8)
    model[0].weight.data = torch.tensor([9.0] * 7 + [1]).diag()
    model[1].weight.data = torch.tensor([[0.0] * 7 + [3], [0] * 8])
    network = export(model, x[:2])
    first = next(node.name for node in network.graph.nodes if node.op == "call_function")
    packed = gradient_covariances(network, Classification(0, False), [Batch((x,))], {first: -1}, 0)[first]
    matrix, every = model[0].weight.detach()[:, None], torch.ones(8, dtype=torch.bool)
    weighted, plain = (
        decompose(matrix, x, given).first[0].abs() for given in (covariance_of(packed, every), torch.eye(8))
    )

    assert weighted.argmax() == 7 != plain.argmax()


class SpellsOutItsWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(32, 64), nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.inner(x).relu().reshape(-1, 64))


@torch.no_grad()
def test_a_layer_whose_width_the_code_spells_out_is_factorised_under_keep_code(tmp_path):
    model, x = SpellsOutItsWidth().eval(), torch.randn(64, 32)
    network = read(prunery.export(model, (x[:2],), tmp_path / "dense.pt2"))
    cutter = open_cutter(network, [x[:1]], CutOptions(factorise=True, keep_code=True))
    cut = cutter.cut(cutter.smallest("macs"), Calibration(cutter.analysis, [Batch((x,))], 0))
    write_checkpoint(cut, network, tmp_path / "result")

    assert cut.network.count_parameters() < network.count_parameters() / 3
    torch.testing.assert_close(prunery.apply_recipe(model, tmp_path / "result")(x), cut.network(x)[0])


@pytest.mark.parametrize("other", [{"stock": True}, {"sparsity": "unstructured"}])
def test_options_that_keep_the_models_class_exclude_it(other):
    with pytest.raises(ValueError, match="actoris"):
        CutOptions(factorise=True, **other)


@torch.no_grad()
def test_weights_that_an_attention_applies_itself_are_factorised_and_go_back_as_one_matrix(tmp_path):
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval(), torch.randn(32, 6, 64)
    network = read(prunery.export(model, (x[:2],), tmp_path / "dense.pt2"))
    cutter = open_cutter(network, [x[:1]], CutOptions(factorise=True, keep_code=True))
    ranks = {choice.name: choice.options[1] for choice in cutter.choices() if choice.modifier == "factorise"}
    cut = cutter.cut(Plan(choices={"factorise": ranks}), Calibration(cutter.analysis, [Batch((x,))], 0))
    write_checkpoint(cut, network, tmp_path)

    reloaded = prunery.apply_recipe(model, tmp_path)

    assert set(cut.recipe["low_rank"]) == {"self_attn.in_proj_weight", "self_attn.out_proj.weight"}
    assert torch.linalg.matrix_rank(reloaded.self_attn.out_proj.weight) == min(cut.recipe["low_rank"].values())
    # With gradients off, torch takes a fused path that reads each layer's weights without calling it.
    torch.testing.assert_close(reloaded(x), cut.network(x)[0], atol=1e-4, rtol=1e-3)


def test_no_pair_is_planned_that_costs_more_than_its_narrowed_layer(tmp_path):
    layers = nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)
    network = read(prunery.export(nn.Sequential(*layers), (x := torch.randn(2, 128),), tmp_path / "dense.pt2"))
    cutter, random = open_cutter(network, [x[:1]], CutOptions(factorise=True)), np.random.default_rng(0)
    effort = Effort(calibration=1, probe=1, validation=1, test=1, scoring_batch=1, training_batch=1, steps=1)
    space = Space(choices=cutter.choices(), costs=cutter.costs, cost="macs", effort=effort)
    for choice in space.choices:
        choice.harm[:] = ((1 - np.array(choice.options) / choice.options[-1]) ** 3).tolist()
    share, dense = space.costs.share("macs"), space.costs.encode(Plan())

    for budget in np.linspace(0.05, 0.5, 30):
        values = Allocator(space, share, share, {}).allocate(budget, np.exp(random.normal(0, 2, len(dense))))[1]
        undone = np.where(np.eye(len(dense)), dense, values)[values != dense]
        assert (share(undone) > share(values)).all()


def test_a_pair_that_cannot_be_fitted_is_reported(tmp_path):
    _, x, cutter, choice, _ = opened("3 x 3", tmp_path)
    x[0, 0, 5, 5] = torch.inf
    with collecting_skips():
        cutter.cut(Plan(choices={"factorise": {choice.name: 8}}), Calibration(cutter.analysis, [Batch((x[:8],))], 0))

        assert f"not finite: '{choice.name}'" in " ".join(noted_skips())
