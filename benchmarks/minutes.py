"""Whether the search repays its minutes, on six quick workloads.

python -m benchmarks.minutes [WORKLOAD...] --data DIR --models DIR [--minutes 2] [--seeds 2] [--resume]

Each is prepared once for a seed. Then two arms get the same minutes: the whole search, and the allocation with one
fine-tune by the default recipe. Both winners are scored on rows that neither saw.
"""

import argparse
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.ablation import paired
from benchmarks.gains import gains
from benchmarks.records import OUT, save
from benchmarks.workloads import Cifar, Inputs, imagenette, resnet
from pruning.archive.reader import read
from pruning.checkpoint import MODEL_FILE
from pruning.libraries import as_archive
from search.local import LocalJob
from search.policy.rounds import Round
from search.policy.schedule import decide
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.prepared_job import close_job, open_job

MOST_IN_VAIN = 0.2
MOST_HELD_OUT_ROWS = 500


def text(model: str, path: str) -> Callable[[Cifar], Inputs]:
    return lambda cifar: Inputs(model, model, cifar.data / path)


WORKLOADS: dict[str, tuple[Callable[[Cifar], Inputs], float]] = {
    "residual": (resnet(20, images=10_000), 0.5),
    "separable": (imagenette("timm:mobilenetv3_small_100.lamb_in1k"), 0.7),
    "imagenet": (imagenette("timm:resnet18.a1_in1k", 128), 0.6),
    "vision-transformer": (imagenette("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224), 0.7),
    "text-encoder": (text("hf:sentence-transformers/all-MiniLM-L6-v2", "stsb/train.csv"), 0.5),
    "language-model": (text("hf:distilbert/distilgpt2", "wikitext2/valid.txt"), 0.8),
}
"""Each with the share of its MACs to keep."""


def fixed_recipe(job: LocalJob) -> int:
    """It trains for as long as a finalist could, and is undone if it does harm."""
    start = time.monotonic()
    first = job.run(decide(job.spec, job.preparation, [], job.elapsed, 1))
    round_ = Round(job.spec, job.preparation, job.runs, job.elapsed + time.monotonic() - start, 1)
    notes = {"timing": first.outcome.timing, "divergence": first.outcome.loss, "earlier": first.outcome}
    changes = {"index": 1, "rung": 2, "timed": False, "previous": 0, "notes": round_.notes.model_copy(update=notes)}
    seconds = round_.end - round_.elapsed - round_.overhead_from(first)
    last = job.run(first.order.model_copy(update=changes | {"seconds": seconds}))
    return int(last.outcome.has_files)


def arm(job: LocalJob, search: Callable[[LocalJob], int]) -> dict[str, Any]:
    """What an earlier arm has cached or written is let go first."""
    close_job()
    for files in job.folder.glob("run-*"):
        shutil.rmtree(files)
    job.runs, job.elapsed, start = [], 0, time.monotonic()
    winner = search(job)
    seconds, opened = time.monotonic() - start, open_job(job.spec, job.model, job.prepared, job.context)[0]
    with torch.no_grad():
        rows = min(opened.effort.test, MOST_HELD_OUT_ROWS)
        score = opened.scorer_on(opened.splits.test, rows).score(read(job.files(winner) / MODEL_FILE))
    return {
        "seconds": round(seconds),
        "trials": sum(run.order.rung == 0 for run in job.runs),
        "held_out_divergence": round(score.divergence, 5),
        "held_out_metric": round(score.comparison.metric, 2),
        **gains(job.runs, winner),
    }


def measure(name: str, seed: int, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """The minutes are all for searching: neither preparing nor verifying is taken from them."""
    make, macs = WORKLOADS[name]
    inputs = make(Cifar(options.data, options.models, folder))
    spec = {"goal": {"macs": macs}, "budget": {"minutes": options.minutes}, "seed": seed, "data": inputs.options}
    model = as_archive(inputs.model, folder / "dense.pt2")
    job = LocalJob(JobSpec.model_validate(spec), model, folder / "search", StepContext("cpu"))
    job.prepare(inputs.data).space.verify_seconds = 0
    return {"search": arm(job, LocalJob.search), "fixed": arm(job, fixed_recipe)}


def summarise(jobs: dict[str, Any], minutes: float) -> dict[str, Any]:
    ratios = [job["search"]["held_out_divergence"] / job["fixed"]["held_out_divergence"] for job in jobs.values()]
    in_vain = max(job["search"]["seconds_in_vain"] for job in jobs.values()) / (60 * minutes)
    found: dict[str, Any] = {"most_in_vain": round(in_vain, 3), "in_vain_met": in_vain <= MOST_IN_VAIN}
    if len(ratios) > 1:
        mean, margin = paired([math.log(ratio) for ratio in ratios]).values()
        found["search_over_fixed"] = round(math.exp(mean), 3)
        found["interval"] = [round(math.exp(mean + side * margin), 3) for side in (-1, 1)]
        found["search_wins"] = bool(mean + margin < 0)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=2, help="for each arm")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--resume", action="store_true", help="keep the jobs that minutes.json has")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"There is no workload {', '.join(unknown)}.")
    earlier = json.loads((OUT / "minutes.json").read_text()) if options.resume else {"minutes": options.minutes}
    if earlier["minutes"] != options.minutes:
        parser.error(f"minutes.json was measured with --minutes {earlier['minutes']:g}.")
    jobs = earlier.get("jobs", {})
    for seed in range(options.seeds):
        for name in options.workloads or WORKLOADS:
            if (key := f"{name}, seed {seed}") not in jobs:
                with tempfile.TemporaryDirectory() as folder:
                    jobs[key] = measure(name, seed, options, Path(folder))
                print(key, json.dumps(jobs[key]), flush=True)
                save("minutes", {"minutes": options.minutes, **summarise(jobs, options.minutes), "jobs": jobs})
    print(summarise(jobs, options.minutes))


if __name__ == "__main__":
    main()
