"""Timing on the user's own device, which runs `pruning/timing/timer.py`."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunery.errors import PruneryError
from pruning.graph.batch_axes import original_inputs, outputs_by_row
from pruning.graph.network import Signature
from pruning.onnx.bfloat16 import widened
from pruning.runtimes.base import Artifact, Source
from pruning.timers import Timer
from pruning.timing.clock import Length, PairedTiming
from pruning.timing.lock import stepping_aside

Ask = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes an order that names files by their paths, and waits. Returns the device's `hardware` and `error`."""


@dataclass(frozen=True)
class Files:
    """A model's own copy of its files, which goes when this does."""

    signature: Signature
    scratch: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)

    @property
    def folder(self) -> Path:
        return Path(self.scratch.name)


@dataclass(frozen=True)
class DeviceTimer(Timer[Files]):
    ask: Ask
    _latest: dict[str, Any] = field(default_factory=dict)
    is_local = False

    @property
    def hardware(self) -> str:
        return self._latest["hardware"]

    def load(self, folder: Path, signature: Signature, at_hand: Artifact | None = None) -> Files:
        files = Files(signature)
        for path in self.runtime.files_in(folder):
            shutil.copyfile(path, files.folder / path.name)
        return files

    def draft(self, source: Source) -> Files:
        files = Files(source.network.signature)
        self.runtime.build(replace(source, is_draft=True), files.folder)
        return files

    def time(
        self, dense: Files, candidate: Files, inputs: Sequence[Tensor], length: Length, overhead_ms: float = 0
    ) -> PairedTiming:
        turns = self._measure([dense, candidate], inputs, Length(length.seconds, length.least_turns))
        if len(turns) != 1 or turns[0].ndim != 2 or turns[0].shape[1] != 2 or not (turns[0] > 0).all():
            raise _failed("its timings cannot be read")
        return PairedTiming.of(turns[0], overhead_ms, was_alone=True)

    def outputs(self, model: Files, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = [torch.from_numpy(array) for array in self._measure([model], inputs, Length(0, 0))]
        return outputs_by_row(model.signature, found)

    def _measure(self, models: Sequence[Files], inputs: Sequence[Tensor], length: Length) -> list[np.ndarray]:
        signature, runtime = models[0].signature, self.runtime
        with tempfile.TemporaryDirectory() as scratch, stepping_aside():
            arrays = (widened(tensor).cpu().contiguous().numpy() for tensor in original_inputs(signature, inputs))
            np.savez(given := Path(scratch, "inputs.npz"), *arrays)
            order = {"runtime": runtime.name, "threads": runtime.threads, "dtype": runtime.dtype}
            order |= {"seconds": length.seconds, "turns": length.turns}
            order |= {"models": [list(map(str, runtime.files_in(model.folder))) for model in models]}
            order |= {"names": list(signature.inputs), "inputs": str(given), "result": f"{scratch}/result.npz"}
            self._latest.update(self.ask(order))
            if error := self._latest["error"]:
                raise _failed(error)
            with np.load(f"{scratch}/result.npz", allow_pickle=False) as stored:
                return [stored[f"arr_{at}"] for at in range(len(stored))]


def _failed(cause: str) -> PruneryError:
    remedy = "See what the timer printed. Its runtime may be too old for the file, or the device short of memory."
    return PruneryError("device_failed", f"The device could not run the model: {cause.rstrip('.')}.", remedy)
