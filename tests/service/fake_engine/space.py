"""A made-up search space: independent groups of equal cost, each less sensitive than the one before."""

from collections.abc import Sequence

from pruning.costs import Costs, Size, Term
from pruning.plan import STATIC_INT8, Choice
from search.records import Figures
from search.space import CostName, Effort, SchemeOption, Space

WIDTH = 64
OPTIONS = list(range(2, WIDTH + 1, 2))
INT8 = STATIC_INT8
INT8_SPEEDUP = 2


def fake_space(names: Sequence[str], dense: Figures, cost: CostName, has_int8: bool = False) -> Space:
    choices = [
        Choice(
            modifier="narrow",
            name=name,
            options=OPTIONS,
            harm=[(1 - width / WIDTH) ** 2 / (index + 1) for width in OPTIONS],
            is_width=True,
        )
        for index, name in enumerate(names)
    ]
    return Space(
        choices=choices,
        costs=Costs(
            dense={choice.key: WIDTH for choice in choices},
            sizes=[Size(locked=0, per_unit=((choice.key, 1),)) for choice in choices],
            terms=[
                Term(kind=kind, constant=total / WIDTH / len(names), sizes=(index,))
                for kind, total in (("matmul", dense.macs), ("params", dense.params))
                for index in range(len(names))
            ],
        ),
        cost=cost,
        schemes=[SchemeOption(scheme=INT8, latency_share=1 / INT8_SPEEDUP) if has_int8 else SchemeOption()],
        int8_alone=INT8 if has_int8 else None,
        effort=Effort(calibration=8, probe=8, validation=100, test=100, scoring_batch=8, training_batch=8, steps=80),
    )
