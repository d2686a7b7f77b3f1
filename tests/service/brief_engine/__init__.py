"""The real engine, with the shortcuts of tests/shortcuts.py taken in its compute processes."""

from pathlib import Path
from typing import Any

from service.settings import Settings


def brief_settings(home: Path, **more: Any) -> Settings:
    return Settings(**{"home": home, "engine": __name__} | more)
