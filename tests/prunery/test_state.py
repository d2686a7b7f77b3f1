"""State that a model keeps to itself would make its scores depend on the order of the rows."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import prunery
from pruning.archive.reader import read
from pruning.archive.smoke_test import check_runs
from tests.pruning.archive.models import saved


class Delay(nn.Linear):
    def __init__(self, update):
        super().__init__(4, 4)
        self.update = update
        self.register_buffer("tail", torch.zeros(1, 4))

    def forward(self, x):
        joined = x + self.tail
        self.update(self, x)
        return super().forward(joined)


UPDATES = {
    "decays": lambda model, x: model.tail.copy_(0.9 * model.tail + x),
    "is overwritten": lambda model, x: model.tail.copy_(x),
    "is written in part": lambda model, x: model.tail[:, :2].copy_(x[:, :2]),
    "is replaced": lambda model, x: setattr(model, "tail", x.clone()),
    "counts the calls": lambda model, x: model.tail.add_(1),
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_buffer_that_carries_state_is_named(update, tmp_path):
    model, x = nn.Sequential(Delay(UPDATES[update])), torch.randn(1, 4)
    model(x)  # Another call on the example now changes nothing, where the buffer is only overwritten.
    with pytest.raises(prunery.InputError, match=r"(?s)'0\.tail'.*in and out"):
        prunery.export(model, x, tmp_path / "model.pt2")
    with pytest.raises(prunery.InputError, match=r"(?s)'tail'.*in and out"):
        check_runs(read(saved(torch.export.export(model[0], (x,)), tmp_path)))


def test_a_decomposed_export_names_it_too(tmp_path):
    program = torch.export.export(Delay(UPDATES["decays"]), (torch.randn(1, 4),)).run_decompositions({})
    with pytest.raises(prunery.InputError, match="'tail'"):
        read(saved(program, tmp_path))


def test_state_in_a_plain_attribute_is_not_frozen_into_the_export(tmp_path):
    class Remembers(nn.LSTM):
        last = None

        def forward(self, x):
            out, self.last = super().forward(x, self.last)
            return out

    with pytest.raises(prunery.InputError, match="'last'"):
        prunery.export(Remembers(4, 4, batch_first=True), torch.randn(1, 3, 4), tmp_path / "model.pt2")


def test_a_buffer_that_no_output_depends_on_is_no_state(tmp_path):
    class Logs(Delay):
        def forward(self, x):
            self.tail.add_(x.mean(0))
            return nn.Linear.forward(self, x)

    model, x = Logs(None), torch.randn(3, 4)
    check_runs(network := read(prunery.export(model, x, tmp_path / "model.pt2")))
    assert_close(network(x), [model(x)])
