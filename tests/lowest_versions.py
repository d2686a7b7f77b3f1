"""Whole jobs through the real command line. `make test-lowest` runs them on the lowest versions that are allowed."""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from packaging.requirements import Requirement
from packaging.version import Version

import prunery
from tests.nets import digits, trained
from tests.pruning.libraries import tiny

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_every_lower_bound_is_the_version_under_test():
    extras = (line for name in ("hub", "openvino", "postgres", "s3") for line in PROJECT["optional-dependencies"][name])
    wanted = map(Requirement, (*PROJECT["dependencies"], *extras))
    bounds = {one.name: Version(rule.version) for one in wanted for rule in one.specifier if rule.operator == ">="}

    assert {name: version(name) for name, least in bounds.items() if Version(version(name)) != least} == {}


def run(model, data, folder, *flags):
    out, program = folder / "out", Path(sys.executable).with_name("prunery")
    goal = ["--macs", "0.6", "--trials", "1"]
    subprocess.run(
        [program, "run", model, "--data", data, *goal, *flags, "--home", folder / "home", "--out", out], check=True
    )
    report = json.loads((out / "report.json").read_text())
    assert report["verified"] and report["onnx"]["written"] and (out / "report.html").exists()
    return out, report


def test_a_cnn_is_pruned_fine_tuned_and_quantised_for_onnx_runtime(tmp_path):
    x, y = digits()
    np.savez(tmp_path / "digits.npz", x=x, y=y)
    model = prunery.export(trained(), (torch.from_numpy(x[:2]),), tmp_path / "model.pt2")
    out, report = run(model, tmp_path / "digits.npz", tmp_path, "--precision", "int8")
    (scores,) = onnxruntime.InferenceSession(out / "model.onnx").run(None, {"x": x})

    assert report["quantisation"]["method"] == "static" and np.mean(scores.argmax(1) == y) > 0.9


def test_a_transformer_is_pruned_and_quantised_and_loads_in_its_library(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    config = transformers.BertConfig(vocab_size=9, max_position_embeddings=40, initializer_range=0.1, **sizes)
    folder = tiny.saved(tmp_path / "bert", transformers.BertForSequenceClassification(config), tiny.tokenizer())
    rows = np.random.default_rng(0).choice(tiny.WORDS[5:], (400, 9))
    (tmp_path / "texts.csv").write_text("\n".join(["text", *map(" ".join, rows)]))
    out, report = run(folder, tmp_path / "texts.csv", tmp_path, "--precision", "int8", "--no-fine-tune")
    inputs = tiny.tokenizer()(["a good film"], return_tensors="pt")
    session = onnxruntime.InferenceSession(out / "model.onnx")
    (scores,) = session.run(None, {given.name: inputs[given.name].numpy() for given in session.get_inputs()})
    pruned = transformers.AutoModelForSequenceClassification.from_pretrained(out / "pretrained", trust_remote_code=True)

    assert report["quantisation"]["int8_layers"]
    np.testing.assert_allclose(scores, pruned(**inputs).logits.detach(), atol=0.2)
