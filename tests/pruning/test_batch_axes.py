"""Models whose batch is not the first axis of every input: rows come first inside, but not in the files."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import prunery
from pruning.archive.reader import read
from pruning.archive.writer import write
from pruning.graph.network import BatchAxes
from pruning.options import CutOptions
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.runtimes.options import LatencyOptions
from search.steps.dynamic_axes import dynamic_axis_warnings
from search.steps.offline import prune_once
from tests.pruning.archive.models import members_of, saved, zipped
from tests.pruning.data.networks import everything, prepare_whole, save


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.rnn = nn.Linear(4, 32), nn.GRU(32, 6, 2, batch_first=True)

    def forward(self, x, state):
        return self.rnn(self.front(x).relu(), state)


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 16)

    def forward(self, x):
        return self.encoder(x)


class Matching(nn.Module):
    def __init__(self):
        super().__init__()
        self.see = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 8))
        self.read = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))

    def forward(self, image, text):
        return self.see(image) @ self.read(text).mean(1).T


class Sensors(nn.Module):
    """One adjacency matrix and one gain for all rows, and the matrix comes first."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, adjacency, x, gain):
        return self.mix(adjacency @ x) * gain


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(4, 16), nn.Linear(16, 3)

    def forward(self, x, edges):
        hidden = self.message(x).relu()
        return self.head(hidden.index_add(0, edges[1], hidden[edges[0]]))


def graph(nodes, edges):
    return torch.randn(nodes, 4), torch.stack([torch.arange(edges) % nodes, nodes - 1 - torch.arange(edges) % nodes])


CALLS = {
    Streaming: lambda rows: (torch.randn(rows, 5, 4), torch.randn(2, rows, 6)),
    SequenceFirst: lambda rows: (torch.randn(5, rows, 4),),
    Matching: lambda rows: (torch.randn(rows, 6), torch.randint(20, (rows + 4, 3))),
    Sensors: lambda rows: (torch.rand(5, 5), torch.randn(rows, 5, 4), torch.tensor(2.0)),
}
AXES = {
    Streaming: BatchAxes((0, 1), (0, 1)),
    SequenceFirst: BatchAxes((1,), (1,)),
    Matching: BatchAxes((0, None), (0,)),
    Sensors: BatchAxes((None, 0, None), (0,)),
}


def exported(kind, folder, rows=1, **options):
    torch.manual_seed(0)
    model = kind().eval()
    return model, read(prunery.export(model, CALLS[kind](rows), folder / "dense.pt2", **options))


def onnx_outputs(path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)})
    return tuple(map(torch.from_numpy, outputs)) if len(outputs) > 1 else torch.from_numpy(outputs[0])


@pytest.mark.filterwarnings("error:The export is fixed")
@pytest.mark.parametrize(("kind", "rows"), [(Streaming, 2), (SequenceFirst, 1), (Matching, 1), (Sensors, 5)])
def test_the_files_are_called_as_the_model_is_at_any_batch(kind, rows, tmp_path):
    model, network = exported(kind, tmp_path, rows)
    assert network.signature.original.batch_axes == AXES[kind]
    assert network.signature.fixed_batch is None

    def by_row(inputs, rows):
        pairs = zip(inputs, AXES[kind].inputs, strict=True)
        return [x.expand(rows, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs]

    write(network, tmp_path / "model.pt2")
    OnnxRuntime().build(Source(network, by_row(CALLS[kind](1), 1), is_draft=True), tmp_path)
    loaded, again = OnnxRuntime().load(tmp_path, network.signature), read(tmp_path / "model.pt2")
    for count in (1, 7):
        inputs = CALLS[kind](count)
        expected = model(*inputs)
        assert_close(torch.export.load(tmp_path / "model.pt2").module()(*inputs), expected)
        assert_close(prunery.load(tmp_path)(*inputs), expected)
        assert_close(onnx_outputs(tmp_path / "model.onnx", inputs), expected, atol=1e-4, rtol=0)
        outputs = expected if isinstance(expected, tuple) else [expected]
        rows_first = [output.movedim(axis, 0) for output, axis in zip(outputs, AXES[kind].outputs, strict=True)]
        for run in (network, again, loaded):
            assert_close(run(*by_row(inputs, count)), rows_first, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "dynamic"),
    [
        (Streaming, [[0], [1]]),
        (Streaming, [[], []]),
        (SequenceFirst, [[0, 1]]),
        (SequenceFirst, [[]]),
        (Matching, [[0], [0]]),
        (Sensors, [[], [0], []]),
    ],
)
def test_the_axes_of_a_plain_export_are_read_from_its_graph(kind, dynamic, tmp_path):
    shapes = [dict.fromkeys(axes, Dim.DYNAMIC) for axes in dynamic]
    program = torch.export.export(kind().eval(), CALLS[kind](2), dynamic_shapes=shapes)
    assert read(saved(program, tmp_path)).signature.original.batch_axes == AXES[kind]


def test_a_record_of_axes_that_do_not_exist_is_refused(tmp_path):
    members = members_of(prunery.export(nn.Linear(2, 2), torch.randn(1, 2), tmp_path / "model.pt2"))
    for record in (b"[2]", b"[0, 0]", b'["0"]', b"7"):
        with pytest.raises(prunery.InputError, match="damaged"):
            read(zipped(members | {"extra/batch_axes.json": record}, tmp_path / "tampered.pt2"))


def test_sequence_first_data_has_its_rows_first(tmp_path):
    model, network = exported(SequenceFirst, tmp_path, dynamic={"x": [0]})
    x = torch.randn(9, 5, 4)
    batch = everything(prepare_whole(network, save(tmp_path / "rows.npz", x=x)).train)
    assert_close(network(*batch.inputs)[0], model(x.transpose(0, 1)).transpose(0, 1))
    with pytest.raises(prunery.InputError, match=r"moveaxis\(x, 1, 0\)"):
        prepare_whole(network, save(tmp_path / "steps.npz", x=x.transpose(0, 1)))


def test_a_shared_input_is_saved_once_or_alike_in_every_row(tmp_path):
    model, network = exported(Sensors, tmp_path)
    adjacency, x, gain = CALLS[Sensors](9)
    files = [
        save(tmp_path / "once.npz", adjacency=adjacency, x=x, gain=gain),
        save(tmp_path / "each.npz", adjacency=adjacency.expand(9, 5, 5), x=x, gain=gain.expand(9)),
        save(tmp_path / "splits.npz", adjacency=adjacency, x_train=x, x_test=x + 1, gain=gain),
    ]
    for file in files:
        assert_close(network(*everything(prepare_whole(network, file).train).inputs), [model(adjacency, x, gain)])
    with pytest.raises(prunery.InputError, match=r"gain in .* differs from row to row"):
        prepare_whole(network, save(tmp_path / "unlike.npz", adjacency=adjacency, x=x, gain=np.arange(9.0)))


def test_images_are_classified_against_one_set_of_texts_or_meet_their_batchs(tmp_path):
    model, network = exported(Matching, tmp_path)
    images, texts = torch.randn(12, 6), torch.randint(20, (12, 3))
    labels = model(images, texts[:7]).argmax(1)
    splits = prepare_whole(network, save(tmp_path / "classes.npz", image=images, text=texts[:7], y=labels))
    assert splits.task.name == "classification"
    assert_close(network(*everything(splits.train).inputs), [model(images, texts[:7])])
    pairs = prepare_whole(network, save(tmp_path / "pairs.npz", image=images, text=texts)).train
    assert_close(network(*pairs.batch(np.arange(3, 11)).inputs), [model(images[3:11], texts[3:11])])
    assert_close(network(*pairs.batch(np.array([3])).inputs), [model(images[3:4], texts[3:8])])
    with pytest.raises(prunery.InputError, match="one set that all rows share"):
        prepare_whole(network, save(tmp_path / "unclear.npz", image=images, text=texts, y=labels))


@pytest.mark.filterwarnings("error:The export is fixed")
def test_a_graph_network_is_pruned_for_graphs_of_any_size(tmp_path):
    model = MessagePassing()
    with torch.no_grad():
        model.message.weight[::2] = model.message.bias[::2] = 0
    dense = prunery.export(model, graph(9, 14), tmp_path / "dense.pt2", dynamic={"x": [0], "edges": [1]})
    report = prune_once(dense, 0.5, CutOptions(), LatencyOptions(), tmp_path / "out")
    pruned = torch.export.load(tmp_path / "out" / "model.pt2").module()
    assert pruned.get_parameter("head.weight").shape == (3, 8)
    assert report.timed_shapes == [[9, 4], [2, 14]]
    for inputs in (graph(4, 3), graph(30, 50)):
        assert_close(pruned(*inputs), model(*inputs))


def test_nodes_are_never_drawn_as_rows_nor_tried_fewer_than_the_edges_need(tmp_path):
    shapes = [{0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}]
    model, (x, edges) = MessagePassing(), graph(9, 14)
    network = read(saved(torch.export.export(model, (x, edges), dynamic_shapes=shapes), tmp_path))
    with pytest.raises(prunery.InputError, match="exported with 9x4"):
        prepare_whole(network, save(tmp_path / "nodes.npz", x=x, edges=edges))
    graphs = save(
        tmp_path / "graphs.npz", x=torch.stack([x, -x, 2 * x]), edges=torch.stack([edges, edges.flip(0), edges])
    )
    inputs = prepare_whole(network, graphs).train.batch(np.array([1])).inputs
    assert_close(network(*inputs), [model(-x, edges.flip(0))[None]])

    tried = []
    network.module.forward = lambda *inputs, run=network.module.forward: (
        tried.append(inputs[0].shape[1]) or run(*inputs)
    )
    assert dynamic_axis_warnings(network, {}, inputs) == []
    assert min(tried) == 9 < max(tried)
