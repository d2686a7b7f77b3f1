"""One picture of the results in benchmarks/out, with a panel for each table that has been run.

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
TIMED = {
    "resnet20-onnxruntime": "ResNet-20, ONNX Runtime",
    "mobilenetv2-onnxruntime": "MobileNetV2, ONNX Runtime",
    "distilbert": "DistilBERT, torch",
}
PLANS = {"optuna": "Allocation + Optuna", "allocation": "Allocation", "uniform": "Uniform cut"}
Records = dict[str, Any]


def half_macs(axes: Axes, records: Records) -> None:
    for name, record in records.items():
        label = f"{HALF_MACS[name]}\n{record['seconds'] / 60:.0f} min"
        point(axes, label, record["accuracy"], OTHERS if name.startswith("peer") else OURS)
    axes.set(title="ResNet-56 at half the MACs", xlabel="CIFAR-10 test accuracy (%)")


def ablation(axes: Axes, records: Records) -> None:
    for plan, label in PLANS.items():
        seeds = [seed[plan]["accuracy"] for seed in records["ablation"]["seeds"]]
        axes.plot(seeds, [label] * len(seeds), "|", color=OTHERS)
        point(axes, label, records["ablation"]["means"][plan]["accuracy"], OURS)
    axes.set(title="ResNet-20 at half the MACs, same brief fine-tune", xlabel="Test accuracy (%); a tick for each seed")


def timings(axes: Axes, records: Records) -> None:
    for name, record in records.items():
        bar = axes.barh(TIMED[name], record["speedup_retimed"], 0.5, color=OURS)
        axes.bar_label(bar, [f"{record['speedup_retimed']:.2f}x (reported: {record['speedup']:.2f}x)"], padding=4)
    axes.axvline(1, color=OTHERS, linestyle=":")
    axes.set(title="Downloads, timed independently", xlabel="Speed-up over the dense model", xmargin=0.6)


def point(axes: Axes, label: str, value: float, colour: str) -> None:
    axes.plot([value], [label], "o", color=colour, markersize=9)
    axes.annotate(f"{value:.2f}", (value, label), (0, 8), textcoords="offset points", ha="center")
    axes.margins(0.15, 0.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=OUT / "benchmarks.png")
    options = parser.parse_args()
    panels: dict[Callable[[Axes, Records], None], Records] = {}
    for draw, names in ((half_macs, HALF_MACS), (ablation, ["ablation"]), (timings, TIMED)):
        files = [OUT / f"{name}.json" for name in names]
        if records := {file.stem: json.loads(file.read_text()) for file in files if file.exists()}:
            panels[draw] = records
    if not panels:
        raise SystemExit(f"{OUT} holds no results. Run benchmarks.search, benchmarks.peers or benchmarks.ablation.")
    figure = Figure((7.5, 2.5 * len(panels)), layout="constrained")
    for axes, (draw, records) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
        draw(axes, records)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.out, dpi=110)
    print(options.out)


if __name__ == "__main__":
    main()
