"""A made-up search space: independent groups of equal cost, each less sensitive than the one before."""

from collections.abc import Sequence

from pruning.costs import Costs, Size, Term
from pruning.plan import Precision
from search.records import Figures
from search.space import CostName, DimensionOptions, Effort, PrecisionOption, Space

WIDTH = 64
OPTIONS = list(range(2, WIDTH + 1, 2))
INT8 = Precision(method="static")
INT8_SPEEDUP = 2


def fake_space(names: Sequence[str], dense: Figures, cost: CostName, has_int8: bool = False) -> Space:
    units = WIDTH * len(names)
    return Space(
        dimensions=[
            DimensionOptions(
                name=name,
                options=OPTIONS,
                damage=[(1 - width / WIDTH) ** 2 / (index + 1) for width in OPTIONS],
                shared=False,
                branches=[],
            )
            for index, name in enumerate(names)
        ],
        branches=[],
        costs=Costs(
            widths=[WIDTH] * len(names),
            branch_count=0,
            sizes=[Size(locked=0, per_unit=((index, 1),)) for index in range(len(names))],
            terms=[
                Term(kind=kind, constant=total / units, sizes=(index,))
                for kind, total in (("matmul", dense.macs), ("params", dense.params))
                for index in range(len(names))
            ],
        ),
        cost=cost,
        precisions=[PrecisionOption(precision=INT8, latency_share=1 / INT8_SPEEDUP) if has_int8 else PrecisionOption()],
        int8_alone=INT8 if has_int8 else None,
        effort=Effort(calibration=8, probe=8, validation=100, test=100, scoring_batch=8, training_batch=8, steps=80),
    )
