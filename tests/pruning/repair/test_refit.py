"""Where some units only repeat others, ranking finds them and the refit makes removing them free."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pruning.cutter import Cutter
from pruning.data.batch import Batch
from pruning.graph.stepping import Stepper
from pruning.modifiers.base import Subject
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.ranking.criteria import CRITERIA
from pruning.ranking.grams import measure_grams
from pruning.repair.batch_norm import recalibrate
from pruning.repair.calibration import Calibration
from pruning.repair.refit import _Fit
from pruning.skips import collecting_skips, noted_skips
from pruning.structure.analysis import analyse
from tests.pruning.graph.cutting import export


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 5)), nn.Parameter(torch.randn(5))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


MODELS = {
    "linear": lambda: (nn.Linear(12, 8), nn.Linear(8, 5), (12,)),
    "addmm": lambda: (nn.Linear(12, 8), Transposed(), (12,)),
    "strided": lambda: (nn.Conv2d(3, 8, 3), nn.Conv2d(8, 5, 3, 2, (1, 2), dilation=(1, 2)), (3, 9, 9)),
    "same": lambda: (nn.Conv1d(6, 8, 3), nn.Conv1d(8, 5, 4, padding="same"), (6, 12)),
    "normed": lambda: (nn.Conv2d(3, 8, 3), nn.Sequential(nn.Conv2d(8, 5, 1, bias=False), nn.BatchNorm2d(5)), (3, 6, 6)),
}


@torch.no_grad()
def doubled(name):
    """Units 4 to 7 are multiples of units 0 to 3."""
    torch.manual_seed(0)
    first, last, shape = MODELS[name]()
    first.weight[4:], first.bias[4:] = 2 * first.weight[:4], 2 * first.bias[:4]
    x = torch.randn(512, *shape)
    analysis = analyse(export(nn.Sequential(first, nn.ReLU(), last), x[:2]))
    return analysis, Calibration(analysis, [Batch((part,)) for part in x.chunk(2)], 0), torch.randn(64, *shape)


@torch.no_grad()
def error(outputs, analysis, x):
    (dense,) = analysis.network(x)
    return float((outputs[0] - dense).square().mean() / dense.var())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_repeated_units_go_first_and_cost_nothing(name):
    analysis, calibration, x = doubled(name)
    cutter, grams = Cutter(Subject(analysis, CutOptions())), measure_grams(calibration)
    (dimension,) = cutter.widths.dimensions
    cutter.widths.rank(dimension, grams)
    cut = cutter.cut(Plan(choices={"narrow": {"0": 4}}))

    assert sorted(cut.indices["0.weight"][0] % 4) == [0, 1, 2, 3]
    assert error(cut.network(x), analysis, x) > 0.02
    assert error(cutter.cut(Plan(choices={"narrow": {"0": 4}}), calibration).network(x), analysis, x) < 1e-3
    prober = SimpleNamespace(calibration=calibration, grams=grams, stepper=lambda network: Stepper(network, [[x]]))
    assert error(cutter.widths.probed_outputs(dimension, 4, prober)[0], analysis, x) < 1e-3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_a_layer_too_wide_for_one_fit_is_repaired_in_blocks(name, monkeypatch):
    analysis, calibration, x = doubled(name)
    cutter, plan = Cutter(Subject(analysis, CutOptions())), Plan(choices={"narrow": {"0": 4}})
    cutter.widths.rank(cutter.widths.dimensions[0], measure_grams(calibration))
    monkeypatch.setattr("pruning.repair.refit._WIDEST", 3)
    monkeypatch.setattr("pruning.repair.refit._BLOCK", 3)
    cut = cutter.cut(plan, calibration)

    assert error(cut.network(x), analysis, x) < 1e-3


@torch.no_grad()
def test_a_convolution_with_nine_thousand_columns_is_repaired():
    torch.manual_seed(0)
    first, last, x = nn.Conv2d(2, 1000, 1), nn.Conv2d(1000, 4, 3), torch.randn(80, 2, 10, 10)
    analysis = analyse(export(nn.Sequential(first, nn.ReLU(), last), x[:2]))
    cutter, plan = Cutter(Subject(analysis, CutOptions(criterion="l2"))), Plan(choices={"narrow": {"0": 920}})
    cutter.rank_by_weights()
    cut = cutter.cut(plan)
    before = error(cut.network(x[16:]), analysis, x[16:])
    cut = cutter.cut(plan, Calibration(analysis, [Batch((x[:16],))], 0))

    assert error(cut.network(x[16:]), analysis, x[16:]) < before / 10


@torch.no_grad()
def test_a_bias_of_minus_infinity_does_not_stop_the_repair():
    analysis, calibration, x = doubled("linear")
    analysis.network.tensors["2.bias"][0] = -torch.inf
    cutter, plan = Cutter(Subject(analysis, CutOptions())), Plan(choices={"narrow": {"0": 4}})
    cutter.widths.rank(cutter.widths.dimensions[0], measure_grams(calibration))
    cut = cutter.cut(plan, calibration)

    torch.testing.assert_close(cut.network(x), analysis.network(x), atol=0.03, rtol=0)


def test_a_layer_that_cannot_be_repaired_is_named():
    x = torch.randn(16, 3, 6, 6)
    analysis = analyse(export(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 2, 2)), x[:2]))
    cutter, plan = Cutter(Subject(analysis, CutOptions())), Plan(choices={"narrow": {"0": 4}})
    cutter.rank_by_weights()
    with collecting_skips():
        cutter.cut(plan, Calibration(analysis, [Batch((x,))], 0))
        (warning,) = noted_skips()

    assert "not repaired" in warning and warning.endswith("'2'.")


def test_a_sparse_refit_beats_zeroing_the_smallest_weights():
    analysis, calibration, x = doubled("strided")
    cutter = Cutter(Subject(analysis, CutOptions(sparsity="unstructured")))
    widths = {"0": cutter.widths.dimensions[0].width, "2": cutter.widths.dimensions[1].width // 2}
    refitted, plain = (cutter.cut(Plan(choices={"zero": widths}), given) for given in (calibration, None))

    assert refitted.network.tensors["2.weight"].count_nonzero() == widths["2"]
    assert error(refitted.network(x), analysis, x) < error(plain.network(x), analysis, x) / 2


@pytest.mark.parametrize(("criterion", "first"), [("l1", 1), ("l2", 0), ("fpgm", 0)])
@torch.no_grad()
def test_magnitude_criteria_differ_as_they_should(criterion, first):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 2))
    model[0].weight.copy_(torch.tensor([[1.0, 1, 1, 1], [3, 0, 0, 0], [0, 9, 0, 0], [0, 0, 0, 9]]))
    model[2].weight.fill_(1)
    analysis = analyse(export(model, torch.randn(2, 4)))

    assert CRITERIA[criterion](analysis, analysis.groups[0], {}).order[0] == first


def test_recalibration_sets_the_statistics_of_the_data():
    x = 3 * torch.randn(200, 4) + 5
    network = export(nn.Sequential(nn.BatchNorm1d(4)), x[:2])
    recalibrate(network, [Batch((part,)) for part in x.chunk(3)])

    torch.testing.assert_close(network.tensors["0.running_mean"], x.mean(0))
    torch.testing.assert_close(network.tensors["0.running_var"], x.var(0, correction=0), rtol=1e-3, atol=0)


def test_with_little_room_a_repair_gives_the_same_weights_and_what_follows_the_last_layer_is_not_run(monkeypatch):
    x = torch.randn(512, 4)
    layers = nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4), nn.Softmax(1)
    cutter = Cutter(Subject(analyse(export(nn.Sequential(*layers), x[:2])), CutOptions(criterion="l2")))
    cutter.rank_by_weights()
    plan = cutter.widths.uniform(0.5)
    unrepaired, (last,) = cutter.cut(plan), cutter.analysis.network.graph.output_node().all_input_nodes

    def never(*_):
        pytest.fail("The last call was run.")

    def repaired():
        cut = cutter.cut(plan, calibration := Calibration(cutter.analysis, [Batch((x,))], 0))
        return cut, next(calibration.targets())[1] is next(calibration.targets())[1]

    last.target = never
    kept, has_kept_targets = repaired()
    monkeypatch.setattr("pruning.repair.calibration._STORED_VALUES", 20_000)
    streamed, has_kept_too_many = repaired()

    assert has_kept_targets and not has_kept_too_many
    torch.testing.assert_close(streamed.network.tensors, kept.network.tensors, rtol=0, atol=0)
    assert not kept.network.tensors["4.weight"].equal(unrepaired.network.tensors["4.weight"])


def test_a_layer_whose_inputs_are_constant_but_for_rounding_keeps_small_weights():
    torch.manual_seed(0)
    inputs, targets, start = 2 + 2e-7 * torch.randn(1, 200, 4), torch.randn(200, 3), torch.ones(1, 3, 4)
    matrix, shift = _Fit(inputs.clone(), start, True, 4).solve(targets)

    assert matrix.abs().max() < 3
    assert torch.allclose(inputs[0] @ matrix[0].T + shift, targets.mean(0), atol=1e-4)
