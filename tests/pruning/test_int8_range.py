"""An int8 file is right on every processor.

x86 without VNNI multiplies an unsigned byte by a signed one, and adds pairs of those products in 16 bits. So the files
themselves are searched for a product where that could overflow, whichever processor runs the tests.
"""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunery
from pruning.archive.reader import read
from pruning.plan import Scheme
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.runtimes.openvino import OpenVino, import_without_telemetry
from pruning.structure.analysis import analyse

LAYERS = {"embed", "conv", "grouped", "query", "key"}
"""The head goes by the name of the table that it is tied to."""


class EveryProduct(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(64, 16), nn.LSTM(16, 16, batch_first=True)
        self.conv, self.grouped = nn.Conv1d(16, 16, 3, padding=1), nn.Conv1d(16, 16, 3, padding=1, groups=2)
        self.query, self.key, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 64, bias=False)
        self.left, self.head.weight = nn.Parameter(torch.randn(8, 8) / 3), self.embed.weight

    def forward(self, ids):
        x = self.grouped(F.relu(self.conv(self.embed(ids).transpose(1, 2)))).transpose(1, 2)
        x = x + self.lstm(x)[0]
        x = x + (self.query(x) @ self.key(x).transpose(1, 2)).softmax(2) @ x
        return self.head(self.left @ x)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    torch.manual_seed(0)
    model, ids = EveryProduct().eval(), torch.randint(64, (32, 8))
    network = read(prunery.export(model, (ids[:2],), tmp_path_factory.mktemp("dense") / "model.pt2"))

    def built(runtime, method):
        # As in a job that was prepared on a processor with VNNI by the first release.
        precision, folder = Scheme(weights="int8", activations=method), tmp_path_factory.mktemp("int8")
        layers = runtime.build(Source(network, [ids[:2]], analyse(network).ledger.layers, precision, [[ids]]), folder)
        assert (runtime.load(folder, network.signature)(ids)[0] - model(ids)).norm() < 0.1 * model(ids).norm()
        return folder / runtime.shipped, set(layers)

    return built


def largest_pair_sum(right_side):
    return 2 * 255 * np.abs(right_side.astype(int)).max()


def onnx_right_sides(path):
    """Of each product of integers: the stored bytes, or any bytes where they are computed."""
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    sources = {node.output[0]: node for node in graph.node}

    def integers(name):
        while name not in stored and sources[name].op_type == "Transpose":
            name = sources[name].input[0]
        return stored.get(name, np.array([-128]))

    for node in graph.node:
        if node.op_type in ("MatMulInteger", "ConvInteger"):
            yield integers(node.input[1])
        elif node.op_type == "DynamicQuantizeLSTM":
            yield from map(integers, node.input[1:3])
        elif node.op_type in ("Conv", "MatMul", "Gemm"):
            sides = [sources.get(name) for name in node.input[:2]]
            if all(side and side.op_type == "DequantizeLinear" for side in sides):
                yield integers(sides[1].input[0])


def openvino_right_sides(path):
    """The same, for each product whose left side is rounded to integers."""

    def origin(value):
        node = value.get_node()
        passes_on = node.get_type_name() in ("Reshape", "Transpose", "Convert") or (
            node.get_type_name() in ("Multiply", "Subtract")
            and origin(node.input_value(1)).get_type_name() == "Constant"
        )
        return origin(node.input_value(0)) if passes_on else node

    def is_integer(node):
        kind = node.get_type_name()
        return kind == "FakeQuantize" or (kind == "Constant" and node.get_element_type().is_integral())

    def integers(node):
        if node.get_type_name() == "Constant":
            return node.get_data()
        values, _, high = (origin(value) for value in node.input_values()[:3])
        if values.get_type_name() != "Constant":
            return np.array([-128])
        rounded = values.get_data().reshape(node.shape) / high.get_data() * (node.get_attributes()["levels"] // 2)
        return rounded.round()

    for node in import_without_telemetry("openvino").Core().read_model(path).get_ops():
        if any(word in node.get_type_name() for word in ("MatMul", "Convolution", "Sequence")):
            left, right = (origin(node.input_value(at)) for at in (0, 4 if "LSTM" in node.get_type_name() else 1))
            if is_integer(left) and is_integer(right):
                yield integers(right)


@pytest.mark.parametrize(
    ("runtime", "method", "right_sides", "products", "layers"),
    [
        (OnnxRuntime(), "static", onnx_right_sides, 5, LAYERS),
        (OnnxRuntime(), "dynamic", onnx_right_sides, 5, {"embed", "lstm.weight_ih_l0", "query", "key"}),
        (OpenVino(), "static", openvino_right_sides, 4, LAYERS),
        # Only its weights are integers.
        (OpenVino(), "dynamic", openvino_right_sides, 0, LAYERS),
    ],
    ids=["onnxruntime static", "onnxruntime dynamic", "openvino static", "openvino dynamic"],
)
def test_no_pair_of_products_can_pass_16_bits(build, runtime, method, right_sides, products, layers):
    path, int8 = build(runtime, method)
    sums = [largest_pair_sum(side) for side in right_sides(path)]

    assert len(sums) == products and max(sums, default=0) < 2**15
    assert int8 == layers
    assert (Scheme(weights="int8", activations=method) in runtime.full_range_schemes) == (not products)
