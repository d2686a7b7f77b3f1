"""The real engine, with the shortcuts of tests/shortcuts.py taken in its compute processes."""

import tempfile
from pathlib import Path
from typing import Any

from service.settings import Settings


def hold_flag() -> Path:
    """While this file exists, a fine-tune stops after a few steps and waits to be cancelled."""
    return Path(tempfile.gettempdir(), "hold-fine-tunes")


def brief_settings(home: Path, **more: Any) -> Settings:
    return Settings(**{"home": home, "engine": __name__} | more)
