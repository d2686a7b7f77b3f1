import json
import pickle
import random
import re
import zipfile
from collections import Counter

import pytest
import safetensors.torch
import torch
from torch import nn

from prunery import InputError
from pruning.archive.reader import read
from pruning.archive.smoke_test import check_runs
from tests.pruning.archive.models import Cnn, export_cnn, members_of, saved, with_json, zipped

GRAPH = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"


def refusal(path) -> InputError:
    with pytest.raises(InputError) as caught:
        check_runs(read(path))
    return caught.value


class Touches:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (torch.save, "a pickle"),
        (lambda model, path: path.write_bytes(pickle.dumps(model)), "a pickle"),
        (lambda model, path: torch.save(model.state_dict(), path), "bare state dict"),
        (lambda model, path: safetensors.torch.save_file(model.state_dict(), path), "bare state dict"),
        (lambda model, path: torch.jit.save(torch.jit.trace(model, torch.ones(1, 2)), path), "TorchScript"),
        (lambda model, path: zipped({"cat.jpg": b""}, path), "not a .pt2"),
        (lambda model, path: path.write_text("<html>404</html>"), "not a .pt2"),
    ],
)
def test_other_kinds_of_file_are_named_with_the_lines_that_export(save, cause, tmp_path):
    save(nn.Linear(2, 2), tmp_path / "model.pt2")
    error = refusal(tmp_path / "model.pt2")
    assert error.code == "model_not_exported" and cause in error.detail
    assert "torch.export.save(program" in error.remedy


def test_the_lines_in_the_remedy_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({}, "weights.pt")
    lines = [line.strip() for line in refusal("weights.pt").remedy.splitlines()[1:]]
    exec("\n".join(lines), {"torch": torch, "model": nn.Conv2d(3, 1, 1)})
    assert read("model.pt2").signature.fixed_batch is None


def test_truncated_empty_missing_and_corrupt_files(cnn, tmp_path):
    content, path = cnn[1].read_bytes(), tmp_path / "model.pt2"
    assert refusal(path).code == "model_unreadable"
    for damaged, cause in [(content[: len(content) // 2], "truncated"), (b"", "empty")]:
        path.write_bytes(damaged)
        assert cause in refusal(path).detail
    weight = cnn[0].head.weight.detach().numpy().tobytes()
    path.write_bytes(content.replace(weight, weight[::-1]))
    assert "CRC" in refusal(path).detail


def test_pickles_inside_an_archive_are_never_loaded(cnn, tmp_path):
    payload = pickle.dumps(Touches(tmp_path / "touched"))
    members = members_of(cnn[1]) | {"data/sample_inputs/model.pt": payload}
    check_runs(read(zipped(members, tmp_path / "sample.pt2")))

    members = with_json(members, WEIGHTS, lambda c: c["config"]["head.weight"].update(use_pickle=True, path_name="p"))
    assert "pickle" in refusal(zipped(members | {"data/weights/p": payload}, tmp_path / "weight.pt2")).detail
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    "target",
    [
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.save.default",
        "torch.ops.aten.add.str",
        "torch.ops.aten.relu.__class__",
        "torch.ops.torchvision.nms.default",
        "torch.load",
        "_operator.attrgetter",
    ],
)
def test_only_listed_operators_are_called(target, cnn, tmp_path):
    members = with_json(
        members_of(cnn[1]), GRAPH, lambda c: c["graph_module"]["graph"]["nodes"][1].update(target=target)
    )
    error = refusal(zipped(members, tmp_path / "model.pt2"))
    assert error.code == "operator_not_allowed" and target.removeprefix("torch.ops.") in error.detail


@pytest.mark.parametrize(
    ("old", "template"),
    [
        ('"ids"', "ids=CODE"),
        ('"embedding"', "e = CODE #"),
        ('"embed.weight"', 'embed.w") or CODE or getattr(self, "x'),
        ('"embed.weight"', "__class__.weight"),
        ('"embed.weight"', "graph.weight"),
        ('"embed.weight"', "embed.forward"),
        ('"embed.weight"', "embed.in"),
        ('"dim"', "dim=CODE, x"),
        ('"ids"', "self"),
    ],
)
def test_names_cannot_carry_code(old, template, text, tmp_path):
    new = json.dumps(template.replace("CODE", f"open({str(tmp_path / 'touched')!r}, 'w')"))
    original = members_of(text[1])
    members = {name: content.replace(old.encode(), new.encode()) for name, content in original.items()}
    assert members != original
    assert refusal(zipped(members, tmp_path / "model.pt2")).code in ("model_unsupported", "model_damaged")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    "expression", ["open('x', 'w')", "Symbol('a').__class__", "Symbol('a b')", "(" * 5000, "9**9**9"]
)
def test_size_expressions_follow_the_grammar(expression, cnn, tmp_path):
    def change(content):
        content["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = expression

    assert "size expression" in refusal(zipped(with_json(members_of(cnn[1]), GRAPH, change), tmp_path / "m")).detail


@pytest.mark.parametrize(
    ("meta", "cause"),
    [
        ({"storage_offset": {"as_int": 1}}, "needs 24 bytes and has 20"),
        ({"strides": [{"as_int": -1}]}, "cannot be a size"),
        ({"sizes": [{"as_int": 2**40}], "strides": [{"as_int": 0}]}, "far larger"),
        ({"sizes": [{"as_int": 4}]}, "shape and type that the graph expects"),
    ],
)
def test_tensors_are_checked_against_their_bytes(meta, cause, cnn, tmp_path):
    members = with_json(members_of(cnn[1]), WEIGHTS, lambda c: c["config"]["head.bias"]["tensor_meta"].update(meta))
    assert cause in refusal(zipped(members, tmp_path / "model.pt2")).detail


def test_limits_on_depth_nodes_expansion_and_members(cnn, tmp_path, monkeypatch):
    members = members_of(cnn[1])
    assert refusal(zipped(members | {GRAPH: b"[" * 100_000}, tmp_path / "deep")).code == "model_damaged"
    monkeypatch.setattr("pruning.archive.nodes.MAX_NODES", 10)
    assert "more than 10 nodes" in refusal(cnn[1]).detail
    monkeypatch.setattr("pruning.archive.container.EXPANSION_ALLOWANCE", 1000)
    bomb = zipped(members | {"zeros": bytes(5_000_000)}, tmp_path / "bomb", zipfile.ZIP_DEFLATED)
    assert re.search(r"past a limit: .* would expand to .*, and the limit is \d", refusal(bomb).detail)
    monkeypatch.setattr("pruning.archive.container.MAX_MEMBERS", 5)
    assert re.search(r"past a limit: it has more than 5 members", refusal(cnn[1]).detail)


def test_a_false_record_of_a_shape_shows_in_the_trial_run(cnn, tmp_path):
    def change(content):
        content["graph_module"]["graph"]["tensor_values"]["conv2d"]["sizes"][1] = {"as_int": 9}

    assert "'conv2d'" in refusal(zipped(with_json(members_of(cnn[1]), GRAPH, change), tmp_path / "m")).detail


def test_nan_weights_are_named(tmp_path):
    model = Cnn().eval()
    model.head.weight.data[0, 0] = float("nan")
    assert "'head.weight' hold NaN" in refusal(saved(export_cnn(model), tmp_path)).detail


def test_random_layers_ask_for_eval_mode(tmp_path):
    class StochasticDepth(nn.Module):
        def forward(self, x):
            return x * torch.empty_like(x).bernoulli_(0.5)

    assert "model.eval()" in refusal(saved(torch.export.export(StochasticDepth(), (torch.ones(2),)), tmp_path)).remedy


ODD_VALUES = [None, True, -1, 0, 1, 7, 2**70, 0.5, float("nan"), "", "x", "a\nb", [], {}, [[]], {"as_int": 3}]


def places(value):
    """Every (container, key) of a JSON value, but for those that the reader never looks at."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if key not in ("from_node", "torch_fn", "device"):
            yield value, key
            yield from places(value[key])


def mutate_json(content, rng):
    everywhere = list(places(content))
    holder, key = rng.choice(everywhere)
    other, other_key = rng.choice(everywhere)
    match rng.randrange(3):
        case 0:
            del holder[key]
        case 1:
            holder[key] = rng.choice(ODD_VALUES)
        case 2:
            holder[key] = json.loads(json.dumps(other[other_key]))


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_archive_is_refused_cleanly_or_runs(cnn, text, tmp_path):
    rng, outcomes, path = random.Random(0), Counter(), tmp_path / "mutant.pt2"
    for number in range(600):
        source = rng.choice([cnn[1], text[1]])
        if number % 4:
            member = rng.choice([GRAPH, GRAPH, GRAPH, WEIGHTS])
            zipped(with_json(members_of(source), member, lambda content: mutate_json(content, rng)), path)
        else:
            content = bytearray(source.read_bytes())
            for _ in range(rng.randint(1, 4)):
                content[-rng.randrange(1, 2000)] = rng.randrange(256)  # the zip's index
            path.write_bytes(content)
        try:
            check_runs(read(path))
            outcomes["runs"] += 1
        except InputError as error:
            assert error.remedy and len(error.detail) < 500
            outcomes["refused"] += 1
    assert min(outcomes["runs"], outcomes["refused"]) > 100
