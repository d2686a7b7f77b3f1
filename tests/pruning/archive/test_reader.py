import operator
import zipfile
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pruning.archive.grammar import size_expression
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.archive.smoke_test import check_runs
from pruning.archive.targets import ALLOWED_OPERATORS
from pruning.archive.writer import flat_callable
from pruning.graph.network import Dynamic
from tests.pruning.archive.models import Cnn, export_cnn, export_text, members_of, saved, zipped


def assert_same(network, model, batches=(1, 3)):
    check_runs(network)
    for batch in batches:
        inputs = sample_inputs(network.signature, batch)
        assert_close(network(*inputs), flat_callable(model, network.signature)(*inputs))


def test_a_cnn_computes_what_its_module_does(cnn):
    model, path = cnn
    network = read(path)
    assert_same(network, model)
    assert network.tensors.keys() == model.state_dict().keys()
    assert network.signature.fixed_batch is None


def test_nodes_carry_shape_module_and_source(cnn):
    nodes = {node.name: node for node in read(cnn[1]).graph.nodes}
    batch, *rest = nodes["conv2d"].meta["info"].shape
    assert isinstance(batch, Dynamic) and rest == [8, 6, 6]
    assert nodes["conv2d"].meta["module"] == "body.0"
    assert "models.py" in nodes["view"].meta["source"] and "view(x.shape[0], 4, -1)" in nodes["view"].meta["source"]
    assert [info.sizes for info in nodes["chunk"].meta["info"]] == [(2, 4, 6, 6)] * 2
    assert [user.target for user in nodes["chunk"].users] == [operator.getitem] * 2


def test_regions_constants_and_nesting_fold_into_a_flat_graph(text):
    model, path = text
    network = read(path)
    assert_same(network, model)
    signature = network.signature
    assert list(signature.inputs) == ["ids", "mask"]
    assert list(signature.outputs) == ["logits", "more.0"]
    assert signature.ranges[signature.inputs["ids"].shape[1].expression] == (1, 31)
    assert network.extras == {"tokenizer.json": "{}"}
    assert not [node for node in network.graph.nodes if "assert" in str(node.target) or "wrap" in str(node.target)]


def test_tied_weights_are_one_tensor_read_by_one_name(text):
    network = read(text[1])
    assert network.tensors["embed.weight"] is network.tensors["out.weight"]
    assert network.count_parameters() == 11 * 8
    assert [node.target for node in network.graph.find_nodes(op="get_attr")].count("out.weight") == 0


def test_slices_of_one_storage_are_not_ties(tmp_path):
    model, whole = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)), torch.randn(8, 4)
    model.register_buffer("whole", whole)
    model[0].weight, model[1].weight = nn.Parameter(whole[:4]), nn.Parameter(whole[4:])
    network = read(saved(torch.export.export(model, (torch.randn(2, 4),)), tmp_path))
    assert_same(network, model, [None])
    assert network.tensors["1.weight"].untyped_storage().nbytes() == 4 * 4 * 4
    assert network.signature.fixed_batch == 2


def test_memory_format_dtype_and_frozen_parameters_are_kept(tmp_path):
    model = nn.Conv2d(3, 4, 3).to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_(False)
    weight = read(saved(torch.export.export(model, (torch.randn(2, 3, 4, 4).bfloat16(),)), tmp_path)).tensors["weight"]
    assert (weight.stride(), weight.dtype, weight.requires_grad) == (model.weight.stride(), torch.bfloat16, False)
    assert isinstance(weight, nn.Parameter) and torch.equal(weight, model.weight)


def test_an_export_in_train_mode_is_read_in_eval_mode(tmp_path):
    model = Cnn().train()
    network = read(saved(export_cnn(model), tmp_path))
    assert_same(network, model.eval())
    assert network.tensors["body.1.num_batches_tracked"] == 0


def test_graphs_decomposed_to_core_aten(cnn, text, tmp_path):
    for export, (model, _) in ((export_cnn, cnn), (export_text, text)):
        assert_same(read(saved(export(model).run_decompositions(), tmp_path)), model)


def test_an_autocast_region_runs_in_full_precision_and_keeps_its_result_type(tmp_path):
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    model, x = Mixed(4, 4), torch.randn(2, 4)
    (got,) = read(saved(torch.export.export(model, (x,)), tmp_path))(x)
    assert_close(got, model(x), atol=0.05, rtol=0.05)


def test_a_cuda_export_opens_on_the_cpu(text, tmp_path):
    model, path = text
    members = members_of(path)
    on_cuda = {
        name: content.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 3')
        for name, content in members.items()
    }
    assert on_cuda["models/model.json"].count(b"cuda") > 10
    assert_same(read(zipped(on_cuda, tmp_path / "cuda.pt2", zipfile.ZIP_DEFLATED)), model)


def test_names_that_python_would_trip_over(tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("0", "a b", "conv-1/x", "größe")})

        def forward(self, input, torch):
            return sum(layer(input) for layer in self.layers.values()) + torch

    model, path = Odd(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (torch.randn(2, 4), torch.randn(2, 4))), path)
    assert_same(read(path), model, [None])


def test_an_output_class_becomes_a_dict_without_importing_it(text, tmp_path):
    members = members_of(text[1])
    graph = members["models/model.json"]
    start = graph.index(b'"out_spec"')
    members["models/model.json"] = graph[:start] + graph[start:].replace(b"builtins.dict", b"nowhere.ModelOutput", 1)
    result = read(zipped(members, tmp_path / "class.pt2")).signature.call.nest_outputs("ab")
    assert type(result) is dict and result == {"logits": "a", "more": ["b", (None, 3)]}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Symbol('s0', positive=True, integer=True)", ("s0", 1)),
        ("Mul(Integer(8), Symbol('s0', integer=True))", ("8*s0", 8)),
        ("Add(Symbol('s1'), Integer(-1))", ("s1 + -1", 1)),
        ("TruncToInt(Mul(Float('0.5', precision=53), Symbol('zuf0', real=True)))", ("TruncToInt(0.5*zuf0)", 1)),
    ],
)
def test_size_expressions(source, expected):
    assert size_expression(source) == expected


def test_every_listed_operator_exists_and_none_touches_files():
    assert [name for name in sorted(ALLOWED_OPERATORS) if not hasattr(torch.ops.aten, name)] == []
    assert not ALLOWED_OPERATORS & {"from_file", "save", "set", "resize", "print", "_print"}


def test_samples_follow_the_batch_and_the_seed(text):
    signature = read(text[1]).signature
    ids, mask = sample_inputs(signature, 5)
    assert ids.shape == mask.shape == (5, 6) and mask.all() and torch.equal(ids[:2], signature.examples["ids"])
    signature = replace(signature, examples={})
    ids = sample_inputs(signature, 5)[0]
    assert ids.max() == 1
    assert torch.equal(ids, sample_inputs(signature, 5)[0])
    assert not torch.equal(ids, sample_inputs(signature, 5, seed=1)[0])
