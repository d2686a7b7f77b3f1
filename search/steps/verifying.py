"""Measuring the winner afresh from its files, on data that the search never saw."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from prunery.errors import PruneryError
from pruning.archive.reader import read
from pruning.checkpoint import MODEL_FILE, ONNX_FILE
from pruning.graph.network import Network
from pruning.onnx.export import to_onnx
from pruning.onnx.sessions import bind, open_session
from pruning.runtimes.eager import Eager
from pruning.timing.clock import Length
from search.goals import GoalCheck
from search.records import OnnxCheck, Preparation, Report, Run, Timing
from search.steps.prepared_job import PreparedJob, sample_of
from search.steps.reports import REPORT_FILE, Counts, count_file, write_report
from search.steps.stopwatch import Stopwatch, final_length

_ONNX_TOLERANCE = 1e-2


def verify_winner(
    job: PreparedJob, preparation: Preparation, runs: Sequence[Run], winner: int, files: Path, out: Path
) -> Report:
    trial, spec = runs[winner].order.trial, job.spec
    job.context.progress(f"Scoring on {job.test_rows} test samples, and timing")
    shutil.copytree(files, out, ignore=shutil.ignore_patterns(REPORT_FILE), dirs_exist_ok=True)
    pruned = read(out / MODEL_FILE)
    loaded = Eager(job.context.device).load(out, job.dense.signature)
    scored = job.scorer_on(job.splits.test, job.test_rows).score(loaded).comparison
    onnx = _write_onnx(pruned, job.stopwatch, out)
    timing = time_result(pruned, job.stopwatch, out, final_length(spec))

    counts, sparsity = count_file(job.cutter, pruned, sample_of(pruned, job.splits))
    goal_check = GoalCheck.of(spec, preparation)
    cost = goal_check.cost(counts.macs, counts.params, timing.speedup)
    return write_report(
        out,
        Counts(preparation.dense.macs, preparation.dense.params),
        counts,
        timing,
        scored,
        job.splits.task,
        trial=trial,
        goal_met=goal_check.meets(cost, scored.drop),
        verified=True,
        timed_shapes=[list(tensor.shape) for tensor in job.stopwatch.inputs],
        samples=job.test_rows,
        uniform=_against_uniform(runs, trial),
        sparsity=sparsity,
        onnx=onnx,
        spec=spec.model_dump(mode="json"),
        warnings=[*preparation.warnings, *_warnings(goal_check, cost, scored.drop, timing, onnx)],
    )


def time_result(pruned: Network, stopwatch: Stopwatch, folder: Path, length: Length) -> Timing:
    """Time the file to ship, which is built first if the folder lacks it."""
    if not (folder / stopwatch.runtime.shipped).exists():
        stopwatch.runtime.build(pruned, stopwatch.inputs, folder)
    return stopwatch.time_files(folder, length)


@torch.no_grad()
def _write_onnx(pruned: Network, stopwatch: Stopwatch, out: Path) -> OnnxCheck:
    try:
        model = to_onnx(pruned, stopwatch.inputs)
        got = bind(open_session(model, 1), dict(zip(pruned.signature.inputs, stopwatch.inputs, strict=True)))()
    except PruneryError as error:
        return OnnxCheck(written=False, reason=error.detail)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        return OnnxCheck(written=False, reason=f"ONNX Runtime cannot run it: {str(error).splitlines()[0][:300]}")
    expected = [output.double().nan_to_num(0, 0, 0).numpy() for output in pruned(*stopwatch.inputs)]
    gaps = [
        np.abs(np.nan_to_num(a.astype(float), posinf=0, neginf=0) - b).max(initial=0)
        for a, b in zip(got, expected, strict=True)
    ]
    if any(gap > _ONNX_TOLERANCE * max(np.abs(b).max(initial=0), 1) for gap, b in zip(gaps, expected, strict=True)):
        return OnnxCheck(written=False, max_difference=max(gaps), reason="Its outputs differ from those of model.pt2.")
    (out / ONNX_FILE).write_bytes(model)
    return OnnxCheck(written=True, max_difference=max(gaps))


def _against_uniform(runs: Sequence[Run], winner: int) -> dict[str, float] | None:
    repaired = {run.order.trial: run for run in runs if run.order.rung == 0 and run.outcome}
    uniform = next((run for run in repaired.values() if run.order.origin == "uniform"), None)
    if uniform is None or not (theirs := uniform.outcome) or not (ours := repaired[winner].outcome):
        return None
    return {
        "trial": uniform.order.trial,
        "metric": theirs.metric,
        "macs": theirs.macs,
        "speedup": theirs.timing.speedup if theirs.timing else 1,
        "winner_metric": ours.metric,
    }


def _warnings(goal_check: GoalCheck, cost: float, drop: float, timing: Timing, onnx: OnnxCheck) -> list[str]:
    found = []
    if goal_check.shortfall(cost) and goal_check.goal.speedup:
        found.append(
            f"The goal was {goal_check.goal.speedup:g}x, but the nearest model measured {timing.speedup:.2f}x."
        )
    elif goal_check.shortfall(cost):
        found.append(f"The goal was to keep {goal_check.target:g}, but the nearest model keeps {cost:.3g}.")
    if goal_check.excess(drop):
        found.append(f"The drop on the test data is {drop:.2f}, above the limit of {goal_check.goal.max_drop:g}.")
    if timing.speedup_interval[0] <= 1 and not goal_check.goal.speedup and goal_check.cost_name != "params":
        found.append("The pruned model is not measurably faster at this batch size. A speedup goal searches for speed.")
    if not onnx.written:
        found.append(f"There is no model.onnx. {onnx.reason}")
    return found
