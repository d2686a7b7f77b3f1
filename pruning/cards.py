"""What is known of a GPU without asking it again. Importing this does not import torch."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

_MACS_A_CYCLE = {(8, 0): 1024, (8, 6): 256, (9, 0): 2048, (10, 0): 4096, (11, 0): 256}
"""Of one multiprocessor in bfloat16, from each compute capability on."""
_MACS_A_CYCLE_IN_FLOAT32 = 64
"""Older cards have no bfloat16, and train without their tensor cores."""
_NOMINAL_HERTZ = 1.5e9


class Card(BaseModel):
    """Nominal figures and not measured ones, so that one kind of card always gets the same plans."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    memory_gb: float
    tflops: float
    """Of matrix products, in the precision that it trains in."""

    @classmethod
    def of(cls, memory_bytes: int, multiprocessors: int, capability: tuple[int, int]) -> "Card":
        reached = [macs for since, macs in _MACS_A_CYCLE.items() if capability >= since]
        macs = reached[-1] if reached else _MACS_A_CYCLE_IN_FLOAT32
        flops = 2 * macs * multiprocessors * _NOMINAL_HERTZ
        return cls(memory_gb=round(memory_bytes / 1e9, 1), tflops=round(flops / 1e12, 1))


MODEST_CARD = Card(memory_gb=8, tflops=30)
"""Stands in for a card that a job will get, but of which nothing is known yet."""


class Cards(BaseModel):
    """Those of the workers that may serve a job. None is a worker without one."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    training: list[Card | None] = []
    timing: list[Card | None] = []
    """These workers also repair and score each new trial."""


def weakest(cards: Iterable[Card | None]) -> Card | None:
    """The least memory and the least speed among the cards, so that its plans suit them all."""
    known = [card for card in cards if card]
    if not known:
        return None
    return Card(memory_gb=min(card.memory_gb for card in known), tflops=min(card.tflops for card in known))
