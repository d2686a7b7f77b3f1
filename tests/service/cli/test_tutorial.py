"""The commands and the script of docs/tutorial.md, on a tiny model in place of the hub's."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from tests.pruning.libraries.tiny import WORDS, saved, transformers

TUTORIAL = (Path(__file__).parents[3] / "docs/tutorial.md").read_text()
EXIT_CODES = {"met": 0, "missed": 3, "unsettled": 4}


def reviews(count):
    labels, random = np.arange(count) % 2, np.random.default_rng(count)
    words = [[*random.choice(["a", "film"], random.integers(1, 12)), ["bad", "good"][label]] for label in labels]
    return [" ".join(random.permutation(sentence)) for sentence in words], labels


def tokenizer():
    return transformers.DistilBertTokenizer({word: number for number, word in enumerate(WORDS)})


def trained_classifier():
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 40, "dim": 8, "hidden_dim": 8}
    config = transformers.DistilBertConfig(**sizes, n_layers=1, n_heads=2, initializer_range=0.3)
    model, (texts, labels) = transformers.DistilBertForSequenceClassification(config).eval(), reviews(64)
    batch, optimiser = tokenizer()(texts, padding=True, return_tensors="pt"), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        optimiser.zero_grad()
        model(**batch, labels=torch.tensor(labels)).loss.backward()
        optimiser.step()
    return model


def test_the_tutorial_leads_to_a_file_that_runs_in_a_script_without_torch(cli, folder, monkeypatch):
    monkeypatch.setenv("PRUNERY_ENGINE", "tests.service.brief_engine")
    saved(folder / "classifier", trained_classifier(), tokenizer())
    for name, count in (("train", 200), ("dev", 150)):
        rows = [f"{text}\t{label}\n" for text, label in zip(*reviews(count), strict=True)]
        (folder / f"{name}.tsv").write_text("sentence\tlabel\n" + "".join(rows))
    text = re.sub(r"hf:\S+", "classifier", TUTORIAL).replace("\\\n", "").replace("--minutes 8", "--trials 1")
    inspected, ran, checked = (cli(*shlex.split(line)) for line in re.findall(r"^prunery (.*)", text, re.MULTILINE))

    assert inspected.code == 0 and "distilbert.transformer.layer.0" in inspected.out
    report = json.loads((folder / "pruned/report.json").read_text())
    assert ran.code == EXIT_CODES[report["verdict"]] and "int8 alone" in ran.out, ran.err
    assert checked.code in EXIT_CODES.values() and "accuracy" in checked.out.lower(), checked.err
    script = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1] + "import sys; assert 'torch' not in sys.modules"
    used = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert used.returncode == 0 and used.stdout in ("0\n", "1\n"), used.stderr
