import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from service.cli import models

FACTORY = """
from torch import nn
from pruning import WIDTH

def build():
    print("building")
    return nn.Sequential(nn.Linear(4, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2))

def broken():
    raise OSError("no checkpoint")
"""


@pytest.fixture
def mlp(folder):
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    return prunery.export(model, torch.randn(1, 4), folder / "mlp.pt2")


@pytest.fixture
def factory(folder):
    """The user's folder has a module named like one of ours, and the factory imports it."""
    (folder / "pruning.py").write_text("WIDTH = 24")
    (folder / "net.py").write_text(FACTORY)


def test_inspect_shows_groups_and_locks(cli, mlp):
    ran = cli("inspect", mlp)
    assert ran.code == 0 and re.search(r"Groups that can be cut\n.*\n.*\n *0 +32 ", ran.out)
    assert "What cannot be cut" in ran.out
    assert json.loads(cli("inspect", mlp, "--json", "--keep", "0").out)["groups"] == []


def test_prune_writes_a_result_and_replaces_one_only_when_told(cli, mlp, folder):
    ran = cli("prune", mlp, "--ratio", 0.5, "--out", "out")
    assert ran.code == 0 and re.search(r"MACs +192 +96 +50\.0% kept", ran.out)
    assert cli("prune", mlp, "--ratio", 0.75, "--out", "out").code == 2
    ran = cli("prune", "out/model.pt2", "--ratio", 0.5, "--out", "out", "--overwrite")
    assert ran.code == 2 and "would replace its own input: out/model.pt2" in ran.err
    ran = cli("prune", mlp, "--ratio", 0.75, "--out", "out", "--overwrite", "--json")
    assert json.loads(ran.out)["pruned"]["macs"] == 48
    assert prunery.load("out").get_parameter("0.weight").shape == (8, 4)


def test_a_state_dict_is_refused_and_leaves_no_folder(cli, folder):
    torch.save(nn.Linear(2, 2).state_dict(), "weights.pth")
    ran = cli("prune", "weights.pth", "--ratio", 0.5, "--out", "out")
    assert ran.code == 2 and "bare state dict" in ran.err and "torch.export.save" in ran.err
    assert not (folder / "out").exists()


def test_a_factory_runs_in_its_own_process(cli, factory):
    ran = cli("inspect", "net.py:build", "--input-shape", "4", "--json")
    assert [group["width"] for group in json.loads(ran.out)["groups"]] == [24]
    assert "building" in ran.err


def test_a_factory_that_raises_is_bad_input(cli, factory):
    ran = cli("inspect", "net.py:broken")
    assert ran.code == 2 and "net.py raised OSError: no checkpoint" in ran.err
    assert "names no factory" in cli("inspect", "net.py").err


def test_only_data_that_is_ready_for_the_model_gives_a_factory_its_shape(folder):
    np.savez("ready.npz", x=np.zeros((5, 3, 8, 8), np.float32))
    np.savez("pixels.npz", x=np.zeros((5, 8, 8, 3), np.uint8))
    shapes = [models._shape_in(folder / name) for name in ("ready.npz", "pixels.npz", "data.npz")]
    assert shapes == [[3, 8, 8], None, None]
