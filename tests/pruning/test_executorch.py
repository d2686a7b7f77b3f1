"""model.pte, as stock ExecuTorch runs it."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import prunery
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.plan import DYNAMIC_INT8, STATIC_INT8
from pruning.runtimes.base import Source
from pruning.runtimes.executorch import ExecuTorch
from pruning.structure.analysis import analyse
from tests.nets import digits, trained

stock = pytest.importorskip("executorch.runtime")


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(100, 64), nn.Linear(64, 256), nn.Linear(256, 3)

    def forward(self, ids):
        return self.head(self.inner(self.table(ids * 2 + 1)).relu().mean(1))


def test_static_int8_keeps_a_float_layer_and_scores_any_batch_on_other_threads(tmp_path):
    x = torch.from_numpy(digits()[0][:33])
    network = read(prunery.export(trained(), (x[:2],), tmp_path / "dense.pt2"))
    layers = analyse(network).ledger.layers
    scheme = STATIC_INT8.model_copy(update={"float_layers": (layers[-1].name,)})
    int8 = ExecuTorch().build(Source(network, [x[:2]], layers, scheme, [[x]]), tmp_path)
    one, two = (ExecuTorch(threads=threads).load(tmp_path, network.signature) for threads in (1, 2))
    got = one(x)[0]
    (tmp_path / "float").mkdir()
    ExecuTorch().build(Source(network, [x[:2]], layers), tmp_path / "float")
    int8_bytes, float_bytes = ((folder / "model.pte").stat().st_size for folder in (tmp_path, tmp_path / "float"))

    assert set(int8) == {layer.name for layer in layers[:-1]}
    assert float_bytes - int8_bytes > 2 * network.count_parameters(), "of the 4 bytes of a weight, 3 should go"
    assert torch.equal(got.argmax(1), trained()(x).argmax(1)) and not torch.allclose(got, trained()(x), atol=1e-4)
    torch.testing.assert_close(two(x)[0], got)
    program = stock.Runtime.get().load_program(tmp_path / "model.pte")
    torch.testing.assert_close(program.load_method("forward").execute([x[:2]])[0], got[:2])


@torch.no_grad()
def test_a_text_may_have_any_length_up_to_the_bound_that_the_note_gives(tmp_path):
    torch.manual_seed(0)
    model, ids, free = Reads().eval(), torch.randint(50, (3, 600)), {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    torch.export.save(torch.export.export(model, (ids[:, :9].clone(),), dynamic_shapes=[free]), tmp_path / "m.pt2")
    network, runtime = read(tmp_path / "m.pt2"), ExecuTorch()
    source = replace(Source(network, [ids[:1, :9]], analyse(network).ledger.layers), scheme=DYNAMIC_INT8)

    assert set(runtime.build(source, tmp_path)) == {"inner", "head"}
    loaded = runtime.load(tmp_path, network.signature)
    for length in (1, 30, 512):
        torch.testing.assert_close(loaded(ids[:, :length])[0], model(ids[:, :length]), atol=0.02, rtol=0)
    assert "ids [1, up to 512]" in runtime.input_note(source)
    with pytest.raises(InputError, match=r"built for inputs of \[1, 512\]"):
        loaded(ids)
