"""What the allocation and Optuna each add, on ResNet-20 at half the MACs.

python -m benchmarks.ablation --data DIR --models DIR [--seeds 3] [--trials 24] [--steps 250]

For each seed, one search gives three plans: the uniform cut, the allocation, and the best after Optuna's trials. Each
gets the same repair and fine-tune. Two of Optuna's other trials do too, to show how well repair alone ranks plans.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

from benchmarks.records import save
from benchmarks.workloads import Cifar
from search.local import LocalJob
from search.runs import Run, Slice, Train
from search.spec import JobSpec
from search.steps.context import StepContext

PAIRS = (("allocation", "uniform"), ("optuna", "allocation"))
FIGURES = ("accuracy", "accuracy_on_last_7000", "repaired_divergence", "divergence")


def one_seed(cifar: Cifar, files: tuple[Path, Path], seed: int, options: argparse.Namespace) -> dict[str, Any]:
    spec = {"goal": {"macs": 0.5}, "budget": {"trials": options.trials}, "fine_tune": False, "seed": seed}
    job = LocalJob(JobSpec.model_validate(spec), files[0], cifar.folder / f"seed-{seed}", StepContext(options.device))
    job.prepare(files[1])
    job.search()
    allocation, uniform, *sampled = job.runs
    ranked = sorted([allocation, *sampled], key=lambda run: run.outcome.divergence)
    plans = {"uniform": uniform, "allocation": allocation, "optuna": ranked[0]}
    plans |= {"median": ranked[len(ranked) // 2], "worst": ranked[-1]}

    def fine_tuned(run: Run) -> dict[str, float]:
        place = {"index": len(job.runs), "trial": run.step.trial, "plan": run.step.plan}
        recipe, piece = job.preparation.space.recipe, Slice(first=len(job.runs))
        final = job.run(Train(**place, recipe=recipe, slice=piece, steps=options.steps, earlier=run.outcome))
        return {
            "trial": run.step.trial,
            "repaired_divergence": run.outcome.divergence,
            "divergence": final.outcome.divergence,
            **cifar.accuracy(torch.export.load(job.files(final.step.index) / "model.pt2").module()),
        }

    distinct = {run.step.trial: run for run in plans.values()}
    results = {trial: fine_tuned(run) for trial, run in distinct.items()}
    return {name: results[run.step.trial] for name, run in plans.items()}


def paired(gaps: list[float]) -> dict[str, float]:
    """The mean, and half the width of its 95% t interval."""
    return {"mean": statistics.mean(gaps), "margin": stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)}


def summarise(seeds: list[dict[str, Any]]) -> dict[str, Any]:
    distinct = [list({plan["trial"]: plan for plan in seed.values()}.values()) for seed in seeds]

    def correlation(figure: str, sign: int) -> float:
        columns = [[[plan[name] for plan in plans] for name in ("repaired_divergence", figure)] for plans in distinct]
        return sign * float(np.mean([stats.spearmanr(*pair).statistic for pair in columns]))

    return {
        "means": {
            name: {figure: statistics.mean(seed[name][figure] for seed in seeds) for figure in FIGURES}
            for name in seeds[0]
        },
        "gains": {
            f"{new} over {old}": {
                figure: paired([seed[new][figure] - seed[old][figure] for seed in seeds]) for figure in FIGURES
            }
            for new, old in PAIRS
        },
        "rank_correlation": {"divergence": correlation("divergence", 1), "accuracy": correlation("accuracy", -1)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cifar = Cifar(options.data, options.models, Path(folder))
        files = cifar.export(20), cifar.file("train")
        seeds = [one_seed(cifar, files, seed, options) for seed in range(options.seeds)]
    print(save("ablation", {"seeds": seeds, **summarise(seeds)}))


if __name__ == "__main__":
    main()
