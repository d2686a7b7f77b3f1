"""Times models on this machine for a Prunery server.

    python timer.py URL --name NAME

It needs Python 3.9, numpy, and one of onnxruntime, openvino and executorch. A token goes in PRUNERY_TOKEN. It dials
out, fetches model files and inputs, and sends back timings and outputs. It runs no code from the server.
"""

from __future__ import annotations

import argparse
import gc
import hashlib
import http.client
import io
import json
import os
import platform
import re
import secrets
import signal
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

_TURN_SECONDS, _SLOW_SECONDS = 0.005, 0.02
_VECTOR_UNITS = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2", "i8mm": "I8MM", "asimddp": "DotProd"}
_PASSING = (OSError, http.client.HTTPException)
"""What a network that drops out, or a server that restarts, raises."""


def take_turns(calls: Sequence[Callable[[], float]], seconds: float, turns: int) -> list[list[float]]:
    """Each of the `calls` returns the seconds that it took. They alternate, so that a change in load hits all alike."""

    def turn(call: Callable[[], float], count: int) -> float:
        return float(np.median([call() for _ in range(count)]))

    took = [first if (first := call()) > 0.2 else turn(call, 3) for call in calls]
    # A quick model gets several calls a turn, since it finds the caches cold and takes a few to fill them.
    length = max(_TURN_SECONDS, min(max(took), _SLOW_SECONDS) * 2)
    counts = [1 if each > _SLOW_SECONDS else max(3, round(length / each)) for each in took]
    found: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(found) < turns or time.perf_counter() < deadline:
        found.append([turn(call, counts[at]) for at, call in enumerate(calls)])
    return found


def stopwatch(call: Callable[[], object]) -> Callable[[], float]:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return once


def name_cpu(info: str | None = None) -> str:
    """Virtual machines give unlike processors one name, so the widest vector unit is named too."""
    if info is None:
        info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    # A board has a `Model`, such as "Raspberry Pi 5 Model B".
    named = re.search(r"^(?:model name|Model)\s*:\s*(.+)$", info, re.MULTILINE)
    name, words = named[1].strip() if named else platform.processor() or platform.machine(), set(info.split())
    return next((f"{name} with {unit}" for flag, unit in _VECTOR_UNITS.items() if flag in words), name)


def _onnxruntime(folder: Path, order: dict[str, Any]) -> Callable[[dict[str, Any]], Callable[[], Any]]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads, settings.log_severity_level = order["threads"], 1, 4
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), settings, providers=["CPUExecutionProvider"])

    def bind(inputs: dict[str, Any]) -> Callable[[], Any]:
        feed = {entry.name: inputs[entry.name] for entry in session.get_inputs()}
        return lambda: session.run(None, feed)

    return bind


def _openvino(folder: Path, order: dict[str, Any]) -> Callable[[dict[str, Any]], Callable[[], Any]]:
    # OpenVINO reports its use when it is imported, unless this cannot be.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"INFERENCE_NUM_THREADS": order["threads"], "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    settings["INFERENCE_PRECISION_HINT"] = {"float32": "f32", "bfloat16": "bf16"}[order["dtype"]]
    compiled = openvino.Core().compile_model(folder / "model.xml", "CPU", settings)
    request, used = compiled.create_infer_request(), {name for port in compiled.inputs for name in port.get_names()}

    def bind(inputs: dict[str, Any]) -> Callable[[], Any]:
        feed = {name: values for name, values in inputs.items() if name in used}
        return lambda: request.infer(feed, share_inputs=True).to_tuple()

    return bind


def _executorch(folder: Path, order: dict[str, Any]) -> Callable[[dict[str, Any]], Callable[[], Any]]:
    import torch
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    # `Device` has let go of every model that was loaded for other threads, and so points to the old pool.
    if portable_lib._threadpool_get_thread_count() != order["threads"]:
        portable_lib._unsafe_reset_threadpool(order["threads"])
    program = Runtime.get().load_program(folder / "model.pte")

    def bind(inputs: dict[str, Any]) -> Callable[[], Any]:
        tensors, method = [torch.from_numpy(values) for values in inputs.values()], program.load_method("forward")
        return lambda: method.execute(tensors)

    return bind


LOADERS = {"onnxruntime": _onnxruntime, "openvino": _openvino, "executorch": _executorch}


class Refused(Exception):
    """The server will not serve this timer, and asking again would change nothing."""


class Device:
    def __init__(self, url: str, name: str, folder: Path) -> None:
        self._url, self._folder = f"{url.rstrip('/')}/api/v1/devices/{urllib.parse.quote(name, safe='')}", folder
        runtimes = [runtime for runtime in LOADERS if find_spec(runtime)]
        if not runtimes:
            raise Refused(f"None of {', '.join(LOADERS)} is installed. Install the one that the model will run in.")
        self._about = {"session": secrets.token_hex(8), "hardware": name_cpu(), "runtimes": runtimes}
        self._loaded: dict[str, Any] = {}

    def serve(self) -> None:
        seconds = json.loads(self._patiently("POST", "", {**self._about, "is_new": True}))["heartbeat_seconds"]
        print(f"Connected: {self._about['hardware']}, with {' and '.join(self._about['runtimes'])}.", flush=True)
        threading.Thread(target=self._beat, args=(seconds,), daemon=True).start()
        while True:
            if answer := self._patiently("GET", f"/measurement?session={self._about['session']}"):
                # The job may have ended meanwhile.
                with suppress(LookupError):
                    self._answer(json.loads(answer))

    def _beat(self, seconds: float) -> None:
        while True:
            time.sleep(seconds)
            with suppress(*_PASSING, Refused, LookupError):
                self._request("POST", "", self._about)

    def _answer(self, order: dict[str, Any]) -> None:
        path = f"/measurements/{order['id']}"
        try:
            result = self._measure(order, path)
        except Refused:
            raise
        except Exception as error:  # The runtimes' errors share no base class.
            print(f"A measurement failed: {error}", flush=True)
            self._patiently("POST", f"{path}/failure", {"detail": f"{type(error).__name__}: {error}"[:2000]})
        else:
            self._patiently("PUT", path, result)

    def _measure(self, order: dict[str, Any], path: str) -> bytes:
        """The seconds of each turn, if it asks for turns, and else the one model's outputs."""
        with np.load(io.BytesIO(self._fetch(path, order["inputs"])), allow_pickle=False) as stored:
            inputs = {name: stored[f"arr_{at}"] for at, name in enumerate(order["names"])}
        keys = [json.dumps([order["runtime"], order["threads"], order["dtype"], files]) for files in order["models"]]
        # The dense model comes again and again, and a small board has room for little else.
        self._loaded = {key: model for key, model in self._loaded.items() if key in keys}
        for at, files in enumerate(order["models"]):
            if keys[at] not in self._loaded:
                self._loaded[keys[at]] = self._load(order, path, files)
        calls, result = [self._loaded[key](inputs) for key in keys], io.BytesIO()
        if not order["turns"]:
            np.savez(result, *map(np.asarray, calls[0]()))
            return result.getvalue()
        gc.disable()
        try:
            turns = np.array(take_turns([stopwatch(call) for call in calls], order["seconds"], order["turns"]))
        finally:
            gc.enable()
        print("Timed {:.3g} ms against {:.3g} ms.".format(*np.median(turns, 0)[::-1] * 1000), flush=True)
        np.savez(result, turns)
        return result.getvalue()

    def _load(self, order: dict[str, Any], path: str, files: dict[str, str]) -> Any:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            for name, sha256 in files.items():
                Path(folder, Path(name).name).write_bytes(self._fetch(path, sha256))
            return LOADERS[order["runtime"]](Path(folder), order)

    def _fetch(self, path: str, sha256: str) -> bytes:
        content = self._patiently("GET", f"{path}/files/{sha256}")
        if hashlib.sha256(content).hexdigest() != sha256:
            raise ValueError("a file was damaged on its way")
        return content

    def _patiently(self, method: str, path: str, body: Any = None) -> bytes:
        is_reported = False
        while True:
            try:
                return self._request(method, path, body)
            except _PASSING as error:
                if not is_reported:
                    print(f"The server does not answer ({error}). Trying again.", flush=True)
                is_reported = True
                time.sleep(2)

    def _request(self, method: str, path: str, body: Any) -> bytes:
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(self._url + path, content, method=method)
        request.add_header("Content-Type", "application/json" if isinstance(body, dict) else "application/octet-stream")
        if token := os.environ.get("PRUNERY_TOKEN", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            if error.code >= 500:
                raise
            if error.headers.get_content_type() != "application/problem+json":
                raise Refused(f"HTTP {error.code}, and not from a Prunery server. Check the address.") from None
            problem = json.load(error)
            kind = LookupError if error.code == 404 and path.startswith("/measurements/") else Refused
            raise kind(f"{problem['detail']} {problem['remedy']}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="the server's address, such as http://192.168.1.10:8000")
    parser.add_argument("--name", required=True, help="what jobs call this device, in --timed-on NAME")
    options = parser.parse_args()
    if urllib.parse.urlsplit(options.url).scheme not in ("http", "https"):
        parser.error("write the address like http://192.168.1.10:8000")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="prunery-timer-") as folder:
            Device(options.url, options.name, Path(folder)).serve()
    except Refused as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
