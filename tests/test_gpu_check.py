import json
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_check.runner import QUICK

ROOT = Path(__file__).parents[1]


def test_the_quick_form_passes_on_the_cpu_and_goes_on_after_a_check_that_fails(tmp_path):
    # The first two stand for a check that raises, and for one that takes its process with it.
    script = (
        "from benchmarks.gpu_check import __main__, runner;"
        "runner.CHECKS.update(raises='builtins:int', dies='sys:exit');"
        "runner.QUICK[:0] = ['raises', 'dies'];"
        "__main__.main()"
    )
    command = [sys.executable, "-c", script, "--device", "cpu", "--quick", "--out", tmp_path / "check.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    checks = json.loads((tmp_path / "check.json").read_text())["checks"]

    expected = {"raises": "failed", "dies": "failed"} | dict.fromkeys(QUICK, "passed")
    assert {check["name"]: check["status"] for check in checks} == expected, done.stdout
    assert done.returncode == 1 and "Failed: raises, dies." in done.stdout
