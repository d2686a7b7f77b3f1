"""One picture of the results in benchmarks/results, with a panel for each table that has been run.

python -m benchmarks.plot [--out docs/images/benchmarks.png]
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.records import OUT

OURS, OTHERS = "#2a5bd7", "#6b7280"
HALF_MACS = {
    "resnet56-half": "Prunery",
    "peer-optuna-resnet56": "Torch-Pruning + Optuna",
    "peer-magnitude-resnet56": "Torch-Pruning, magnitude",
    "resnet56-no-gradient": "Prunery, no gradient step",
}
INT8 = {
    "int8-resnet18": "ResNet-18, Imagenette, ONNX Runtime",
    "int8-distilbert": "DistilBERT, SST-2, ONNX Runtime",
    "int8-resnet18-openvino": "ResNet-18, Imagenette, OpenVINO",
    "int8-distilbert-openvino": "DistilBERT, SST-2, OpenVINO",
}
FILES = {
    "dense": "Dense float",
    "int8": "int8 alone",
    "torch-pruning": "Torch-Pruning, then int8",
    "prunery": "Prunery",
}
Records = dict[str, Any]


def against_int8(axes: Axes, records: Records) -> None:
    ((name, record),) = records.items()
    for key in (key for key in FILES if key in record["files"]):
        file = record["files"][key]
        bar = axes.barh(FILES[key], file["speedup"], 0.6, color=OURS if key == "prunery" else OTHERS)
        axes.bar_label(
            bar, [f"{file['speedup']:.2f}x, {file['accuracy']:.1f}% right, {file['size_mb']:.1f} MB"], padding=4
        )
    axes.set(title=INT8[name], xlabel="Speed-up over dense float, at batch 1 on one thread", xmargin=0.65)


def half_macs(axes: Axes, records: Records) -> None:
    for name, record in records.items():
        label = f"{HALF_MACS[name]}\n{record['seconds'] / 60:.0f} min"
        point(axes, label, record["accuracy"], OTHERS if name.startswith("peer") else OURS)
    axes.set(title="ResNet-56 at half the MACs", xlabel="CIFAR-10 test accuracy (%)")


def point(axes: Axes, label: str, value: float, colour: str) -> None:
    axes.plot([value], [label], "o", color=colour, markersize=9)
    axes.annotate(f"{value:.2f}", (value, label), (0, 8), textcoords="offset points", ha="center")
    axes.margins(0.15, 0.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("docs/images/benchmarks.png"))
    options = parser.parse_args()
    panels: list[tuple[Callable[[Axes, Records], None], Records]] = []
    leading = [(against_int8, [name]) for name in INT8]
    for draw, names in (*leading, (half_macs, HALF_MACS)):
        files = [OUT / f"{name}.json" for name in names]
        if records := {file.stem: json.loads(file.read_text()) for file in files if file.exists()}:
            panels.append((draw, records))
    if not panels:
        raise SystemExit(f"{OUT} holds no results. Run benchmarks.int8, benchmarks.search or benchmarks.peers.")
    figure = Figure((7.5, 2.1 * len(panels)), layout="constrained")
    for axes, (draw, records) in zip(figure.subplots(len(panels), squeeze=False).flat, panels, strict=True):
        draw(axes, records)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.out, dpi=110)
    print(options.out)


if __name__ == "__main__":
    main()
