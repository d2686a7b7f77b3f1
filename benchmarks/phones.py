"""model.pte in float and in int8, scored and timed again by stock ExecuTorch.

python -m benchmarks.phones ROW --data DIR --keep DIR

One trial keeps 70% of the MACs in float, and `convert` makes the int8 file from it.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from benchmarks import stock
from benchmarks.int8 import distilbert, resnet18, typical
from benchmarks.records import save
from pruning.libraries import fetch
from service.launch import running_server
from service.settings import Settings

ROWS = {"resnet18": resnet18, "distilbert": distilbert}


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """ExecuTorch refuses the stride of 0 that numpy gives a new axis."""
    return torch.from_numpy(array.ravel()).view(array.shape)


def stock_file(model: str, feed: stock.Feed, is_text: bool, keep: Path) -> Path:
    fetch(model, keep / "dense.pt2")
    module = torch.export.load(keep / "dense.pt2").module(check_guards=False)
    tensors = {name: as_tensor(x) for name, x in feed.items()}
    lengths = {name: {1: torch.export.Dim.DYNAMIC(max=512)} for name in feed} if is_text else None
    program = torch.export.export(
        module, *(((), tensors) if is_text else (tuple(tensors.values()),)), dynamic_shapes=lengths
    )
    checks = EdgeCompileConfig(_check_ir_validity=False)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=checks)
    (keep / "dense.pte").write_bytes(lowered.to_executorch().buffer)
    return keep / "dense.pte"


def load(path: Path) -> stock.Run:
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    # The method does not keep its program alive.
    return lambda feed, _=program: method.execute([as_tensor(x) for x in feed.values()])[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keep", type=Path, required=True, help="a job in it is not run again")
    options = parser.parse_args()
    work, keep = ROWS[options.row](options.data), options.keep
    if not (keep / "int8").exists():
        given = work.job | {"rescale": False, "spec": work.job.get("spec", {}) | {"fine_tune": False}}
        with running_server(Settings(home=keep / "home"), workers=1) as server:
            job = server.client().submit(work.model, runtime="executorch", macs=0.7, trials=1, minutes=5, **given)
            job.wait().download(keep / "float", overwrite=True)
            job.convert("executorch", precision="int8").wait().download(keep / "int8")
    reports = {name: json.loads((keep / name / "report.json").read_text()) for name in ("float", "int8")}
    feed = typical(work.test)
    if work.is_text:
        feed = {name: np.ones(reports["float"]["timed_shapes"][0], np.int64) for name in feed}
    files = {"dense": stock_file(work.model, feed, work.is_text, keep)} | {n: keep / n / "model.pte" for n in reports}
    portable_lib._unsafe_reset_threadpool(1)
    runs = {name: load(file) for name, file in files.items()}
    ms, results = stock.latencies_ms(runs, feed, 5), dict[str, Any]()
    for name, report in reports.items():
        results[name] = {
            "accuracy": work.test.accuracy(runs[name]),
            "reported_accuracy": round(report["pruned"]["metric"], 2),
            "speedup": round(ms["dense"] / ms[name], 2),
            "reported_speedup": round(report["speedup"], 2),
            "size_mb": stock.size_mb(files[name]),
        }
    print(save(f"phones-{options.row}", results))


if __name__ == "__main__":
    main()
