"""Which of this machine's GPUs work, and which of them a worker should take."""

import fcntl
import itertools
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prunery.errors import ServerError

_SURVEY_SECONDS = 300
logger = logging.getLogger(__name__)


def usable_cards() -> list[str]:
    """Their devices. A card that cannot be used is logged with the reason, so that the CPU is never a silent choice."""
    # A machine without a driver need not wait for torch's import. Nor one whose cards are hidden on purpose.
    has_driver = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    if not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    cards = _survey()
    for card in cards:
        if "problem" in card:
            logger.warning("No worker will use %s. %s", card["device"], card["problem"])
    return [card["device"] for card in cards if "id" in card]


@contextmanager
def claimed(device: str) -> Iterator[str]:
    """A bare `cuda` becomes the card that the fewest such workers on this host hold, until this one ends."""
    if device != "cuda":
        yield device
        return
    cards = _survey()
    if not (usable := [card for card in cards if "id" in card]):
        problems = " ".join(dict.fromkeys(card["problem"] for card in cards))
        raise ServerError("device_unavailable", f"No GPU can be used. {problems}", "Or give --device cpu.")
    for seat in itertools.count():
        for card in usable:
            path = Path(tempfile.gettempdir()) / f"prunery-{os.getuid()}-{card['id']}.worker{seat}"
            with open(os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600), "rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield card["device"]
                return


def _survey() -> list[dict[str, str]]:
    """In a process of its own, since this one never imports torch."""
    command = [sys.executable, "-P", "-m", "pruning.cuda"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_SURVEY_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        return [{"device": "cuda", "problem": f"The driver did not answer within {_SURVEY_SECONDS} s."}]
    except subprocess.CalledProcessError as error:
        last = error.stderr.strip().rpartition("\n")[2] or f"exit code {error.returncode}"
        return [{"device": "cuda", "problem": f"The test of the cards crashed: {last}"}]
    return json.loads(answer.stdout.splitlines()[-1])
