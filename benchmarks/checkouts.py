"""Another commit of Prunery, as the peer of a benchmark."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
THREADS = max(1, (os.cpu_count() or 2) // 2)
"""For each of two checkouts that run side by side."""


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        yield Path(folder)


def environment(checkout: Path, folder: Path) -> dict[str, str]:
    """With a temporary folder of its own, so that neither pauses for the other's timings."""
    (folder / "tmp").mkdir(parents=True)
    own = {"PYTHONPATH": checkout, "PYTHONSAFEPATH": 1, "TMPDIR": folder / "tmp", "OMP_NUM_THREADS": THREADS}
    return os.environ | {name: str(value) for name, value in own.items()}
