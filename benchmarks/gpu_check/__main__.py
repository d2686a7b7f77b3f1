"""Check Prunery on a GPU, in under 10 minutes and without a network. Exits with 1 if a check fails.

python -m benchmarks.gpu_check [--device cuda:0] [--quick] [--only CHECK...] [--out FILE]
"""

import argparse
import json
import os
import platform
import re
import sys
import time
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.runner import CHECKS, QUICK, run_checks

_PACKAGES = {
    **{
        name: name
        for name in ("torch", "chardet", "httpx", "tenacity", "onnx", "onnxruntime", "onnxscript", "openpyxl", "optuna")
    },
    **{name: name for name in ("psutil", "pyarrow", "pycocotools", "pydantic", "rich", "safetensors", "tokenizers")},
    **{"PIL": "pillow", "httpx_sse": "httpx-sse", "sklearn": "scikit-learn", "yaml": "pyyaml"},
}
"""What a job needs without the service, by module."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu for smaller sizes of the same checks")
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}, at their smallest")
    parser.add_argument("--only", nargs="+", choices=CHECKS, metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: gpu-check.json")
    options = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error(f"There is no device {options.device!r}. Give cpu or cuda:N.")
    if missing := [package for module, package in _PACKAGES.items() if not find_spec(module)]:
        parser.error(f"Some packages are missing. Run: pip install {' '.join(missing)}")

    device, start = "cuda:0" if options.device == "cuda" else options.device, time.monotonic()
    versions = {"python": platform.python_version(), "torch": version("torch")}
    record = {"device": device, "quick": options.quick, "cores": os.cpu_count(), "versions": versions}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results = []
    print(f"{'Check':<15}{'Result':<9}{'Seconds':>7}  Finding")
    for result in run_checks(options.only or (QUICK if options.quick else list(CHECKS)), device, options.quick):
        results.append(result)
        print(f"{result.name:<15}{result.status:<9}{result.seconds:>7.0f}  {result.finding}", flush=True)
        # After every check, so that a run which is cut off still leaves what it found.
        record |= {"seconds": round(time.monotonic() - start), "checks": [asdict(entry) for entry in results]}
        options.out.write_text(json.dumps(record, indent=2) + "\n")
    failed = [result.name for result in results if result.status == "failed"]
    verdict = f"Failed: {', '.join(failed)}" if failed else "No check failed"
    print(f"\n{verdict}. {record['seconds']} s in all. The figures, and any tracebacks, are in {options.out}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
