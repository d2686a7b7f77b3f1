"""What a modifier is: it offers choices with their cost and harm, applies them, and writes its recipe entry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from numpy.typing import NDArray
from torch import Tensor

from pruning.data.dataset import Dataset
from pruning.libraries.pretrained.stock import Stock
from pruning.options import CutOptions
from pruning.plan import Choice, Value
from pruning.probing import Prober
from pruning.repair.calibration import Calibration, Watcher
from pruning.structure.analysis import Analysis
from pruning.structure.counting import Count
from pruning.structure.shrink import Candidate

Chosen = Mapping[str, Value]
"""By the names of a modifier's choices. One that is missing stays as it is."""
Probe = Callable[[], None]
UNPROBED_HARM = 1e3
"""For a choice that there was no time to probe. It is then made only if the goal leaves no other way."""


@dataclass(frozen=True)
class Subject:
    """The dense model, and what the job allows."""

    analysis: Analysis
    options: CutOptions
    sample: Sequence[Tensor] = ()
    """The typical input that MACs are counted on."""
    images: Sequence[int] = ()
    """The positions of the inputs that are images."""
    stock: Stock | None = None
    """What the model's config can state, if the job allows nothing else."""
    train: Dataset | None = None
    state: dict[str, NDArray] = field(default_factory=dict)
    """What the modifiers' probes have learnt and `apply` needs. Other processes are given it, and do not probe."""


class Modifier(ABC):
    name: ClassVar[str]
    order: ClassVar[int]
    """Lower is applied first. Below 20, a candidate's tensors are the dense model's own, and must not change."""
    is_after_training: ClassVar[bool] = False
    """Whether it changes what the model takes, and so is applied only to a candidate that is scored or shipped."""
    repairs_earlier: ClassVar[bool] = False
    """Whether its repair covers the earlier modifiers' changes too, so that they need none of their own."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.analysis = subject, subject.analysis

    @classmethod
    @abstractmethod
    def is_wanted(cls, subject: Subject) -> bool: ...

    def watchers(self, prober: Prober) -> list[Watcher]:
        """They see the dense model's calibration rows, before `probes` is called."""
        return []

    @abstractmethod
    def probes(self, prober: Prober) -> list[Probe]:
        """Each measures some of the harm. Where time is short, only some are called, in any order."""

    @abstractmethod
    def choices(self) -> list[Choice]:
        """With their harm as far as it has been probed."""

    @abstractmethod
    def price(self, counts: list[Count]) -> list[Count]:
        """Say how the choices change the model's work and size."""

    @abstractmethod
    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        """Make the change, repair it, and add what `apply_recipe` needs to the candidate's recipe.

        Without a calibration only the shapes need be right: the weights will be loaded, or only timed.
        """
