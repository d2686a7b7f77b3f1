"""The kinds of sparsity, and what may be known of them without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SparsityKind:
    cutter: str
    """The class that makes its cuts, as `module:name`."""
    saves_work: bool
    """Whether a cut lowers MACs, latency and the size of the file."""


KINDS = {
    "structured": SparsityKind("pruning.cutters.structured:StructuredCutter", saves_work=True),
    "unstructured": SparsityKind("pruning.cutters.unstructured:UnstructuredCutter", saves_work=False),
}
