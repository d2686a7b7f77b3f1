"""Cutting small modules, for the engine's tests."""

import tempfile
from pathlib import Path

import torch

from pruning.archive.reader import read
from pruning.cutter import Cutter
from pruning.modifiers.base import Subject
from pruning.options import CutOptions
from pruning.structure.analysis import analyse
from pruning.structure.proof import Checks, prove


def export(module, *inputs, decompose=False):
    shapes = [{0: torch.export.Dim.DYNAMIC} for _ in inputs]
    program = torch.export.export(module.eval(), inputs, dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program.run_decompositions() if decompose else program, Path(folder, "model.pt2"))
        return read(Path(folder, "model.pt2"))


def proven(network, inputs):
    """The analysis, once both proofs have held and each group has shown that they could have failed."""
    analysis = analyse(network)
    proof = prove(analysis, inputs)
    assert proof.failed == {}
    assert proof.could_fail
    checks = Checks(analysis, inputs)
    assert [group.name for group in analysis.groups[:8] if not checks.notices_miswiring([group])] == []
    return analysis


def cutter_for(analysis, **options):
    cutter = Cutter(Subject(analysis, CutOptions(**{"criterion": "l2", **options})))
    cutter.rank_by_weights()
    return cutter


def halved(analysis):
    cutter = cutter_for(analysis)
    return cutter.cut(cutter.widths.uniform(0.5))


def resized(inputs, batch):
    return tuple(tensor[torch.arange(batch) % len(tensor)] for tensor in inputs)
