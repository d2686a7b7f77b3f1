"""How often the verdict errs, what its parts cost, and what repeating rare rows gains. It needs no data.

python -m benchmarks.verdicts
"""

import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import prunery
from benchmarks.records import save
from pruning.archive.reader import read
from pruning.tasks.breakdown import Breakdown
from pruning.tasks.classification import Classification
from pruning.tasks.intervals import compare
from pruning.tasks.parts import score_parts
from search.local import LocalJob
from search.spec import JobSpec
from search.steps import StepContext

RUNS, SEEDS = 1000, 8
TASK = Classification(0, False)
ONE_TRIAL = {"budget": {"trials": 1}, "fine_tune": False}


def simulated(random: np.random.Generator, rows: int, classes: int, lost: float, gained: float) -> list[np.ndarray]:
    """The items of a model that turns these shares of all rows wrong and right, and those of the dense model."""
    labels, fate = random.integers(classes, size=rows), random.random(rows)
    dense_is_right = (fate >= gained) & (fate < 0.9)
    is_right = (fate < gained) | (dense_is_right & (fate >= gained + lost))
    return [np.stack([(labels + ~right) % classes, labels], 1) for right in (is_right, dense_is_right)]


def error_rates() -> dict[str, float]:
    random, found = np.random.default_rng(0), {}
    for classes, rows in ((10, 200), (10, 10_000), (1000, 10_000), (1000, 50_000)):
        runs = (score_parts(TASK.tallies(*simulated(random, rows, classes, 0.05, 0.05), ())) for _ in range(RUNS))
        lows = np.array([max(part.drop_interval[0] for part in parts) for parts in runs])
        found[f"harmed, {classes} classes, {rows} rows, limit 0"] = float((lows > 0).mean())
        found[f"harmed, {classes} classes, {rows} rows, limit 1"] = float((lows > 5).mean())
    for limit in (1, 2, 5):
        scored = [compare(TASK, *simulated(random, 200, 10, 2 * limit / 100, 0), seed=0) for _ in range(RUNS)]
        found[f"met at twice a limit of {limit}"] = float(np.mean([each.drop_bound <= limit for each in scored]))
        found[f"the drop alone within it, limit {limit}"] = float(np.mean([each.drop <= limit for each in scored]))
    return found


def trained(widths: tuple[int, ...], x: Tensor, y: Tensor) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for rows in torch.randint(len(x), (800, 256)):
        optimiser.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
    return model.eval()


def searched(model: nn.Module, x: Tensor, y: Tensor, goal: dict[str, float], folder: Path) -> tuple[LocalJob, int]:
    """The last quarter of the rows is the test data."""
    folder.mkdir()
    for name, rows in (("train", slice(-len(x) // 4)), ("test", slice(-len(x) // 4, None))):
        np.savez(folder / f"{name}.npz", x=x[rows].numpy(), y=y[rows].numpy())
    file = prunery.export(model, (x[:2].clone(),), folder / "model.pt2")
    job = LocalJob(JobSpec.model_validate(ONE_TRIAL | {"goal": goal}), file, folder, StepContext())
    job.prepare(folder / "train.npz", test=folder / "test.npz")
    winner = job.search()
    assert winner is not None
    return job, winner


def share_of_verifying(classes: int, folder: Path) -> dict[str, float]:
    """On a model so small that verifying is as quick as it gets."""
    torch.manual_seed(0)
    y = torch.randint(classes, (40_000,))
    x = torch.randn(classes, 32)[y] + 0.7 * torch.randn(len(y), 32)
    job, winner = searched(trained((32, 128, classes), x, y), x, y, {"macs": 0.5, "max_drop": 1}, folder)
    parts, seconds = Breakdown.parts, []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        found = parts(*arguments)
        seconds.append(time.perf_counter() - start)
        return found

    with patch.object(Breakdown, "parts", timed):
        start = time.perf_counter()
        report = job.verify(winner)
        verifying = time.perf_counter() - start
    return {
        "parts": len(report.parts),
        "seconds": sum(seconds),
        "verifying": verifying,
        "share": sum(seconds) / verifying,
    }


@torch.no_grad()
def recall_and_accuracy(outputs: Tensor, y: Tensor) -> np.ndarray:
    right = (outputs.argmax(1) == y).float()
    return 100 * np.array([right[y == 1].mean(), right.mean()])


def rare_class(seed: int, folder: Path) -> dict[str, list[float]]:
    """The points of recall and of accuracy that a cut to 6% of the MACs loses, on 200,000 new rows."""
    torch.manual_seed(seed)
    x = torch.randn(224_000, 10)
    score = x[:, :7].abs().sum(1) + 0.4 * torch.randn(len(x))
    y = (score > score.quantile(0.98)).long()
    model, lost = trained((10, 64, 64, 2), x[:18_000], y[:18_000]), {}
    for arm in ("plain", "repeated"):
        with patch("search.steps.rare_classes._has_rare_class", lambda _, arm=arm: arm == "repeated"):
            job, winner = searched(model, x[:24_000], y[:24_000], {"macs": 0.06}, folder / f"{arm}{seed}")
        (pruned,), new = read(job.files(winner) / "model.pt2")(x[24_000:]), y[24_000:]
        lost[arm] = (recall_and_accuracy(model(x[24_000:]), new) - recall_and_accuracy(pruned, new)).round(2).tolist()
    return lost


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        costs = {f"{classes} classes": share_of_verifying(classes, folder / str(classes)) for classes in (10, 1000)}
        pairs = [rare_class(seed, folder) for seed in range(SEEDS)]
    means = {arm: np.mean([pair[arm] for pair in pairs], 0).round(2).tolist() for arm in pairs[0]}
    print(save("verdicts", {"errors": error_rates(), "cost": costs, "rare_class": {"mean": means, "seeds": pairs}}))


if __name__ == "__main__":
    main()
