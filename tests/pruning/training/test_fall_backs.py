"""A fine-tune gives up a quick path only for the error that is meant, and says so."""

import pytest
import torch
from torch import nn

from pruning.skips import collecting_skips, noted_skips
from pruning.training.recipe import GENTLE
from pruning.training.teacher_student import TeacherStudent
from tests.pruning.training.test_steps import images, train


class Magnitudes(nn.Module):
    def forward(self, x):
        return torch.view_as_complex(x.float().unflatten(3, (2, 2))).abs().flatten(1)


class FirstChannels(nn.Module):
    def forward(self, x):
        return x.as_strided((x.shape[0], 32), (64, 1))


def ending_in(layer):
    _, data, task = images()
    return lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), layer, nn.Linear(32, 6)),
        data,
        task,
    )


@pytest.fixture
def steps(monkeypatch):
    """Trains as on a processor with bfloat16. Returns the layout, type and rows of the last step, and the notes."""
    monkeypatch.setattr("pruning.training.distil.has_bfloat16", lambda device: True)
    monkeypatch.setattr("pruning.training.distil.rounding_is_harmless", lambda *given: True)
    loss = TeacherStudent.loss

    def run(tmp_path, workload=images, error=None):
        seen, errors = [], [error] * bool(error)

        def failing_once(pair, batch, outputs):
            if errors:
                raise errors.pop()
            seen.append((pair._channels_last, pair._mixed, len(batch.inputs[0])))
            return loss(pair, batch, outputs)

        monkeypatch.setattr(TeacherStudent, "loss", failing_once)
        with collecting_skips():
            assert train(workload, tmp_path, 2, recipe=GENTLE)[1].is_finished
            return seen[-1], noted_skips()

    return run


def test_a_view_that_needs_the_default_layout_costs_only_channels_last(steps, tmp_path):
    last, (note,) = steps(tmp_path, ending_in(Magnitudes()))

    assert last == (False, True, 32)
    assert "without the channels-last layout" in note and "stride 1" in note


def test_a_graph_that_would_silently_compute_something_else_keeps_its_layout(steps, tmp_path):
    assert steps(tmp_path, ending_in(FirstChannels())) == ((False, True, 32), [])


def test_an_operator_without_bfloat16_costs_only_that(steps, tmp_path):
    with pytest.raises(RuntimeError) as refusal:
        torch.ones(2, 2).bfloat16() @ torch.ones(2, 2)
    last, (note,) = steps(tmp_path, error=refusal.value)

    assert last == (True, False, 32) and "without bfloat16" in note


@pytest.mark.parametrize("error", [RuntimeError("DefaultCPUAllocator: can't allocate memory"), MemoryError()])
def test_running_out_of_the_hosts_memory_costs_only_rows(steps, tmp_path, error):
    last, (note,) = steps(tmp_path, error=error)

    assert last == (True, True, 16) and "smaller batches" in note


def test_any_other_error_is_raised(steps, tmp_path):
    with pytest.raises(RuntimeError, match="illegal memory access"):
        steps(tmp_path, error=RuntimeError("CUDA error: an illegal memory access was encountered"))
