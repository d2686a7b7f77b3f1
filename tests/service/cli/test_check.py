"""`prunery check` and `prunery.check`, on a result that no job made."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import prunery
from pruning.options import CutOptions
from pruning.runtimes.options import LatencyOptions
from search.steps.offline import prune_once
from tests.nets import digits, trained

X, Y = (array[-300:] for array in digits())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    np.savez(folder / "new.npz", x=X, y=Y)
    prunery.export(trained(), (torch.from_numpy(X[:2]),), folder / "dense.pt2")
    prune_once(folder / "dense.pt2", 0.5, CutOptions(), LatencyOptions(), folder / "result")
    return folder


def wrong_rows(model):
    return model(torch.from_numpy(X)).argmax(1).numpy() != Y


def test_the_command_exits_by_the_verdict_and_leaves_the_result_alone(folder):
    before = {path: path.read_bytes() for path in (folder / "result").iterdir()}
    line = "check result --against dense.pt2 --data new.npz --max-drop 1 --out gate --json"
    command = [sys.executable, "-c", "from service.cli import main; main()", *line.split()]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    report = json.loads(ended.stdout)

    assert (ended.returncode, report["verdict"], report["samples"]) == (3, "missed", 300), ended.stderr
    assert report["pruned"]["metric"] == pytest.approx(100 - 100 * wrong_rows(prunery.load(folder / "result")).mean())
    with (folder / "gate" / "changed.csv").open(encoding="utf-8") as file:
        assert len(list(csv.DictReader(file))) == report["changed"]["count"] > 0
    assert {path: path.read_bytes() for path in (folder / "result").iterdir()} == before


def test_python_takes_a_module_and_a_dataset(folder):
    data = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    report = prunery.check(folder / "result", against=trained(), data=data, progress=False)

    assert (report["verdict"], report["goal_met"]) == (None, False)
    assert report["dense"]["metric"] == pytest.approx(100 - 100 * wrong_rows(trained()).mean())


def test_the_report_of_a_check_never_replaces_a_result(folder):
    with pytest.raises(prunery.InputError, match="holds a result"):
        prunery.check(folder, folder / "dense.pt2", folder / "new.npz", out=folder / "result", progress=False)


def test_a_folder_that_is_no_result_is_refused(folder):
    with pytest.raises(prunery.InputError, match=r"has no report\.json"):
        prunery.check(folder, against=folder / "dense.pt2", data=folder / "new.npz", progress=False)
