"""Whether another search space or sampler finds better plans than ours, on ResNet-20 at half the MACs.

python -m benchmarks.samplers --data DIR --models DIR [--seeds 3] [--trials 22]

Each starts from the allocation and is judged by its best first-rung divergence. The seeds, data and number of sampled
trials are those of `benchmarks.ablation`, which gives the same figure for our own search.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from optuna.samplers import BaseSampler, GPSampler, TPESampler

from benchmarks.records import save
from benchmarks.workloads import Cifar
from pruning.plan import Plan
from search.local import LocalJob
from search.policy.allocation import Allocator
from search.space import Space
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.prepared_job import open_job

BUDGET = 0.5


def trends(space: Space, start: Plan, trial: optuna.Trial) -> Plan:
    """Three numbers for the whole model: how much late layers, residual streams and whole branches matter."""
    late, shared, depth = (trial.suggest_float(name, -1.5, 1.5) for name in ("late", "shared", "depth"))
    logs = (1 + shared) * np.array([entry.shared for entry in space.dimensions]), np.full(len(space.branches), depth)
    weights = [np.exp(log + late * np.linspace(-1, 1, len(log))) for log in logs]
    return Allocator(space, space.costs.share("macs")).allocate(BUDGET, *weights)


def widths(space: Space, start: Plan, trial: optuna.Trial) -> Plan:
    """Each width directly, near the allocation's, and then all scaled together onto the budget."""
    kept, dropped = space.encode(start)
    wanted = kept * np.exp([trial.suggest_float(entry.name, -0.25, 0.25) for entry in space.dimensions])
    share, options = space.costs.share("macs"), [np.array(entry.options) for entry in space.dimensions]
    for scale in np.arange(1.5, 0, -0.005):
        nearest = [among[np.abs(among - scale * width).argmin()] for among, width in zip(options, wanted, strict=True)]
        if share(np.array(nearest), dropped) <= BUDGET:
            break
    return space.decode(np.array(nearest), dropped)


VARIANTS: dict[str, tuple[Callable[[Space, Plan, optuna.Trial], Plan], Callable[..., BaseSampler]]] = {
    "trends, Gaussian process": (trends, partial(GPSampler, n_startup_trials=5)),
    "widths, TPE": (widths, partial(TPESampler, n_startup_trials=5, multivariate=True)),
}


def one_seed(files: tuple[Path, Path], folder: Path, seed: int, trials: int) -> dict[str, float]:
    spec = {"goal": {"macs": BUDGET}, "budget": {"trials": 1}, "fine_tune": False, "seed": seed}
    solo = LocalJob(JobSpec.model_validate(spec), files[0], folder, StepContext())
    space = solo.prepare(files[1]).space
    solo.search()
    job, allocation = open_job(solo.spec, solo.model, solo.prepared, solo.context)[0], solo.runs[0]
    start = allocation.order.plan

    def divergence(propose: Callable[[Space, Plan, optuna.Trial], Plan], trial: optuna.Trial) -> float:
        plan = propose(space, start, trial)
        cut = job.cutter.cut(plan)
        job.cutter.repair(cut, plan, job.calibration)
        return job.scorer.score(cut.network).divergence

    found = {"allocation": allocation.outcome.divergence}
    for name, (propose, sampler) in VARIANTS.items():
        study = optuna.create_study(sampler=sampler(seed=seed))
        study.optimize(partial(divergence, propose), trials)
        found[name] = min(study.best_value, found["allocation"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=22)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        cifar = Cifar(options.data, options.models, Path(folder))
        files = cifar.export(20), cifar.file("train")
        seeds = [one_seed(files, Path(folder) / str(seed), seed, options.trials) for seed in range(options.seeds)]
    means = {name: statistics.mean(seed[name] for seed in seeds) for name in seeds[0]}
    print(save("samplers", {"seeds": seeds, "means": means}))


if __name__ == "__main__":
    main()
