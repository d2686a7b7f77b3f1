"""A job's view of a model, worked out from the upload's summary, held against the engine's own."""

import pytest
import torch
from torch import nn

import prunery
from pruning.archive.reader import read
from pruning.cutter import open_cutter
from pruning.options import CutOptions
from search.steps.offline import inspect_model
from service.reporting.model_view import job_view

SAMPLE = (torch.randn(2, 4),)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        self.block = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt2"
    prunery.export(Residual(), SAMPLE, path)
    return path


@pytest.mark.parametrize(
    "cuts",
    [{"keep": ["stem"]}, {"keep": ["block"]}, {"max_ratio": {"block.?": 0.5}}, {"keep_operators": ["Linear"]}],
    ids=str,
)
def test_limits_lock_what_the_engine_will_lock(cuts, path):
    def outline(model):
        locks = sorted((lock.layer, lock.width, lock.reason) for lock in model.locks)
        return [part.name for part in model.groups + model.branches], [layer.groups for layer in model.layers], locks

    options, uploaded = CutOptions(**cuts), inspect_model(path, CutOptions())
    assert outline(job_view(uploaded, options, None)) == outline(inspect_model(path, options)) != outline(uploaded)


def test_an_unstructured_job_has_the_groups_that_the_engine_will_thin(path):
    options = CutOptions(sparsity="unstructured", keep=["block.0"])
    view = job_view(inspect_model(path, CutOptions()), options, None)
    dimensions = open_cutter(read(path), SAMPLE, options).widths.dimensions
    assert [(group.name, group.width) for group in view.groups] == [(each.name, each.width) for each in dimensions]
