"""Where benchmarks find model files and leave their results."""

import importlib.util
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from pruning.timing.hardware import describe_hardware

OUT = Path(__file__).parent / "results"


def save(name: str, results: dict[str, Any]) -> dict[str, Any]:
    OUT.mkdir(exist_ok=True)
    record = {"hardware": describe_hardware("cpu"), "cores": os.cpu_count(), **results}
    (OUT / f"{name}.json").write_text(json.dumps(record, indent=2))
    return record


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None or not path.exists():
        raise SystemExit(f"There is no {path}.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
