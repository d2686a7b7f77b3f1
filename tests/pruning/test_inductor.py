"""A compiled package, loaded as the docs say, is right or raises. This uses the machine's C++ compiler."""

import pytest
import torch
import torch._inductor
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from pruning.archive.reader import read
from pruning.runtimes.base import Source
from pruning.runtimes.inductor import Inductor


class Gated(nn.Module):
    """It needs an even width, and as many gates as images."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 5, 1))

    def forward(self, x, gate):
        x = x + F.max_pool2d(x, (1, 2)).repeat_interleave(2, 3)
        return (x * self.weight * gate[:, None, None, None]).flatten(1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, model, inputs = tmp_path_factory.mktemp("inductor"), Gated(), (torch.randn(2, 3, 5, 8), torch.randn(2))
    batch = torch.export.Dim("batch", max=16)
    shapes = [{0: batch, 3: torch.export.Dim.AUTO}, {0: batch}]
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), folder / "model.pt2")
    # Otherwise it first compiles and loads a trial program for each of the processor's instruction sets.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        Inductor().build(Source(read(folder / "model.pt2"), inputs), folder)
        return model, torch._inductor.aoti_load_package(str(folder / "model.inductor.pt2"))


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(4, 3, 5, 12),
        torch.randn(1, 3, 5, 8),
        torch.randn(4, 5, 8, 3).permute(0, 3, 1, 2),
        torch.randn(4, 3, 5, 20)[..., 2:10],
        torch.randn(4, 1, 5, 8).expand(4, 3, 5, 8),
        torch.randn(6, 3, 5, 8)[2:],
    ],
    ids=["wider", "one row", "channels last", "cropped", "expanded", "offset"],
)
def test_inputs_of_any_layout_give_the_right_outputs(models, x):
    model, compiled = models
    gate = torch.randn(len(x), 2)[:, 1]

    assert_close(compiled(x, gate), model(x, gate))


@pytest.mark.parametrize(
    ("x", "rows", "said"),
    [
        (torch.randn(4, 3, 5, 8).double(), 4, "x must be torch.float32"),
        (torch.ones(4, 3, 5, 8, dtype=torch.int32), 4, "x must be torch.float32"),
        (torch.randn(4, 3, 6, 8), 4, "axis 2 does not fit"),
        (torch.randn(4, 1, 5, 8), 4, "axis 1 does not fit"),
        (torch.randn(3, 5, 8), 3, ", 3, 5, "),
        (torch.randn(17, 3, 5, 8), 17, "up to 16"),
        (torch.randn(4, 3, 5, 8), 3, "gate must be"),
        (torch.randn(4, 3, 5, 9), 4, "not fit"),
    ],
    ids=["float64", "int32", "taller", "grey", "no batch", "past the range", "unlike batches", "odd width"],
)
def test_inputs_that_do_not_fit_are_refused_and_the_next_call_works(models, capfd, x, rows, said):
    model, compiled = models
    with pytest.raises(RuntimeError) as refusal:
        compiled(x, torch.ones(rows))

    assert said in str(refusal.value) + capfd.readouterr().err
    x, gate = torch.randn(2, 3, 5, 8), torch.randn(2)
    assert_close(compiled(x, gate), model(x, gate))
