"""A job through the server, its queue and a worker."""

import os
from importlib.util import find_spec
from pathlib import Path

import prunery
from benchmarks.gpu_check import Setting, Skipped, examples, require
from benchmarks.gpu_check.jobs import Finding

_MODULES = ("alembic.config", "dbos", "fastapi", "fastapi_offline", "plotly", "pydantic_settings", "uvicorn")


def job(setting: Setting) -> Finding:
    if missing := [name for name in _MODULES if not (find_spec(name.partition(".")[0]) and find_spec(name))]:
        raise Skipped(f"The service's packages are not installed: {', '.join(missing)}.")
    from service.launch import running_server
    from service.settings import Settings

    example = examples.lstm(setting)
    _isolate(setting.device)
    with running_server(Settings(home=setting.folder / "home")) as server, server.client() as client:
        spec = {"device": setting.kind, "latency": {"device": setting.kind}}
        started = client.submit(example.model, example.data, macs=0.6, minutes=0.3, spec=spec, progress=False)
        report = started.wait(progress=False).download(setting.folder / "out").report
    require(report["verified"] and report["goal_met"], f"The goal was missed. {' '.join(report['warnings'])}")
    line = f"Accuracy {report['dense']['metric']:.1f} to {report['pruned']['metric']:.1f}, on {report['hardware']}."
    return line, {name: report[name] for name in ("drop", "speedup", "hardware", "warnings")}


def _isolate(device: str) -> None:
    """The worker sees only this device and this source tree, and never a database or store that the shell names."""
    for name in [name for name in os.environ if name.startswith("PRUNERY_")]:
        del os.environ[name]
    paths = [str(Path(prunery.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    index, visible = device.partition(":")[2], os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible and index else index
