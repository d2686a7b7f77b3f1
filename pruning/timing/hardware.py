"""Naming the hardware that a timing came from."""

import platform
import re
from functools import cache
from pathlib import Path

_VECTOR_UNITS = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2"}


@cache
def describe_hardware(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    return name_cpu(_cpu_info())


def _cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def name_cpu(info: str) -> str:
    """Virtual machines give unlike processors one name, so the widest vector unit is named too."""
    named = re.search(r"^model name\s*:\s*(.+)$", info, re.MULTILINE)
    name = named[1].strip() if named else platform.processor() or platform.machine()
    words = set(info.split())
    return next((f"{name} with {unit}" for flag, unit in _VECTOR_UNITS.items() if flag in words), name)
