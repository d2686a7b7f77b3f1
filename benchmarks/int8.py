"""Pruning and int8 together, against int8 alone and against pruning first and quantising afterwards.

python -m benchmarks.int8 ROW --data DIR --keep DIR [--minutes 15] [--speedup X] [--torch-pruning] [--home DIR]

The runtime's own quantiser goes first. The job's goal is a multiple of the speed-up that it reaches on this machine.
Every file is then scored and timed by stock tools, in turns. A file that is already in --keep is not made again.
"""

import argparse
import csv
import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import stock
from benchmarks.records import save
from benchmarks.stock import Feed, Labelled
from benchmarks.torch_pruning_int8 import prune_then_quantise
from pruning.libraries import fetch
from service.launch import running_server
from service.settings import Settings

IMAGENETTE_CLASSES = (0, 217, 482, 491, 497, 566, 569, 571, 574, 701)
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CALIBRATION_ROWS, VALIDATION_ROWS = 128, 300
TIMED_TOKENS = 9
"""What the job takes for a typical training sentence. int8 alone gives 2.7x at 7 tokens, and 2.2x at 10."""


@dataclass(frozen=True)
class Work:
    model: str
    job: dict[str, Any]
    """The data and options of the job. Its test data is read only to verify the winner."""
    train: Labelled
    validation: Labelled
    test: Labelled
    is_text: bool


def resnet18(data: Path) -> Work:
    mean, std = (
        np.array(values, np.float32)[:, None, None] for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    )

    def split(name: str, count: int | None = None) -> Labelled:
        with zipfile.ZipFile(data / "imagenette.zip") as archive:
            files = sorted(file for file in archive.namelist() if file.startswith(f"{name}/") and file.endswith("JPEG"))
            folders = sorted({file.split("/")[1] for file in files})
            files = np.random.default_rng(0).permutation(files)[:count].tolist()
            pixels = [np.asarray(Image.open(archive.open(file)).convert("RGB"), np.float32) for file in files]
        feeds = [{"x": np.ascontiguousarray((image.transpose(2, 0, 1) / 255 - mean) / std)[None]} for image in pixels]
        return Labelled(feeds, [folders.index(file.split("/")[1]) for file in files], list(IMAGENETTE_CLASSES))

    job = {
        "data": data / "imagenette.zip",
        "rescale": True,
        "spec": {"data": {"size": [176, 176], "classes": "present"}},
    }
    return Work("timm:resnet18.a1_in1k", job, split("train"), split("val", VALIDATION_ROWS), split("heldout"), False)


def distilbert(data: Path) -> Work:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)

    def split(name: str, rows: slice) -> Labelled:
        with (data / "sst2" / name).open(encoding="utf-8", newline="") as file:
            found = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[rows]
        encoded = (tokenizer(row["sentence"], return_tensors="np") for row in found)
        feeds = [{name: tokens[name] for name in ("input_ids", "attention_mask")} for tokens in encoded]
        return Labelled(feeds, [int(row["label"]) for row in found], [0, 1])

    train, validation = split("train.tsv", slice(CALIBRATION_ROWS)), split("train.tsv", slice(-VALIDATION_ROWS, None))
    job = {"data": data / "sst2" / "train.tsv", "test": data / "sst2" / "dev.tsv"}
    return Work(f"hf:{DISTILBERT}", job, train, validation, split("dev.tsv", slice(None)), True)


@dataclass(frozen=True)
class Row:
    work: Callable[[Path], Work]
    runtime: str
    times_int8: float
    """The goal, as a multiple of the speed-up of int8 alone."""


ROWS = {
    "resnet18": Row(resnet18, "onnxruntime", 2.5),
    "distilbert": Row(distilbert, "onnxruntime", 2.7),
    "resnet18-openvino": Row(resnet18, "openvino", 1.5),
    "distilbert-openvino": Row(distilbert, "openvino", 1.5),
}


def typical(data: Labelled) -> Feed:
    return sorted(data.feeds, key=lambda feed: next(iter(feed.values())).size)[len(data.feeds) // 2]


def run_job(work: Work, runtime: str, speedup: float, options: argparse.Namespace, out: Path) -> None:
    with running_server(Settings(home=options.home or options.keep / "home"), workers=1) as server:
        goal = {
            "speedup": speedup,
            "minutes": options.minutes,
            "precision": "auto",
            "runtime": runtime,
            "factorise": True,
        }
        job = server.client().submit(work.model, progress=False, **goal, **work.job).wait(progress=False)
        job.download(out)
        effort = {"seconds": round(job.state["elapsed_seconds"]), "trials": len(job.trials())}
        effort["preparing_seconds"] = round(job.state["preparation"]["seconds"])
    (out / "effort.json").write_text(json.dumps(effort))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keep", type=Path, required=True, help="the folder for every model file")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--speedup", type=float, help="in place of the row's multiple of int8 alone")
    parser.add_argument("--torch-pruning", action="store_true", help="add that peer; for the row resnet18")
    parser.add_argument("--home", type=Path, help="keep the job here, to open it on the dashboard")
    options = parser.parse_args()
    if options.torch_pruning and options.row != "resnet18":
        parser.error("--torch-pruning is written for the row resnet18")
    row, keep = ROWS[options.row], options.keep
    keep.mkdir(parents=True, exist_ok=True)
    work, suffix = row.work(options.data), ".xml" if row.runtime == "openvino" else ".onnx"
    files = {name: keep / f"{name}{suffix}" for name in ("dense", "int8")}
    calibration, timed = work.train.feeds[:CALIBRATION_ROWS], typical(work.train)
    timed = {name: np.ones((1, TIMED_TOKENS), np.int64) for name in timed} if work.is_text else timed

    if not files["int8"].exists():
        fetch(work.model, keep / "dense.pt2")
        stock.export(torch.export.load(keep / "dense.pt2"), files["dense"])
        if row.runtime == "openvino":
            stock.quantise_in_nncf(files["dense"], files["int8"], calibration, work.validation, work.is_text)
        else:
            stock.quantise_in_onnxruntime(files["dense"], files["int8"], None if work.is_text else calibration)
    if not (keep / "prunery").exists():
        # On a shared host the factor drifts, so the goal starts from the best of several timings.
        loaded = {name: stock.load(file) for name, file in files.items()}
        timings = (stock.latencies_ms(loaded, timed, 3) for _ in range(3))
        factor = max(ms["dense"] / ms["int8"] for ms in timings)
        goal = options.speedup or math.ceil(100 * row.times_int8 * factor) / 100
        print(f"int8 alone: {factor:.2f}x. The goal is {goal}x.", flush=True)
        run_job(work, row.runtime, goal, options, keep / "prunery")
    report = json.loads((keep / "prunery" / "report.json").read_text())
    files["prunery"] = keep / "prunery" / report["shipped"]
    if options.torch_pruning:
        files["torch-pruning"] = keep / "torch-pruning.onnx"
        if not files["torch-pruning"].exists():
            speedup, seconds = report["spec"]["goal"]["speedup"], options.minutes * 60
            prune_then_quantise(
                work.model, work.train, work.validation, files["dense"], speedup, seconds, files["torch-pruning"]
            )

    runs = {name: stock.load(file) for name, file in files.items()}
    assert report["timed_shapes"][0] == list(next(iter(timed.values())).shape)
    on_reported = stock.latencies_ms(runs, timed)
    on_test = stock.latencies_ms(runs, typical(work.test)) if work.is_text else on_reported
    results = {
        name: {
            "accuracy": work.test.accuracy(run),
            "speedup": round(on_reported["dense"] / on_reported[name], 2),
            "speedup_on_test_length": round(on_test["dense"] / on_test[name], 2),
            "latency_ms": round(on_reported[name], 2),
            "size_mb": stock.size_mb(files[name]),
        }
        for name, run in runs.items()
    }
    shown = {
        key: report[key] for key in ("goal_met", "speedup", "scale", "timed_shapes", "baselines", "dense", "pruned")
    }
    effort = json.loads((keep / "prunery" / "effort.json").read_text())
    job = effort | shown | {"goal": report["spec"]["goal"]["speedup"], "minutes": report["spec"]["budget"]["minutes"]}
    print(json.dumps(save(f"int8-{options.row}", {"runtime": row.runtime, "files": results, "job": job}), indent=1))


if __name__ == "__main__":
    main()
