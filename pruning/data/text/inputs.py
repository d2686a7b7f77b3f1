"""What each input of a text model is for. Names tell most of it, and running the model tells the rest."""

from typing import Literal

import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.shapes import describe_inputs
from pruning.graph.network import Network

InputRole = Literal["ids", "types", "positions", "mask", "padding"]
"""A mask is true for real tokens, and `padding` is its opposite."""
_ROLES_BY_WORD: dict[str, InputRole] = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}
_ROUNDING = 1e-4
"""Of the largest output. A mixture of experts sums in another order when other tokens change."""


def input_roles(network: Network, title: str, others: list[str]) -> dict[str, InputRole]:
    """By name, without the `others`."""
    roles: dict[str, InputRole] = {
        name: next((role for word, role in _ROLES_BY_WORD.items() if word in name), "ids")
        for name in network.signature.inputs
        if name not in others
    }
    if list(roles.values()).count("ids") != 1:
        detail = f"{title} holds text, but the model takes {describe_inputs(network.signature)}."
        remedy = "Name the inputs input_ids, attention_mask and token_type_ids, or give an .npz with an array for each."
        raise InputError("data_fields", detail, remedy)
    # torch.nn's padding masks mark the padding, and other libraries' masks of the same name mark the rest.
    flipped: dict[str, InputRole] = {
        name: "padding" if role == "mask" and "pad" in name else role for name, role in roles.items()
    }
    if flipped != roles and not others and _ignores_later_tokens(network, flipped, as_padding=True):
        return flipped
    return roles


def is_causal(network: Network, roles: dict[str, InputRole]) -> bool:
    return _ignores_later_tokens(network, roles, as_padding=False)


@torch.no_grad()
def _ignores_later_tokens(network: Network, roles: dict[str, InputRole], as_padding: bool) -> bool:
    """Whether the outputs, for the row or for its first token, stay the same when the row's second half changes."""
    inputs = network.signature.inputs
    rows, length = next(iter(inputs.values())).sizes
    places = torch.arange(length).expand(rows, length)
    later = places >= max(1, length // 2)

    def outputs(token: int) -> Tensor:
        made = {"ids": torch.where(later, token, 1), "types": torch.zeros_like(places), "positions": places}
        made |= {"padding": later & as_padding, "mask": ~(later & as_padding)}
        given = (made[roles[name]].to(network.device, info.dtype).contiguous() for name, info in inputs.items())
        firsts = (x[:, 0] if x.shape[:2] == places.shape else x for x in network(*given))
        return torch.cat([x.float().nan_to_num(0, 0, 0).flatten() for x in firsts])

    before, after = outputs(0), outputs(1)
    return bool((before - after).abs().max() <= _ROUNDING * before.abs().max())
