"""Whether precision `auto` is as fast as the better of float pruning and int8 alone, in ONNX Runtime.

python -m benchmarks.auto MODEL... --data DIR --models DIR

Each model gets two jobs for half the MACs, one in float and one in `auto`. Their downloads, and the dense model after
ONNX Runtime's own quantiser, are timed in turns by stock tools. Only speed counts, so nothing is fine-tuned.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import prunery
from benchmarks import stock
from benchmarks.records import save
from benchmarks.workloads import Cifar, Inputs, mobilenet
from service.launch import running_server
from service.settings import Settings


def separable(cifar: Cifar) -> Inputs:
    """Wide depthwise kernels and SiLU between thin layers, which int8 runs more slowly than float. Random weights."""
    torch.manual_seed(0)
    blocks = [[nn.Conv2d(24, 24, 7, padding=3, groups=24), nn.Conv2d(24, 24, 1), nn.SiLU()] for _ in range(4)]
    layers = [nn.Conv2d(3, 24, 3), *(layer for block in blocks for layer in block)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10))
    np.savez(cifar.folder / "images.npz", x=(images := cifar.arrays("train")[0][:300]).numpy())
    exported = prunery.export(model.eval(), (images[:2],), cifar.folder / "separable.pt2")
    return Inputs("A small separable CNN", exported, cifar.folder / "images.npz")


MODELS: dict[str, Callable[[Cifar], Inputs]] = {
    "mobilenetv2": mobilenet,
    "mobilenetv3-small": partial(mobilenet, name="mobilenet_v3_small"),
    "separable": separable,
}


def compare(inputs: Inputs, client: prunery.Client, folder: Path) -> dict[str, Any]:
    program = torch.export.load(inputs.model)
    feeds = [{program.graph_signature.user_inputs[0]: image[None]} for image in np.load(inputs.data)["x"][:32]]
    files = {"dense": stock.export(program, folder / "dense.onnx"), "int8": folder / "int8.onnx"}
    stock.quantise_in_onnxruntime(files["dense"], files["int8"], feeds)
    options = {"macs": 0.5, "trials": 1, "runtime": "onnxruntime", "spec": {"fine_tune": False}, "progress": False}
    results = {
        precision: client.prune(inputs.model, inputs.data, out=folder / precision, precision=precision, **options)
        for precision in ("float", "auto")
    }
    files |= {precision: folder / precision / "model.onnx" for precision in results}
    ms = stock.latencies_ms({name: stock.load(file) for name, file in files.items()}, feeds[0], 5)
    chosen = results["auto"].report["quantisation"]
    return {
        "speedups": {name: round(ms["dense"] / ms[name], 2) for name in ("int8", "float", "auto")},
        "reported": {precision: round(result.speedup, 2) for precision, result in results.items()},
        "auto_layers": chosen and {kind: len(chosen[f"{kind}_layers"]) for kind in ("int8", "float")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=MODELS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--home", type=Path, help="keep the jobs here, to open them on the dashboard")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_server(Settings(home=options.home or Path(scratch) / "home"), workers=1) as server,
    ):
        for name in options.names:
            (folder := Path(scratch) / name).mkdir()
            inputs = MODELS[name](Cifar(options.data, options.models, folder))
            print(name, save(f"auto-{name}", compare(inputs, server.client(), folder)), flush=True)


if __name__ == "__main__":
    main()
