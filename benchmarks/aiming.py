"""How near its aim the first trial's speed lies, with and without the drafts that preparing times for the goal.

python -m benchmarks.aiming --data DIR --models DIR

Both plans come from one preparation. Each is then built as it would ship, and timed against the dense model.
"""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.minutes import WORKLOADS
from benchmarks.records import save
from benchmarks.workloads import Cifar
from pruning.libraries import as_archive
from search.local import LocalJob
from search.policy.cutting import Cutting
from search.spec import JobSpec
from search.steps import shipping
from search.steps.context import StepContext
from search.steps.latency_probes import time_aimed_plans
from search.steps.stopwatch import FINAL

GOALS = {"residual": 2.0, "imagenet": 2.5, "text-encoder": 2.2}
SPEC = {"budget": {"minutes": 4}, "cuts": {"factorise": True}, "latency": {"runtime": "onnxruntime"}}


def measure(name: str, cifar: Cifar) -> dict[str, float]:
    inputs = WORKLOADS[name][0](cifar)
    spec = JobSpec.model_validate(SPEC | {"goal": {"speedup": GOALS[name]}, "data": inputs.options})
    job = LocalJob(spec, as_archive(inputs.model, cifar.folder / "dense.pt2"), cifar.folder, StepContext())
    with patch("search.steps.search_space.time_aimed_plans"):
        space = job.prepare(inputs.data, test=inputs.test).space
    opened, aim = job.open(), Cutting(job.state).goal_cost

    def speedup() -> float:
        plan = Cutting(job.state).cut(aim, "allocated", {}).plan
        shipping.build(opened, opened.cutter.cut(plan).network, plan.scheme, folder := cifar.folder / "built")
        return round(opened.stopwatch.time_files(folder, FINAL).speedup, 2)

    without = speedup()
    time_aimed_plans(opened, space, aim, float("inf"))
    return {"aim": round(1 / aim, 2), "without": without, "with": speedup()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    options, rows = parser.parse_args(), {}
    for name in GOALS:
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = measure(name, Cifar(options.data, options.models, Path(folder)))
        print(name, rows[name], flush=True)
    save("aiming", {"workloads": rows})


if __name__ == "__main__":
    main()
