"""Whether to fine-tune in bfloat16."""

import torch

from pruning.data.batch import Batch
from pruning.graph.network import Network
from pruning.matmul import cpu_abilities
from pruning.tasks.base import Task
from pruning.training.fall_backs import refuses_bfloat16

_TOLERATED = 0.03


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than full precision."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    abilities = cpu_abilities()
    return device.type == "cpu" and bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


@torch.no_grad()
def rounding_is_harmless(dense: Network, pruned: Network, task: Task, batch: Batch) -> bool:
    """Whether bfloat16 moves the dense model's outputs far less than the cut did. Large logits, for one, are lost."""
    exact, cut = (network(*(tensor.clone() for tensor in batch.inputs)) for network in (dense, pruned))
    try:
        with torch.autocast(dense.device.type, torch.bfloat16):
            rounded = dense(*(tensor.clone() for tensor in batch.inputs))
    except RuntimeError as error:
        if not refuses_bfloat16(error):
            raise
        return False
    return bool(task.whole_divergence(rounded, exact, batch) < _TOLERATED * task.whole_divergence(cut, exact, batch))
