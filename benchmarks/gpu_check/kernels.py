"""That the device computes, and that the proofs hold on it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import prunery
from benchmarks.gpu_check import Setting, require
from benchmarks.gpu_check.jobs import Finding
from benchmarks.gpu_check.models import TOKENS, VOCABULARY, ResNet, Transformer
from pruning.archive.reader import read
from pruning.cuda import check_card
from pruning.cutter import Cutter, open_cutter
from pruning.options import CutOptions
from pruning.structure.proof import prove
from pruning.timing.hardware import describe_hardware
from pruning.training.precision import has_bfloat16


def device(setting: Setting) -> Finding:
    """On a GPU, the test that a worker makes at its start."""
    figures: dict[str, Any] = {}
    if setting.kind == "cuda":
        figures = check_card(setting.device).model_dump()
        figures |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        torch.cuda.set_device(setting.device)
    figures |= {"threads": torch.get_num_threads(), "bfloat16": has_bfloat16(torch.device(setting.device))}
    name = describe_hardware(setting.device)
    return f"{name}: {', '.join(f'{key} {value}' for key, value in figures.items())}.", {"hardware": name, **figures}


def proofs(setting: Setting) -> Finding:
    """Rounding adds up with depth, so it is a deep model that would get false locks."""
    torch.manual_seed(0)
    images = torch.randn(4, 3, 64, 64)
    depths = (1, 1) if setting.device == "cpu" else (3, 4, 6, 3)
    cases = [(ResNet(depths, 16).calibrated(images), images)]
    cases += [] if setting.is_quick else [(Transformer().eval(), torch.randint(VOCABULARY, (4, TOKENS)))]
    groups = 0
    for model, inputs in cases:
        analysis = cutter_for(model, inputs, setting.folder, setting.device).analysis
        proof = prove(analysis, [inputs.to(setting.device)])
        require(not proof.failed, f"Sound groups failed a proof: {proof.failed}")
        require(proof.could_fail and analysis.groups, "A deliberate miswiring went unnoticed.")
        groups += len(analysis.groups)
    return f"{groups} groups are proven, and a miswiring is noticed.", {"groups": groups}


def cutter_for(model: nn.Module, inputs: Tensor, folder: Path, device: str) -> Cutter:
    """Its units are ranked by their weights, which takes no data."""
    network = read(prunery.export(model, (inputs[:2],), folder / "dense.pt2"))
    cutter = open_cutter(network, [inputs[:1]], CutOptions(criterion="l2"), device)
    cutter.rank_by_weights()
    return cutter
