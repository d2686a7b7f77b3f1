import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from prunery import export
from pruning.archive.reader import read
from pruning.archive.writer import flat_callable, write
from tests.pruning.archive.models import text_call


@pytest.fixture(scope="module")
def written(text, tmp_path_factory):
    path = tmp_path_factory.mktemp("written") / "model.pt2"
    write(read(text[1]), path)
    return path


def test_the_call_and_the_nesting_are_the_dense_models(text, written):
    loaded = torch.export.load(written).module()
    assert list(inspect.signature(loaded.forward).parameters) == ["ids", "double", "mask", "unused"]
    for batch, length in [(1, 1), (1, 31), (5, 4)]:
        args, kwargs = text_call(batch, length)
        got, expected = loaded(*args, **kwargs), text[0](*args, **kwargs)
        assert_close(got, expected)
        assert type(got["more"]) is list and got["more"][1] == (None, 3)


def test_ties_ranges_and_extras_survive(written):
    network = read(written)
    assert network.tensors["embed.weight"] is network.tensors["out.weight"]
    assert network.signature.ranges[network.signature.inputs["ids"].shape[1].expression] == (1, 31)
    assert network.extras == {"tokenizer.json": "{}"}


def test_the_file_runs_without_prunery(written):
    script = (
        "import sys, torch; ids = torch.ones(3, 4).long();"
        "out = torch.export.load(sys.argv[1]).module()(ids, True, mask=ids, unused=None);"
        "print(list(out['logits'].shape), [name for name in sys.modules if name.startswith(('prun', 'tests'))])"
    )
    result = subprocess.run([sys.executable, "-P", "-c", script, written], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[3, 4, 11] []"


@pytest.mark.filterwarnings("ignore")
def test_a_shrunk_network_is_written_without_its_stale_shapes_or_spare_storage(tmp_path):
    model = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 3))
    dense = read(export(model, torch.randn(1, 64), tmp_path / "dense.pt2"))
    small = dense.map_tensors(lambda tensor: tensor[tuple(slice(8 if size == 2048 else None) for size in tensor.shape)])
    write(small, tmp_path / "small.pt2")
    assert (tmp_path / "small.pt2").stat().st_size < (tmp_path / "dense.pt2").stat().st_size / 10

    loaded, x = torch.export.load(tmp_path / "small.pt2").module(), torch.randn(5, 64)
    assert_close(flat_callable(loaded, small.signature)(x), small(x))
    assert_close([torch.jit.trace(loaded, x)(x)], small(x))
