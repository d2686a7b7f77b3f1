import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import prunery
from pruning.archive.reader import read
from pruning.archive.writer import write
from tests.pruning.archive.models import Cnn, Text, export_cnn, export_text, saved, text_call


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
