"""The cores and memory that this process may use. In a container or a Slurm job, those are not the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quotas = [*_read("", "cpu.max"), *_read("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min(limits + [math.ceil(quota / period) for quota, period in quotas])


def usable_memory() -> int:
    """In bytes."""
    limits = [*_read("", "memory.max"), *_read("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def thread_limit() -> int | None:
    """None where torch's own choice, which is the host's cores, or the user's will do."""
    is_limited = usable_cores() < (psutil.cpu_count(logical=False) or 1)
    return usable_cores() if is_limited and "OMP_NUM_THREADS" not in os.environ else None


def _read(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and each above it that sets a limit.

    Version 2 has one tree, whose controller is "". Version 1 has a tree for each.
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in controllers.split(",") else ():
            # No limit is written as "max" or -1.
            with suppress(OSError, ValueError):
                words = " ".join((_CGROUPS / controller / group / name).read_text() for name in names).split()
                if min(numbers := [int(word) for word in words]) > 0:
                    yield numbers
