"""Bring what torch's own layers believe about their sizes up to date."""

import re
from typing import Any

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CHANNEL_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)


def sizes_in(text: str) -> list[int]:
    """The sizes in text such as `[batch, 12, 64]`, with -1 for one that is computed."""
    return [int(size) if size.isdecimal() else -1 for size in re.findall(r"[-\w]+", text)]


def rewrite_layer(module: Any, rewrite: dict[str, Any]) -> None:
    """The arguments of torch's own layers that their tensors do not show."""
    argument, after = rewrite["argument"], sizes_in(rewrite["after"])
    if argument == "groups" and isinstance(module, CONVOLUTIONS):
        module.groups = after[0]
    elif argument == "num_groups" and isinstance(module, nn.GroupNorm):
        module.num_groups = after[0]
    elif argument == "normalized_shape" and isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = tuple(after)
    elif argument == "sizes" and isinstance(module, nn.Unflatten):
        module.unflattened_size = tuple(after)


def refresh_sizes(module: Any) -> None:
    if isinstance(module, CONVOLUTIONS):
        sizes = module.weight.shape[1] * module.groups, module.weight.shape[0]
        module.in_channels, module.out_channels = sizes[::-1] if module.transposed else sizes
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.num_embeddings, module.embedding_dim = module.weight.shape
    elif isinstance(module, _CHANNEL_NORMS):
        sized = module.weight if module.running_mean is None else module.running_mean
        module.num_features = module.num_features if sized is None else len(sized)
    elif isinstance(module, nn.GroupNorm) and module.weight is not None:
        module.num_channels = len(module.weight)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, nn.RNNBase):
        module.input_size = module.get_parameter("weight_ih_l0").shape[1]
        if module.proj_size:
            module.proj_size, module.hidden_size = module.get_parameter("weight_hr_l0").shape
        else:
            module.hidden_size = module.get_parameter("weight_hh_l0").shape[1]
    elif isinstance(module, nn.RNNCellBase):
        module.input_size, module.hidden_size = module.weight_ih.shape[1], module.weight_hh.shape[1]
