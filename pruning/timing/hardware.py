"""Naming the hardware that a timing came from."""

from functools import cache

from pruning.timing.timer import name_cpu


@cache
def describe_hardware(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    return name_cpu()
