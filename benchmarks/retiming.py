"""Timing a download against the dense model as a user would: stock loaders and exporters, and a plain loop."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from search.report import Report

SECONDS, LEAST_LAPS = 15, 61


def retime(dense: Path, download: Path, report: Report) -> float:
    latency, program = report.spec["latency"], torch.export.load(dense)
    arguments, keywords = program.example_inputs
    shapes = iter(report.timed_shapes)
    arguments = tuple(filled(example, next(shapes)) for example in arguments)
    keywords = {name: filled(example, next(shapes)) for name, example in keywords.items()}
    if latency["runtime"] == "onnxruntime":
        exported = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
        files = (exported, (download / "model.onnx").read_bytes())
        return ratio(*(in_onnxruntime(file, [*arguments, *keywords.values()], latency["threads"]) for file in files))
    before = torch.get_num_threads()
    torch.set_num_threads(latency["threads"])
    try:
        big, small = program.module(), torch.export.load(download / "model.pt2").module()
        with torch.no_grad():
            return ratio(lambda: big(*arguments, **keywords), lambda: small(*arguments, **keywords))
    finally:
        torch.set_num_threads(before)


def filled(example: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return torch.randn(shape) if example.is_floating_point() else torch.ones(shape, dtype=example.dtype)


def in_onnxruntime(model: bytes, inputs: list[torch.Tensor], threads: int) -> Callable[[], Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, settings)
    feed = {entry.name: value.numpy() for entry, value in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def ratio(dense: Callable[[], Any], pruned: Callable[[], Any]) -> float:
    def lap(call: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return time.perf_counter() - start

    lap(dense, 2), lap(pruned, 2)
    count, ratios, end = max(1, round(0.05 / lap(dense, 1))), [], time.monotonic() + SECONDS
    while len(ratios) < LEAST_LAPS or time.monotonic() < end:
        ratios.append(lap(dense, count) / lap(pruned, count))
    return round(statistics.median(ratios), 3)
