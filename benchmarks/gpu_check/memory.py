"""A job that really runs out of memory, under a limit on its own process."""

import ctypes
import resource
import sys
from contextlib import suppress

import numpy as np
import psutil
import torch
from torch import nn

import prunery
from benchmarks.gpu_check import Setting, Skipped, require
from benchmarks.gpu_check.examples import Example
from benchmarks.gpu_check.jobs import Finding, prepared

_WIDTH, _PIXELS, _ROWS = 32, 96, 256
_ROOM = 1.6
"""In units of the widest activation of all calibration rows. Repair holds two of those at once."""
_MMAP_THRESHOLD = -3
_ballast: list[np.ndarray] = []


def recovery(setting: Setting) -> Finding:
    if setting.device == "cpu" and sys.platform != "linux":
        raise Skipped("Only Linux enforces a limit on a process's memory.")
    torch.manual_seed(0)
    widen, narrow = nn.Conv2d(1, _WIDTH, 1), nn.Conv2d(_WIDTH, _WIDTH, 4, 4)
    model = nn.Sequential(
        widen, nn.Tanh(), narrow, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTH, 4)
    )
    images = torch.randn(_ROWS, 1, _PIXELS, _PIXELS) + torch.randn(_ROWS, 1, 1, 1)
    np.savez(setting.folder / "images.npz", x=images.numpy())
    dense = prunery.export(model.eval(), (images[:2].clone(),), setting.folder / "dense.pt2")
    example = Example(dense, setting.folder / "images.npz", images[:3])
    job = prepared(example, setting, goal={"macs": 0.5}, budget={"trials": 1}, fine_tune=False)

    rows = min(job.preparation.space.effort.calibration, job.preparation.samples["train"])
    room = int(_ROOM * rows * _WIDTH * _PIXELS**2 * 4)
    _allow_only(room, setting.device)
    winner = job.search()
    require(winner is not None, "No trial finished.")
    warnings = [line for line in job.runs[winner].outcome.warnings if "ran out of memory" in line]
    require(warnings, f"{room / 1e6:.0f} MB were enough, so nothing was checked.")
    return f"With {room / 1e6:.0f} MB to spare: {warnings[-1]}", {"room_mb": round(room / 1e6), "warnings": warnings}


def _allow_only(room: int, device: str) -> None:
    """So many bytes more than this process holds now. Neither limit touches the machine's or the card's settings."""
    if device == "cpu":
        # Freed tensors must go back to the system. In the heap they would leave oneDNN no room to map its kernels.
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**20)
        held, most = psutil.Process().memory_info().data, resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (held, most))
        # What the heap has free already would be room too, and varies from run to run.
        with suppress(MemoryError):
            while True:
                _ballast.append(np.empty(2**20, np.uint8))
        resource.setrlimit(resource.RLIMIT_DATA, (held + room, most))
    else:
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated(device) + room) / total, device)
