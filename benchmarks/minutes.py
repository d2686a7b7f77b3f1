"""This search against that of another commit, at equal minutes, on six quick workloads.

python -m benchmarks.minutes [WORKLOAD...] --against COMMIT --data DIR --models DIR [--minutes 1.5] [--seeds 1]

The two run side by side, each on half of the cores. This checkout then scores both winners on rows that neither saw.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy import stats

from benchmarks.checkouts import ROOT, THREADS, checked_out, environment
from benchmarks.records import save
from benchmarks.workloads import TUNING_IMAGES, Cifar, Inputs, imagenette, resnet
from pruning.archive.reader import read
from search.records import Preparation
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.prepared_job import close_job, open_job

MOST_HELD_OUT_ROWS = 300


def text(model: str, train: str, test: str) -> Callable[[Cifar], Inputs]:
    return lambda cifar: Inputs(model, model, cifar.data / train, test=cifar.data / test)


def residual(cifar: Cifar) -> Inputs:
    return replace(resnet(20, images=10_000)(cifar), test=cifar.file("test", slice(TUNING_IMAGES)))


WORKLOADS: dict[str, tuple[Callable[[Cifar], Inputs], float]] = {
    "residual": (residual, 0.5),
    "separable": (imagenette("timm:mobilenetv3_small_100.lamb_in1k"), 0.7),
    "imagenet": (imagenette("timm:resnet18.a1_in1k", 128), 0.6),
    "vision-transformer": (imagenette("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224), 0.7),
    "text-encoder": (text("hf:sentence-transformers/all-MiniLM-L6-v2", "stsb/train.csv", "stsb/test.csv"), 0.5),
    "language-model": (text("hf:distilbert/distilgpt2", "wikitext2/valid.txt", "wikitext2/test.txt"), 0.8),
}
"""Each with the share of its MACs to keep."""


def start(checkout: Path, inputs: Inputs, spec: dict[str, Any], folder: Path) -> subprocess.Popen:
    request = {"model": inputs.model, "data": inputs.data, "test": inputs.test, "spec": spec, "threads": THREADS}
    command = [
        sys.executable,
        ROOT / "benchmarks/minutes_job.py",
        json.dumps(request | {"folder": folder}, default=str),
    ]
    return subprocess.Popen(command, env=environment(checkout, folder))


def measure(name: str, seed: int, other: Path, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    make, macs = WORKLOADS[name]
    inputs = make(Cifar(options.data.resolve(), options.models, folder))
    spec = {"goal": {"macs": macs}, "budget": {"minutes": options.minutes}, "seed": seed, "data": inputs.options}
    arms = {arm: start(checkout, inputs, spec, folder / arm) for arm, checkout in (("ours", ROOT), ("theirs", other))}
    if failed := [arm for arm, process in arms.items() if process.wait()]:
        sys.exit(f"{name} failed in: {', '.join(failed)}")
    results = {arm: json.loads((folder / arm / "result.json").read_text()) for arm in arms}
    preparation, dense = Preparation.model_validate(results["ours"]["preparation"]), Path(results["ours"]["dense"])
    job = open_job(JobSpec.model_validate(spec), dense, folder / "ours/prepared", preparation, StepContext())
    scorer = job.scorer_on(job.splits.test, min(job.effort.test, MOST_HELD_OUT_ROWS))
    for arm, result in results.items():
        score = scorer.score(read(Path(result["winner"])))
        figures = {"held_out_divergence": round(score.divergence, 5), "metric": round(score.comparison.metric, 2)}
        results[arm] = {key: result[key] for key in ("seconds", "trials", "steps")} | figures
    close_job()
    return results


def summarise(jobs: dict[str, Any]) -> dict[str, Any]:
    logs = [
        math.log(job["ours"]["held_out_divergence"] / job["theirs"]["held_out_divergence"]) for job in jobs.values()
    ]
    if len(logs) < 2:
        return {}
    mean, margin = sum(logs) / len(logs), stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    interval = [round(math.exp(mean + side * margin), 3) for side in (-1, 1)]
    return {"ours_over_theirs": round(math.exp(mean), 3), "interval": interval}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--against", required=True, metavar="COMMIT")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=1.5, help="for each job")
    parser.add_argument("--seeds", type=int, default=1)
    options, jobs = parser.parse_args(), {}
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"There is no workload {', '.join(unknown)}.")
    with checked_out(options.against) as other:
        for seed in range(options.seeds):
            for name in options.workloads or WORKLOADS:
                with tempfile.TemporaryDirectory() as folder:
                    jobs[key := f"{name}, seed {seed}"] = measure(name, seed, other, options, Path(folder))
                print(key, json.dumps(jobs[key]), flush=True)
                save(
                    "minutes", {"against": options.against, "minutes": options.minutes, **summarise(jobs), "jobs": jobs}
                )
    print(summarise(jobs))


if __name__ == "__main__":
    main()
