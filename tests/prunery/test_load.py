import copy
import io
import sys
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import prunery
from prunery._archive import _reader
from prunery._results import Result
from prunery._torch_internals import pytree
from pruning.archive.reader import read
from pruning.archive.writer import write
from tests.pruning.archive.models import (
    Cnn,
    Text,
    export_cnn,
    export_text,
    members_of,
    saved,
    text_call,
    with_json,
    zipped,
)


def result_of(program, folder):
    write(read(saved(program, folder)), folder / "model.pt2")
    return prunery.load(folder)


@pytest.mark.parametrize("decomposed", [False, True])
def test_train_and_eval_match_the_original_module(decomposed, tmp_path):
    model, x = Cnn().eval(), torch.randn(6, 3, 8, 8)
    program = export_cnn(model)
    if decomposed:
        program, model.body[3].p = program.run_decompositions(), 0  # Decomposing removes idle dropout.
    loaded = result_of(program, tmp_path)
    assert not loaded.training
    for mode in (True, False):
        outputs = []
        for module in (model, loaded):
            torch.manual_seed(0)
            outputs.append(nn.Sequential(module).train(mode)(x))
        assert_close(*outputs)
        assert_close(loaded.get_buffer("body.1.running_mean"), model.body[1].running_mean)


def test_a_copy_has_its_own_mode_and_trains(tmp_path):
    loaded, x = result_of(export_cnn(), tmp_path), torch.randn(6, 3, 8, 8)
    before, student = loaded(x), copy.deepcopy(loaded).train()
    student(x).square().mean().backward()
    torch.optim.SGD(student.parameters(), lr=1).step()
    assert all(parameter.grad is not None for parameter in student.parameters())
    assert_close(loaded(x), before)
    assert not torch.allclose(student.eval()(x), before)


def test_ties_hold_and_baked_in_devices_follow_a_move(tmp_path):
    loaded = result_of(export_text(Text()), tmp_path)
    assert loaded.get_parameter("embed.weight") is loaded.get_parameter("out.weight")
    (ids, double), kwargs = text_call()
    output = loaded.to("meta")(ids.to("meta"), double, mask=kwargs["mask"].to("meta"), unused=None)
    assert output["logits"].device.type == "meta"


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(prunery.InputError, match="There is no file"):
        prunery.load(tmp_path)
    (tmp_path / "model.pt2").write_bytes(b"PK")
    with pytest.raises(prunery.InputError, match="cannot load"):
        prunery.load(tmp_path)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(4, 3), nn.BatchNorm1d(3)

    def forward(self, input, pair):
        return OrderedDict(out=self.used(input + pair["a"][1]), aux=[pair["a"][0], None])


def nested_call():
    return (torch.randn(2, 4),), {"pair": {"a": (torch.randn(2, 1), torch.randn(2, 4))}}


@pytest.mark.parametrize(
    ("export", "call"),
    [
        (lambda: export_text(Text()), text_call),
        (lambda: torch.export.export(Nested().eval(), *nested_call()), nested_call),
    ],
)
def test_it_is_called_and_saved_as_torchs_own_module_is(export, call, tmp_path):
    loaded, (args, kwargs) = result_of(export(), tmp_path), call()
    theirs = torch.export.load(tmp_path / "model.pt2").module()
    expected, layout = pytree.tree_flatten(theirs(*args, **kwargs))
    assert pytree.tree_structure(loaded(*args, **kwargs)) == layout
    torch.save(loaded, pickled := io.BytesIO())
    for module in (loaded, copy.deepcopy(loaded), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        outputs = pytree.tree_leaves(module(*args, *kwargs.values()))
        assert all(torch.equal(a, b) if torch.is_tensor(a) else a == b for a, b in zip(outputs, expected, strict=True))
        assert_close(dict(module.state_dict()), dict(theirs.state_dict()))
    assert b"pruning" not in pickled.getvalue()


class Touches:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def torch_saved(value):
    torch.save(value, content := io.BytesIO())
    return content.getvalue()


def with_pickled_example(members, marker):
    return members | {"data/sample_inputs/model.pt": torch_saved(Touches(marker))}


def with_pickled_weight(members, marker):
    def change(config):
        config["config"]["head.weight"].update(use_pickle=True, path_name="pickled")

    members = with_json(members, "data/weights/model_weights_config.json", change)
    return members | {"data/weights/pickled": torch_saved(Touches(marker))}


def with_code_as_a_guard(members, marker):
    code = f"open({str(marker)!r}, 'w').close() is None"
    return with_json(members, "models/model.json", lambda program: program.update(guards_code=[code]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tamper", [with_pickled_example, with_pickled_weight, with_code_as_a_guard])
def test_no_code_in_a_tampered_result_runs(tamper, tmp_path):
    model, x, marker, file = Cnn().eval(), torch.randn(2, 3, 8, 8), tmp_path / "ran", tmp_path / "model.pt2"
    result_of(export_cnn(model), tmp_path)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    (tmp_path / "recipe.json").write_text('{"format_version": 1, "tensors": {}, "dropped": [], "rewrites": []}')
    zipped(tamper(members_of(file), marker), file)
    result = Result(tmp_path, 0, True, True, None, None, None, 1.0, [], {})

    for opened in (lambda: prunery.load(file), lambda: result.model, lambda: prunery.apply_recipe(Cnn(), tmp_path)):
        if tamper is with_pickled_weight:
            with pytest.raises(prunery.InputError, match=r"cannot load.*pickle"):
                opened()
        else:
            assert_close(opened().eval()(x), model(x))
    assert not marker.exists()

    with suppress(Exception):
        torch.export.load(file).module()(x)
    assert marker.exists(), "this torch no longer runs the code, so the case shows nothing"


def test_a_module_of_the_users_that_is_named_like_the_engine_stays_theirs(tmp_path, monkeypatch, request):
    file = saved(export_cnn(), tmp_path)
    (tmp_path / "pruning.py").write_text("MINE = True")
    monkeypatch.syspath_prepend(tmp_path)
    _reader.cache_clear()
    request.addfinalizer(_reader.cache_clear)
    with patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.partition(".")[0] == "pruning"]:
            del sys.modules[name]
        import pruning as mine

        assert prunery.load(file)(torch.randn(2, 3, 8, 8)).shape == (2, 5)
        assert sys.modules["pruning"] is mine and mine.MINE and sys.path[0] == str(tmp_path)
