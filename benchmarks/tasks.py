"""Embeddings, named entities and question answering: one `prunery run` each, scored again with the field's libraries.

python -m benchmarks.tasks ROW --data DIR --keep DIR [--minutes 10] [further flags of prunery run]

The dense model is run by its own library, and model.onnx by ONNX Runtime. A job in --keep is not run again.
"""

import argparse
import csv
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.records import save
from pruning.archive.reader import read
from pruning.data_options import DataOptions
from pruning.tasks.prepared_data import open_splits, prepare_splits, stored_rows
from search.steps.screening import leave_out_seen_test_rows

Forward = Callable[[Any], dict[str, np.ndarray]]
"""From one tokenised sample to the outputs by name."""
Scores = dict[str, dict[str, float]]
"""By set of rows, then by figure."""
AGREEMENT = 0.1
"""The points by which the report's figures may differ from the libraries'."""
LONGEST_ANSWER = 30


def in_onnxruntime(path: Path) -> Forward:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    inputs, outputs = ([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))
    return lambda tokens: dict(zip(outputs, session.run(None, {name: tokens[name] for name in inputs}), strict=True))


def in_transformers(model: Any) -> Forward:
    @torch.no_grad()
    def forward(tokens: Any) -> dict[str, np.ndarray]:
        inputs = {name: torch.from_numpy(values) for name, values in tokens.items()}
        return {name: values.numpy() for name, values in model(**inputs).items()}

    return forward


def similarity(name: str, path: Path, pruned: Forward, sets: dict[str, np.ndarray]) -> Scores:
    from scipy.stats import spearmanr
    from sentence_transformers import SentenceTransformer
    from sklearn.neighbors import NearestNeighbors

    with path.open(encoding="utf-8", newline="") as file:
        pairs = list(csv.reader(file))
    texts, truth = [text for pair in pairs for text in pair[:2]], np.array([float(pair[2]) for pair in pairs])
    model = SentenceTransformer(name, device="cpu")
    tokens = (model.tokenizer(text, return_tensors="np", truncation=True) for text in texts)
    vectors = {
        "dense": model.encode(texts),
        "pruned": np.vstack([pruned(each)["sentence_embedding"] for each in tokens]),
    }

    def score(rows: np.ndarray) -> dict[str, float]:
        firsts = rows[rows % 2 == 0]
        cosines = {side: (values[firsts] * values[firsts + 1]).sum(1) for side, values in vectors.items()}
        nearest = (NearestNeighbors(n_neighbors=10).fit(values[rows]).kneighbors()[1] for values in vectors.values())
        recall = 10 * np.mean([len(set(dense) & set(ours)) for dense, ours in zip(*nearest, strict=True)])
        found = {side: 100 * spearmanr(values, truth[firsts // 2]).statistic for side, values in cosines.items()}
        return found | {"neighbour_recall": recall}

    return {title: score(rows) for title, rows in (sets | {"whole_file": np.arange(len(texts))}).items()}


def named_entities(name: str, path: Path, pruned: Forward, sets: dict[str, np.ndarray]) -> Scores:
    from seqeval.metrics import f1_score
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    blocks = (block.splitlines() for block in path.read_text(encoding="utf-8").split("\n\n"))
    sentences = [words for lines in blocks if (words := [x.split() for x in lines if x and "-DOCSTART-" not in x])]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForTokenClassification.from_pretrained(name)

    def tags(forward: Forward, row: int) -> list[str]:
        tokens = tokenizer([word for word, _ in sentences[row]], is_split_into_words=True, return_tensors="np")
        best = forward(tokens)["logits"][0].argmax(1)
        return [model.config.id2label[best[tokens.word_to_tokens(word).start]] for word in range(len(sentences[row]))]

    sides = {"dense": in_transformers(model), "pruned": pruned}
    predicted = {side: {row: tags(forward, row) for row in sets["held_out"]} for side, forward in sides.items()}
    return {
        title: {
            side: 100 * f1_score([[tag for _, tag in sentences[row]] for row in rows], [found[row] for row in rows])
            for side, found in predicted.items()
        }
        for title, rows in sets.items()
    }


def answers(name: str, path: Path, pruned: Forward, sets: dict[str, np.ndarray]) -> Scores:
    from torchmetrics.functional.text import squad
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    paragraphs = [each for article in json.loads(path.read_bytes())["data"] for each in article["paragraphs"]]
    questions = [(asked, paragraph["context"]) for paragraph in paragraphs for asked in paragraph["qas"]]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForQuestionAnswering.from_pretrained(name)

    def f1(forward: Forward, row: int) -> float:
        asked, context = questions[row]
        tokens = tokenizer(asked["question"], context, truncation="only_second", return_tensors="np")
        outputs, inside = forward(tokens), [at for at, part in enumerate(tokens.sequence_ids()) if part == 1]
        spans = (
            (first, last) for first in inside for last in range(first, min(first + LONGEST_ANSWER, inside[-1] + 1))
        )
        first, last = max(
            spans, key=lambda span: outputs["start_logits"][0, span[0]] + outputs["end_logits"][0, span[1]]
        )
        answer = context[tokens.token_to_chars(first).start : tokens.token_to_chars(last).end]
        truth = {"id": "1", "answers": {"text": [true["text"] for true in asked["answers"]]}}
        return float(squad({"id": "1", "prediction_text": answer}, truth)["f1"])

    sides = {"dense": in_transformers(model), "pruned": pruned}
    each = {side: {row: f1(forward, row) for row in sets["held_out"]} for side, forward in sides.items()}
    return {
        title: {side: np.mean([found[row] for row in rows]) for side, found in each.items()}
        for title, rows in sets.items()
    }


@dataclass(frozen=True)
class Row:
    model: str
    files: dict[str, str]
    """By flag, in the order data, validation, test."""
    goal: str
    allowed_drop: float
    score: Callable[[str, Path, Forward, dict[str, np.ndarray]], Scores]


STSB = {"--data": "stsb/train.csv", "--val": "stsb/dev.csv", "--test": "stsb/test.csv"}
ROWS = {
    "minilm": Row("sentence-transformers/all-MiniLM-L6-v2", STSB, "--runtime onnxruntime --speedup 2", 1.5, similarity),
    "ner": Row("dslim/bert-base-NER", {"--data": "wikigold.conll"}, "--macs 0.6", 3, named_entities),
    "squad": Row(
        "distilbert/distilbert-base-cased-distilled-squad", {"--data": "xquad.en.json"}, "--macs 0.6", 3, answers
    ),
}


def run_job(row: Row, options: argparse.Namespace, more: list[str]) -> None:
    """Prints the command's lines with the second at which each came."""
    files = [word for flag, name in row.files.items() for word in (flag, str(options.data / name))]
    words = ["run", f"hf:{row.model}", *files, *row.goal.split(), "--minutes", f"{options.minutes:g}", *more]
    places = ["--out", str(options.keep / "pruned"), "--home", str(options.keep / "home")]
    print("prunery", shlex.join([*words, *places]), flush=True)
    command, start = [Path(sys.executable).with_name("prunery"), *words, *places], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            print(f"{time.monotonic() - start:4.0f} {line}", end="", flush=True)
    if not (options.keep / "pruned" / "report.json").exists():
        raise SystemExit(f"The job left no report, and exited with {process.returncode}.")
    (options.keep / "job.json").write_text(json.dumps({"seconds": round(time.monotonic() - start), "flags": more}))


def unseen_rows(files: list[Path], out: Path, report: dict[str, Any]) -> dict[str, np.ndarray]:
    """By their place in the last file: all that were held out for the test, and those that the job scored."""
    data, validation, test = [*files, None, None][:3]
    seed = report["spec"]["seed"]
    with tempfile.TemporaryDirectory() as name:
        prepare_splits(read(out / "model.pt2"), data, validation, test, DataOptions(), seed, folder := Path(name))
        leave_out_seen_test_rows(folder)
        rows, scored = stored_rows(folder)["test"].rows, open_splits(folder).test.draw(report["samples"], seed)
    return {"held_out": rows, "reported": np.sort(rows[scored])}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keep", type=Path, required=True, help="the folder for the job and its files")
    parser.add_argument("--minutes", type=float, default=10)
    options, more = parser.parse_known_args()
    row, out = ROWS[options.row], options.keep / "pruned"
    if not (options.keep / "job.json").exists():
        run_job(row, options, more)
    report, files = json.loads((out / "report.json").read_text()), [options.data / name for name in row.files.values()]
    sets = unseen_rows(files, out, report)
    scores = row.score(row.model, files[-1], in_onnxruntime(out / "model.onnx"), sets)
    judged = scores.get("whole_file", scores["held_out"])
    agrees = all(abs(report[side]["metric"] - scores["reported"][side]) < AGREEMENT for side in ("dense", "pruned"))
    shown = {
        key: report[key]
        for key in ("goal_met", "metric_name", "samples", "drop_interval", "speedup", "dense", "pruned")
    }
    results = {
        "job": json.loads((options.keep / "job.json").read_text())
        | {"minutes": report["spec"]["budget"]["minutes"]}
        | shown,
        "held_out_rows": len(sets["held_out"]),
        "libraries": {title: {key: round(float(x), 2) for key, x in each.items()} for title, each in scores.items()},
        "report_agrees": agrees,
        "met": bool(report["goal_met"] and judged["dense"] - judged["pruned"] <= row.allowed_drop),
    }
    print(json.dumps(save(f"tasks-{options.row}", results), indent=1))
    if not agrees:
        raise SystemExit("The report's figures differ from the libraries'.")


if __name__ == "__main__":
    main()
