"""What a step must do, or not do, to keep a GPU busy. All of it shows on a CPU."""

import gc
import itertools
import threading
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from pruning.data.batch import Batch
from pruning.skips import collecting_skips, noted_skips
from pruning.structure.analysis import analyse
from pruning.structure.shrink import shrink
from pruning.tasks.classification import Classification
from pruning.tasks.language import LanguageModelling
from pruning.training.augment import shift
from pruning.training.batches import read_ahead
from pruning.training.distil import DistilConfig, distil
from pruning.training.norm_statistics import match_statistics
from pruning.training.optimiser import Optimiser, rate_scales
from pruning.training.recipe import GENTLE, TRAINED_NORMS
from pruning.training.step import StepInputs, TrainingStep
from pruning.training.teacher_student import TeacherStudent
from tests.pruning.graph.cutting import export

aten = torch.ops.aten


class Rows:
    """A dataset in memory."""

    lengths = extents = None

    def __init__(self, x, target=None, mask=None):
        self.x, self.target, self.mask = x, target, mask
        self.image_inputs = (0,) * (x.ndim == 4)

    def __len__(self):
        return len(self.x)

    def draw(self, count, seed):
        return np.random.default_rng(seed).permutation(len(self))[:count]

    def batch(self, rows):
        rows = torch.from_numpy(np.asarray(rows))
        return Batch((self.x[rows],), *(None if each is None else each[rows] for each in (self.target, self.mask)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(20, 8), nn.LSTM(8, 16, 2, batch_first=True, dropout=0.5)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 20))

    def forward(self, ids):
        return self.head(self.lstm(self.table(ids))[0])


def images():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1)]
    data = Rows(torch.randn(64, 3, 1, 1).expand(-1, -1, 8, 8).contiguous(), torch.randint(3, (64,)) * 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 6)), data, Classification(0, False, classes=[0, 2, 4])


def texts():
    torch.manual_seed(0)
    data = Rows(torch.randint(20, (64, 6)), mask=torch.arange(6) < torch.randint(2, 7, (64, 1)))
    return Tagger(), data, LanguageModelling(0, 0, 20)


def train(workload, tmp_path, steps=6, **options):
    model, data, task = workload()
    analysis = analyse(export(model.eval(), data.x[:4]))
    cut = shrink(analysis, {group.name: np.arange(group.width // 2) for group in analysis.groups}, ())
    return cut, distil(analysis, cut, DistilConfig(data, task, 32, None, steps, 0, **options), tmp_path / "state")


class Waits(TorchDispatchMode):
    """Counts the operators that make the host wait for a GPU: reading a value, a size that depends on values, and
    building a tensor from Python's."""

    def __init__(self):
        super().__init__()
        self.found = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
            self.found["mask"] += any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func is aten.lift_fresh.default:
            self.found["upload"] += args[0].ndim > 0
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.found[str(func)] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("workload", "recipe"),
    [(images, TRAINED_NORMS.model_copy(update={"labels": 1})), (images, GENTLE), (texts, GENTLE)],
)
def test_a_step_never_waits_for_the_device(workload, recipe, tmp_path, monkeypatch):
    model, data, task = workload()
    # Reading a batch is the host's own work.
    batch = data.batch(range(32))
    monkeypatch.setattr(data, "batch", lambda rows: batch)
    counts = []
    with Waits() as waits:
        train(
            lambda: (model, data, task), tmp_path, 17, recipe=recipe, should_pause=lambda _: counts.append(+waits.found)
        )

    assert counts[-1] - counts[0] == Counter()
    assert counts[0].total() > 0


@pytest.mark.parametrize(
    ("workload", "recipe", "augmentations"),
    [(images, TRAINED_NORMS, ["flip", "shift"]), (images, GENTLE, []), (texts, GENTLE, [])],
)
def test_the_step_runs_on_fake_tensors_which_have_no_values_to_read_back(workload, recipe, augmentations, monkeypatch):
    model, data, task = workload()
    analysis = analyse(export(model.eval(), data.x[:4]))
    cut = shrink(analysis, {group.name: np.arange(group.width // 2) for group in analysis.groups})
    scales, masked = rate_scales(cut.network), list(cut.network.tensors)[:1]
    # They also refuse to mix devices, as a card does.
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        faked = (network.map_tensors(mode.from_tensor) for network in (analysis.network, cut.network))
        pair = TeacherStudent(
            replace(analysis, network=next(faked)), replace(cut, network=next(faked)), task, recipe, True, False
        )
        step = TrainingStep(pair, Optimiser(pair.student, scales), data.image_inputs, augmentations, masked)
        given = StepInputs(data.batch(range(8)).map(torch.clone), torch.rand(8, 3)), torch.full((), 0.1)

        assert isinstance(step(*given), FakeTensor)
        loss = TeacherStudent.loss
        monkeypatch.setattr(TeacherStudent, "loss", lambda *given: [x * x.item() for x in loss(*given)])
        with pytest.raises(DataDependentOutputException):
            step(*given)


def test_a_shift_takes_each_image_from_a_place_of_its_own():
    x, draws = torch.randn(3, 2, 16, 8), torch.tensor([[0, 0.5, 0.5], [0, 0, 0.99], [0, 0.99, 0.5]])
    still, down_left, up = shift(x, draws)

    assert still.equal(x[0]) and down_left[:, 1:, :-1].equal(x[1, :, :-1, 1:]) and up[:, :-1].equal(x[2, :, 1:])


def test_trained_norms_keep_up_whatever_their_momentum_and_are_frozen_for_the_last_steps(tmp_path, monkeypatch):
    model, data, task = images()
    model[1].momentum, seen, loss = 0.0, [], TeacherStudent.loss

    def watched(pair, *given):
        seen.append([pair.student.tensors[name].clone() for name in ("1.running_mean", "1.weight")])
        return loss(pair, *given)

    monkeypatch.setattr(TeacherStudent, "loss", watched)
    train(lambda: (model, data, task), tmp_path, 20, recipe=TRAINED_NORMS)
    moved = [[not torch.equal(*pair) for pair in zip(*steps, strict=True)] for steps in itertools.pairwise(seen)]

    assert moved == [[True, True]] * 16 + [[False, True]] * 3


def test_a_deep_model_has_few_optimiser_groups():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(60)))
    for depth, layer in enumerate(model):
        layer.weight.data *= 1.5 ** (depth - 30)
    network = export(model, torch.randn(2, 8))

    assert len(Optimiser(network, rate_scales(network)).groups) <= 11


def test_a_step_whose_gradient_is_not_finite_changes_nothing_and_is_reported(tmp_path, monkeypatch):
    loss = TeacherStudent.loss
    monkeypatch.setattr(TeacherStudent, "loss", lambda *given: [part * torch.inf for part in loss(*given)])
    with collecting_skips():
        (cut, progress), (untrained, _) = (train(images, tmp_path, steps, recipe=GENTLE) for steps in (6, 1))
        skips = noted_skips()

    assert all(torch.equal(tensor, untrained.network.tensors[name]) for name, tensor in cut.network.tensors.items())
    assert progress.curve == [] and "not finite" in skips[0]


def test_recurrent_layers_train_in_training_mode_without_dropout(tmp_path, monkeypatch):
    students, loss = [], TeacherStudent.loss
    monkeypatch.setattr(TeacherStudent, "loss", lambda self, *given: students.append(self) or loss(self, *given))
    cut, _ = train(texts, tmp_path, 1, recipe=GENTLE)
    (training,), (delivered,) = (
        [node.args[5:7] for node in network.graph.nodes if node.target is aten.lstm.input]
        for network in (students[0].student, cut.network)
    )

    assert training == (0.0, True) and delivered[1] is False


def test_the_failed_student_is_gone_before_a_smaller_batch_is_tried(tmp_path, monkeypatch):
    students, loss = [], TeacherStudent.loss

    def cramped(self, batch, teacher_outputs):
        assert all(student() in (None, self.student.module) for student in students)
        students.append(weakref.ref(self.student.module))
        if len(batch.inputs[0]) > 8:
            raise torch.OutOfMemoryError
        return loss(self, batch, teacher_outputs)

    monkeypatch.setattr(TeacherStudent, "loss", cramped)
    gc.disable()
    try:
        assert train(images, tmp_path, recipe=GENTLE)[1].is_finished
    finally:
        gc.enable()
    assert len(students) == 2 + 6


def test_batches_are_read_ahead_and_come_in_order():
    third_is_read = threading.Event()

    def read(position):
        # The first can only end once a later one has been read beside it.
        assert position or third_is_read.wait(30)
        if position == 2:
            third_is_read.set()
        return -position

    assert list(read_ahead(read, range(9), 3)) == [(position, -position) for position in range(9)]


def test_norms_that_are_about_to_train_give_the_same_outputs_in_both_modes():
    model, data, _ = images()
    model[1].running_mean += 2
    model[1].running_var *= 9
    network = export(model.eval(), data.x[:4])
    before = network(data.x)[0].detach()
    match_statistics(network, [Batch((data.x,))])
    model.load_state_dict(network.tensors)

    assert torch.allclose(model.eval()(data.x), before, atol=1e-4)
    assert torch.allclose(model.train()(data.x), before, atol=1e-4)


def test_a_large_student_trains_in_place_and_resumes_to_the_same_weights(tmp_path, monkeypatch):
    expected = train(texts, tmp_path, 12, recipe=GENTLE)[0].network.tensors
    monkeypatch.setattr("pruning.training.teacher_student._MOST_PARAMS_AVERAGED", 0)
    done = train(texts, tmp_path, 12, recipe=GENTLE, should_pause=lambda seconds: True)[1]
    assert not any(key.startswith("weight:") for key in load_file(tmp_path / "state"))
    resumed = train(texts, tmp_path, 12, recipe=GENTLE, steps_done=done.steps, resume=tmp_path / "state")[0]

    assert 0 < done.steps < 12
    torch.testing.assert_close(resumed.network.tensors, expected)
