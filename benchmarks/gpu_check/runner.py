"""Running each check in a process of its own. After a device-side assert, CUDA is of no use to a process."""

import multiprocessing
import os
import pkgutil
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import Failed, Setting, Skipped

CHECKS = {
    name: f"{__package__}.{place}"
    for name, place in {
        "device": "kernels:device",
        "proofs": "kernels:proofs",
        "cnn": "jobs:cnn",
        "transformer": "jobs:transformer",
        "lstm": "jobs:lstm",
        "detector": "jobs:detector",
        "throughput": "throughput:throughput",
        "replay": "replaying:replay",
        "deployed": "deployed:deployed",
        "out-of-memory": "memory:recovery",
        "seed": "jobs:seed",
        "eager": "latency:eager",
        "onnxruntime": "latency:onnx_runtime",
        "server": "server:job",
        "inductor": "latency:inductor",
    }.items()
}
"""Each takes a `Setting`, and returns a line for the table with its figures. The slow compiler comes last."""
QUICK = ["device", "proofs", "transformer", "throughput", "eager"]
_CHECK_SECONDS, _TOTAL_SECONDS = 180, 560
_CPU_PATIENCE = 4
"""A CPU may be a small one, and busy."""


@dataclass
class Result:
    name: str
    status: str
    finding: str
    figures: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0


def run_checks(
    names: Sequence[str], device: str, is_quick: bool, checks: Mapping[str, str] = CHECKS
) -> Iterator[Result]:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["search.local"])
    patience = _CPU_PATIENCE if device == "cpu" else 1
    deadline = time.monotonic() + patience * _TOTAL_SECONDS
    for name in names:
        start, (ours, theirs) = time.monotonic(), multiprocessing.Pipe(duplex=False)
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder, ours:
            setting = Setting(device, is_quick, Path(folder))
            process = context.Process(target=_run, args=(name, checks[name], setting, theirs))
            with theirs:
                process.start()
            limit = max(0, min(patience * _CHECK_SECONDS, deadline - time.monotonic()))
            try:
                result = ours.recv() if ours.poll(limit) else Result(name, "failed", f"Stopped after {limit:.0f} s.")
            except EOFError:
                process.join()
                result = Result(name, "failed", f"Its process died with exit code {process.exitcode}.")
            process.kill()
            process.join()
        result.seconds = round(time.monotonic() - start, 1)
        yield result


def _run(name: str, check: str, setting: Setting, connection: Connection) -> None:
    # torch 2.11 says this whenever it loads a file.
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    try:
        result = Result(name, "passed", *pkgutil.resolve_name(check)(setting))
    except Skipped as reason:
        result = Result(name, "skipped", str(reason))
    except Exception as error:
        said = " ".join(str(error).split())[:400]
        finding = said if isinstance(error, Failed) else f"{type(error).__name__}: {said}"
        result = Result(name, "failed", finding, {"traceback": traceback.format_exc().splitlines()})
    connection.send(result)
