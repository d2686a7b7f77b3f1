"""A compiled student learns what the plain one would, and is built once. These use the machine's C++ compiler."""

import itertools

import numpy as np
import pytest
import torch

from pruning.graph.analysis import analyse
from pruning.graph.shrink import shrink
from pruning.skips import collecting_skips, noted_skips
from pruning.training import compiling
from pruning.training.recipe import TRAINED_NORMS
from pruning.training.teacher_student import TeacherStudent
from tests.pruning.graph.cutting import export
from tests.pruning.training.test_steps import images

DAY = 86_400


@pytest.fixture
def builds(monkeypatch):
    """The graphs that were compiled. A model this small gains no time, so the clock is told that it does.

    A student is only compiled where the processor has bfloat16. Here it computes in float32, which all of them have.
    """
    found, real, times, run = [], compiling._taking_tensors, itertools.count(1), TeacherStudent._run
    in_float32 = torch.autocast("cpu", enabled=False)
    monkeypatch.setattr(TeacherStudent, "_run", lambda pair, forward, batch: run(pair, in_float32(forward), batch))
    monkeypatch.setattr(compiling, "_latest", {})
    monkeypatch.setattr(compiling, "_taking_tensors", lambda network: found.append(network) or real(network))
    monkeypatch.setattr(compiling.timeit, "timeit", lambda step, number: next(times))
    return found


def pair(seconds=None):
    model, data, task = images()
    analysis = analyse(export(model.eval(), data.x[:4]))
    cut = shrink(analysis, {group.name: np.arange(group.width // 2) for group in analysis.groups}, ())
    models = TeacherStudent(analysis, cut, task, TRAINED_NORMS, True, True)
    if seconds is not None:
        models.compile_student(data.batch(range(32)), seconds)
    return models, data


def step(models, data, rows=32):
    """The loss, the gradients and the norms' statistics, and whether compiled code made them."""
    batch = data.batch(range(rows))
    loss, _ = models.loss(batch, models.run_teacher(batch))
    sources, names = [loss.grad_fn], []
    while sources:
        names.append((source := sources.pop()).name())
        sources += [earlier for earlier, _ in source.next_functions if earlier]
    loss.backward()
    tensors = [x.grad if x.requires_grad else x for x in models.student.tensors.values() if x.is_floating_point()]
    return "CompiledFunctionBackward" in names, torch.cat([x.flatten() for x in tensors]), loss.detach()


def test_one_build_serves_every_slice_and_steps_as_the_plain_student_does(builds):
    with collecting_skips():
        plain, first, later = (step(*pair(seconds)) for seconds in (None, DAY, 0))
        assert noted_skips() == []

    assert [plain[0], first[0], later[0]] == [False, True, True] and len(builds) == 1
    for ours, expected in zip(later[1:], plain[1:], strict=True):
        assert (ours - expected).norm() < 0.001 * expected.norm()
    models, data = pair(0)
    assert not step(models, data, rows=7)[0]
    models.freeze_norms()
    assert not step(models, data)[0]


def test_a_build_that_is_no_quicker_is_not_used(builds, monkeypatch):
    monkeypatch.setattr(compiling.timeit, "timeit", lambda step, number: 1)

    assert not step(*pair(DAY))[0] and len(builds) == 1


def test_nothing_is_built_for_a_short_fine_tune_or_without_a_compiler(builds, monkeypatch):
    pair(60)
    monkeypatch.setenv("CXX", "no-such-compiler")

    assert not step(*pair(DAY))[0] and not builds


def test_a_build_that_fails_is_reported_and_training_goes_on(builds):
    with collecting_skips(), torch._inductor.config.patch({"cpp.cxx": ("false",), "force_disable_caches": True}):
        is_compiled, _, loss = step(*pair(DAY))

        assert not is_compiled and loss.isfinite()
        assert noted_skips()[0].startswith("Fine-tuning ran uncompiled, since compiling failed")
