"""Exporting, quantising, scoring and timing as a user would: each runtime's own tools, at batch 1 on one thread."""

import logging
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import optimizer
from onnxscript.rewriter.ort_fusions import _core, mha, sdpa

from pruning.runtimes.openvino import import_without_telemetry

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], np.ndarray]


@dataclass(frozen=True)
class Labelled:
    """Single samples. `classes` are the columns that count, and a label is a place among them."""

    feeds: Sequence[Feed]
    labels: Sequence[int]
    classes: Sequence[int]

    def accuracy(self, run: Run) -> float:
        right = [
            run(feed)[0, self.classes].argmax() == label for feed, label in zip(self.feeds, self.labels, strict=True)
        ]
        return round(100 * float(np.mean(right)), 2)


def load(path: Path) -> Run:
    if path.suffix == ".xml":
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        model = import_without_telemetry("openvino").Core().compile_model(path, "CPU", settings)
        return lambda feed: model(feed)[0]
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    # That fusion is slower than its parts. Prunery's files avoid it, so the others must too.
    session = onnxruntime.InferenceSession(path, settings, disabled_optimizers=["SkipLayerNormFusion"])
    return lambda feed: session.run(None, feed)[0]


def size_mb(path: Path) -> float:
    files = [path, path.with_suffix(".bin")] if path.suffix == ".xml" else [path]
    return round(sum(file.stat().st_size for file in files) / 1e6, 2)


def export(program: torch.export.ExportedProgram, path: Path) -> Path:
    exported = torch.onnx.export(program, verbose=False)
    if path.suffix == ".onnx":
        fuse_attention(exported.model)
    exported.save(onnx_file := path.with_suffix(".onnx"), external_data=False)
    if path.suffix == ".xml":
        openvino = import_without_telemetry("openvino")
        openvino.save_model(openvino.convert_model(onnx_file), path, compress_to_fp16=False)
    return path


def fuse_attention(model: Any) -> None:
    """As MultiHeadAttention, by onnxscript. In int8 that is faster than what the whole of `optimize_for_ort` gives."""
    if any(node.op_type == "Softmax" for node in model.graph):
        _core._pre_optimize(model)
        assert sdpa.fuse_sdpa(model, apply_shape_inference=True) == mha.fuse_mha2(model) > 0
        optimizer.remove_unused_nodes(model)


def quantise_in_onnxruntime(dense: Path, path: Path, calibration: Sequence[Feed] | None) -> None:
    """Per channel; static with calibration data, else dynamic.

    As ONNX Runtime's manual advises for x86 without VNNI, activations are unsigned and weights have 7 bits.
    """
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(calibration or ())

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    settings = {"per_channel": True, "reduce_range": True}
    if calibration:
        quantization.quantize_static(dense, path, Reader(), activation_type=quantization.QuantType.QUInt8, **settings)
    else:
        quantization.quantize_dynamic(dense, path, extra_options={"DefaultTensorType": 1}, **settings)
    logging.disable(logging.NOTSET)


def quantise_in_nncf(dense: Path, path: Path, calibration: Sequence[Feed], validation: Labelled, is_text: bool) -> None:
    """With accuracy control, allowed to lose one point."""
    openvino, nncf = import_without_telemetry("openvino"), import_without_telemetry("nncf")

    def validate(model: Any, rows: Sequence[tuple[Feed, int]]) -> tuple[float, list[float]]:
        right = [float(model(feed)[0][0, validation.classes].argmax() == label) for feed, label in rows]
        return float(np.mean(right)), right

    quantised = nncf.quantize_with_accuracy_control(
        openvino.Core().read_model(dense),
        nncf.Dataset(calibration),
        nncf.Dataset(list(zip(validation.feeds, validation.labels, strict=True)), lambda row: row[0]),
        validate,
        max_drop=0.01,
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER if is_text else None,
    )
    openvino.save_model(quantised, path, compress_to_fp16=False)


def latencies_ms(runs: Mapping[str, Run], feed: Feed, seconds: float = 10, turns: int = 7) -> dict[str, float]:
    """The models take turns of about 0.1 s each."""
    laps: dict[str, list[float]] = {name: [] for name in runs}
    end = time.monotonic() + seconds
    while time.monotonic() < end or min(map(len, laps.values())) < turns:
        for name, run in runs.items():
            run(feed)
            count, start = 0, time.perf_counter()
            while count < 3 or time.perf_counter() - start < 0.1:
                run(feed)
                count += 1
            laps[name].append(1000 * (time.perf_counter() - start) / count)
    return {name: statistics.median(values) for name, values in laps.items()}
