"""Whether Prunery works on this machine's GPU, and how well it fills it. See docs/gpu.md."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Setting:
    """What each check is given."""

    device: str
    is_quick: bool
    folder: Path
    """Empty, and the check's own."""

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]


class Failed(Exception):
    """The check ran, and its result is wrong."""


class Skipped(Exception):
    """This machine lacks something optional."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)
