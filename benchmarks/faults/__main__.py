"""python -m benchmarks.faults [--faults 200] [--seed 0] [--minutes 1] [--keep DIR]

Linux only, and as root, since the disk that fills up is a tmpfs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.faults import run
from benchmarks.records import save
from tests.service.backends import postgres_and_s3
from tests.service.full_disk import small_disk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--minutes", type=float, default=1, help="each job's budget")
parser.add_argument("--keep", type=Path, help="a folder in which to keep the logs")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as folder, small_disk(Path(folder) / "disk") as disk, postgres_and_s3() as services:
    result = run(options.keep or Path(folder), disk, *services, options.faults, options.seed, options.minutes)
print(json.dumps(save("faults", result), indent=2))
sys.exit(bool(result["violations"] or result["over_budget"]))
