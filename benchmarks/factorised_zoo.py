"""Every zoo model with a layer to factorise, cut to 30% of its MACs and put back into its own class.

python -m benchmarks.factorised_zoo --models DIR [--only NAME...]

Where `apply_recipe` says that a model's code needs keep_code, the model is cut again with that.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import prunery
from benchmarks.coverage import Build
from benchmarks.records import import_file, save
from prunery._export import first_lines
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.checkpoint import write_checkpoint
from pruning.cutter import Cutter, open_cutter
from pruning.data.batch import Batch
from pruning.options import CutOptions
from pruning.plan import Plan, plan_of
from pruning.repair.calibration import Calibration

MACS = 0.3


def even_plan(cutter: Cutter) -> Plan:
    """The mildest that reaches the goal with every width and rank at the same place among its options."""
    choices = cutter.choices()
    for place in np.linspace(0.9, 0, 46):
        values = [choice.options[int(place * (len(choice.options) - 1))] for choice in choices]
        if cutter.costs.share("macs")(np.array(values, dtype=float)) <= MACS:
            break
    return plan_of(choices, values)


@torch.no_grad()
def measure(build: Build, folder: Path, keep_code: bool = False) -> dict[str, Any]:
    model, inputs = build()
    network = read(prunery.export(model, inputs, folder / "dense.pt2"))
    cutter = open_cutter(network, inputs, CutOptions(factorise=True, depth=False, keep_code=keep_code, criterion="l2"))
    cutter.rank_by_weights()
    if not (plan := even_plan(cutter)).of("factorise"):
        return {"pairs": 0}
    cut = cutter.cut(plan, Calibration(cutter.analysis, [Batch(tuple(inputs))], 0))
    write_checkpoint(cut, network, folder)
    try:
        model = prunery.apply_recipe(build()[0], folder)
    except InputError as error:
        if keep_code or "keep_code" not in error.remedy:
            raise
        return measure(build, folder, keep_code=True) | {"keep_code": True}
    got = [leaf for leaf in tree_leaves(model(*inputs)) if isinstance(leaf, torch.Tensor)]
    pairs = zip(got, cut.network(*inputs), strict=True)
    macs = cutter.costs.count("macs", plan) / cutter.costs.count("macs", Plan())
    reloads = all((ours - theirs).norm() <= 1e-3 * theirs.norm() for ours, theirs in pairs)
    return {"pairs": len(plan.of("factorise")), "macs": round(macs, 3), "passed": reloads and macs <= MACS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--only", nargs="+")
    options, rows = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    builds = import_file(options.models / "zoo.py").ZOO
    for name in options.only or builds:
        try:
            with tempfile.TemporaryDirectory() as folder:
                rows[name] = measure(builds[name], Path(folder))
        except Exception as error:
            rows[name] = {"passed": False, "fault": f"{type(error).__name__}: {first_lines(error)}"}
        print(name, rows[name], flush=True)
    tried = [row["passed"] for row in rows.values() if "passed" in row]
    print(f"{sum(tried)} of {len(tried)} pass.")
    if not options.only:
        save("factorised-zoo", {"passed": sum(tried), "tried": len(tried), "models": rows})


if __name__ == "__main__":
    main()
