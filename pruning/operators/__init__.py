"""One rule per operator family: its coupling, its size arguments and its MAC count. Importing registers them."""

from pruning.operators import (
    attention,
    convolutions,
    elementwise,
    indexing,
    matrices,
    norms,
    recurrent,
    reductions,
    shapes,
    spatial,
)

__all__ = [
    "attention",
    "convolutions",
    "elementwise",
    "indexing",
    "matrices",
    "norms",
    "recurrent",
    "reductions",
    "shapes",
    "spatial",
]
