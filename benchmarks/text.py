"""A trimmed vocabulary, a reranker and an old index. Each is one `prunery run`, checked by stock libraries.

python -m benchmarks.text ROW --data DIR --keep DIR [further flags of prunery run]

A job in --keep is not run again.
"""

import argparse
import csv
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from scipy.stats import spearmanr
from tokenizers import Tokenizer

from benchmarks import stock
from benchmarks.records import save
from pruning.libraries import fetch

MULTILINGUAL = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER, EMBEDDER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2", "hf:sentence-transformers/all-MiniLM-L6-v2"
TEST_ARTICLES, RERANKED, TIMES_INT8 = 4, 16, 1.5
Run = Callable[..., dict[str, Any]]


def sts(data: Path) -> list[Any]:
    return ["--data", data / "stsb/train.csv", "--val", data / "stsb/dev.csv", "--test", data / "stsb/test.csv"]


def vocabulary(run: Run, data: Path, keep: Path) -> dict[str, Any]:
    """The test pairs go from raw text through the shipped tokenizer.json and model.onnx, and through pretrained/."""
    from sentence_transformers import SentenceTransformer

    report, out = (
        run(MULTILINGUAL, *sts(data), "--trim-vocabulary", "--precision", "int8", "--size-mb", 38),
        keep / "out",
    )
    with (data / "stsb/test.csv").open(encoding="utf-8", newline="") as file:
        *texts, scores = zip(*csv.reader(file), strict=True)
    tokenizer, session = (
        Tokenizer.from_file(str(out / "tokenizer.json")),
        onnxruntime.InferenceSession(out / "model.onnx"),
    )

    def embed(text: str) -> np.ndarray:
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(["sentence_embedding"], {each.name: feed[each.name] for each in session.get_inputs()})[0][0]

    def spearman(encode: Callable[[list[str]], Any]) -> float:
        first, second = (torch.as_tensor(np.array(encode(list(side)))) for side in texts)
        return round(100 * spearmanr(torch.cosine_similarity(first, second), list(map(float, scores))).statistic, 2)

    library = SentenceTransformer(str(out / "pretrained"), trust_remote_code=report["pretrained"] == "loader")
    return {
        "mb_with_tokenizer": round(
            sum((out / name).stat().st_size for name in ("model.onnx", "tokenizer.json")) / 1e6, 1
        ),
        "onnxruntime": spearman(lambda side: list(map(embed, side))),
        "sentence_transformers": spearman(library.encode),
    }


def reranker(run: Run, data: Path, keep: Path) -> dict[str, Any]:
    """The goal is a multiple of what the stock tools' fused int8 file gives."""
    articles = json.loads((data / "xquad.en.json").read_text(encoding="utf-8"))["data"]
    for name, part in (("train", articles[: -TEST_ARTICLES * 2]), ("test", articles[-TEST_ARTICLES * 2 :])):
        # Half of the test articles only supply candidates.
        for paragraph in (
            each for article in part[:TEST_ARTICLES] * (name == "test") for each in article["paragraphs"]
        ):
            paragraph["qas"] = paragraph["qas"][:1]
        (keep / f"{name}.json").write_text(json.dumps({"data": part}))
    files = {name: keep / f"{name}.onnx" for name in ("dense", "int8")}
    fetch(RERANKER, keep / "dense.pt2")
    stock.quantise_in_onnxruntime(
        stock.export(torch.export.load(keep / "dense.pt2"), files["dense"]), files["int8"], None
    )

    def speedups(length: int) -> dict[str, float]:
        feed = {
            name: np.ones((RERANKED, length), np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")
        }
        found = stock.latencies_ms({name: stock.load(file) for name, file in files.items()}, feed, 3, turns=3)
        return {name: round(found["dense"] / ms, 2) for name, ms in found.items()}

    flags = ["--task", "ranking", "--precision", "auto", "--factorise", "--batch", RERANKED]
    goal = round(TIMES_INT8 * speedups(256)["int8"], 2)
    report = run(RERANKER, "--data", keep / "train.json", "--test", keep / "test.json", *flags, "--speedup", goal)
    files["prunery"] = keep / "out/model.onnx"
    return {"speedups": speedups(report["timed_shapes"][0][1])}


def old_index(run: Run, data: Path, keep: Path) -> dict[str, Any]:
    run(EMBEDDER, *sts(data), "--task", "old-index", "--speedup", 1.5, "--runtime", "onnxruntime")
    return {}


ROWS = {"vocabulary": vocabulary, "reranker": reranker, "old-index": old_index}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keep", type=Path, required=True)
    (options, more), report = parser.parse_known_args(), dict[str, Any]()
    (keep := options.keep).mkdir(parents=True, exist_ok=True)

    def run(*arguments: Any) -> dict[str, Any]:
        if not (keep / "out/report.json").exists():
            command = [sys.executable, "-c", "from service.cli import main; main()", "run", *arguments, *more]
            subprocess.run(list(map(str, [*command, "--home", keep / "home", "--out", keep / "out"])), check=False)
        report.update(json.loads((keep / "out/report.json").read_text()))
        return report

    checked = ROWS[options.row](run, options.data, keep)
    shown = ("verdict", "metric_name", "samples", "speedup", "vocabulary", "pretrained", "dense", "pruned", "baselines")
    print(save(f"text-{options.row}", {"flags": more, **checked, **{name: report[name] for name in shown}}))


if __name__ == "__main__":
    main()
