"""A runtime is one class in one file."""

import pytest
import torch

import pruning.runtimes
from tests.nets import digits

FILE = """
from functools import partial

from pruning.runtimes.base import Artifact, Runtime


class Script(Runtime):
    name = "torchscript"
    shipped = "model.ts"

    def build(self, source, folder):
        import torch

        torch.jit.trace(source.network.module, tuple(source.inputs), strict=False).save(folder / self.shipped)

    def load(self, folder, signature):
        import torch

        module = torch.jit.load(folder / self.shipped)
        return Artifact(lambda inputs: partial(module, *inputs))
"""


@pytest.fixture
def added(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(FILE)
    monkeypatch.setattr(pruning.runtimes, "__path__", [*pruning.runtimes.__path__, str(tmp_path)])
    pruning.runtimes.runtimes.cache_clear()
    yield
    pruning.runtimes.runtimes.cache_clear()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_job_runs_on_a_runtime_that_one_new_file_adds(added, start):
    job = start(goal={"macs": 0.5}, budget={"trials": 2}, latency={"runtime": "torchscript"}, fine_tune=False)
    report = job.verify(job.search())
    shipped, x = torch.jit.load(job.best / "model.ts"), torch.from_numpy(digits()[0][:9])

    assert report.goal_met
    assert sum(tensor.numel() for tensor in shipped.parameters()) == report.pruned.params
    torch.testing.assert_close(shipped(x)[0], torch.export.load(job.best / "model.pt2").module()(x))


def test_an_unknown_runtime_is_refused_with_the_known_ones(start):
    with pytest.raises(ValueError, match=r"no runtime 'torchscript'. The runtimes are: .*onnxruntime"):
        start(latency={"runtime": "torchscript"})
