"""The constructs that people report pruning tools break on."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves

import prunery
from pruning.archive.reader import read
from pruning.archive.writer import write
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from tests.pruning.graph.cases import CASES
from tests.pruning.graph.cutting import halved, proven, resized

# Converting to ONNX and TorchScript takes seconds, so only these cases are converted.
CONVERTED = ("CustomL2Norm", "LazyGrid", "InceptionConcat", "ChannelsLast", "FunctionalFlatten")


def prune(model, inputs, folder):
    dense = read(prunery.export(model, inputs, folder / "dense.pt2"))
    pruned = halved(proven(dense, inputs)).network
    write(pruned, folder / "pruned.pt2")
    return dense, pruned, torch.export.load(folder / "pruned.pt2").module()


@torch.no_grad()
def assert_travels(pruned, loaded, inputs):
    expected = tree_leaves(loaded(*inputs))
    from_onnx = OnnxRuntime().compile(Source(pruned, inputs))(*inputs)
    torch.testing.assert_close(from_onnx, expected, rtol=1e-3, atol=1e-4)

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.loaded = loaded

        def forward(self, *tensors):
            return tuple(tree_leaves(self.loaded(*tensors)))

    torch.testing.assert_close(list(torch.jit.trace(Flat(), inputs)(*inputs)), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    model, inputs = CASES[name]()
    dense, pruned, loaded = prune(model, inputs, tmp_path)

    assert sum(tensor.numel() for tensor in loaded.parameters()) <= 0.8 * dense.count_parameters()
    for batch in (1, 2, 5):
        with torch.no_grad():
            (got, nesting), (wanted, wanted_nesting) = (
                tree_flatten(m(*resized(inputs, batch))) for m in (loaded, model)
            )
            torch.testing.assert_close(got, pruned(*resized(inputs, batch)))
        assert nesting == wanted_nesting
        assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
    for key, weight in dense.tensors.items():
        if weight.ndim == 4 and not weight.is_contiguous():
            assert loaded.get_parameter(key).is_contiguous(memory_format=torch.channels_last)
    if name in CONVERTED:
        assert_travels(pruned, loaded, inputs)


@pytest.mark.filterwarnings("ignore")
def test_inception_v3(tmp_path):
    from torchvision.models import inception_v3

    torch.manual_seed(0)
    inputs = (torch.randn(2, 3, 75, 75),)
    model = inception_v3(aux_logits=False, init_weights=False).eval()
    # Every kind of block is left. These repeats would double the time.
    for repeat in ("5d", "6c", "6d", "6e", "7c"):
        setattr(model, f"Mixed_{repeat}", torch.nn.Identity())
    dense, pruned, loaded = prune(model, inputs, tmp_path)

    assert pruned.count_parameters() < 0.35 * dense.count_parameters()
    assert_travels(pruned, loaded, inputs)
