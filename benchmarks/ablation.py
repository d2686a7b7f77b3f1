"""What the allocation and Optuna each add to a mix of cuts, with no fine-tuning.

python -m benchmarks.ablation WORKLOAD... --data DIR --models DIR [--trials 24] [--macs 0.35]

One search gives three plans: the uniform cut, the first allocation, and the best of all its trials on the validation
data. Each is then scored on rows that the search never saw. So is the allocation, repaired with a fixed ridge, and
made warier of pairs: by as much as if a matrix's pair were repaired no better than a wide kernel's.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.minutes import MOST_HELD_OUT_ROWS, WORKLOADS
from benchmarks.records import save
from benchmarks.workloads import Cifar
from pruning.libraries import as_archive
from pruning.modifiers.factorise import _KERNEL_HARM, _MATRIX_HARM
from pruning.plan import Plan
from search.local import LocalJob
from search.policy.cutting import Cutting
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.prepared_job import close_job


def measure(name: str, options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    inputs = WORKLOADS[name][0](Cifar(options.data, options.models, folder))
    budget = {"trials": options.trials}
    spec = {"goal": {"macs": options.macs}, "budget": budget, "fine_tune": False, "cuts": {"factorise": True}}
    dense = as_archive(inputs.model, folder / "dense.pt2")
    job = LocalJob(JobSpec.model_validate(spec | {"data": inputs.options}), dense, folder, StepContext())
    job.prepare(inputs.data, test=inputs.test)
    job.search()
    allocation, uniform, *sampled = job.runs
    best, opened = min([allocation, *sampled], key=lambda run: run.outcome.divergence), job.open()
    scorer = opened.scorer_on(opened.splits.test, MOST_HELD_OUT_ROWS)

    def held_out(plan: Plan) -> dict[str, float]:
        score = scorer.score(opened.cutter.cut(plan, opened.calibration_for(plan)).network)
        return {"divergence": round(score.divergence, 5), "metric": round(score.comparison.metric, 2)}

    plans = {
        "uniform": held_out(uniform.step.plan),
        "allocation": held_out(allocation.step.plan),
        "optuna": held_out(best.step.plan),
    }
    with patch("pruning.repair.refit._STIFFNESS", 0):
        plans["allocation, with a fixed ridge"] = held_out(allocation.step.plan)
    wary = Cutting(job.state).cut(options.macs, "optuna", {"factorise": math.log(_KERNEL_HARM / _MATRIX_HARM)})
    plans["allocation, warier of pairs"] = held_out(wary.plan) if wary else plans["allocation"]
    close_job()
    return {"trials": len(job.runs), "macs": options.macs, "plans": plans}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--macs", type=float, default=0.35)
    options = parser.parse_args()
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            print(name, save(f"ablation-{name}", measure(name, options, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
