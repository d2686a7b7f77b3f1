"""Channels-last and bfloat16 only make a step quicker, and some graphs refuse them. torch says so only in words."""

import re

from prunery._export import first_lines
from pruning.skips import note_skip

_LAYOUT = re.compile(r"stride|contiguous|memory.format", re.IGNORECASE)
_DTYPE = re.compile(r"bfloat16|bf16|dtype|scalar.?type|could not create a primitive descriptor", re.IGNORECASE)


def refuses_channels_last(error: Exception) -> bool:
    """A graph may view its activations in a way that only their original layout allows. If so, that is noted."""
    return _noted(error, _LAYOUT, "without the channels-last layout")


def refuses_bfloat16(error: Exception) -> bool:
    """An operator may have no kernel for it, or want both operands in one type. If so, that is noted."""
    return _noted(error, _DTYPE, "without bfloat16")


def _noted(error: Exception, words: re.Pattern[str], how: str) -> bool:
    if is_refusal := bool(words.search(cause := first_lines(error))):
        note_skip(f"Fine-tuning took slower steps, {how}, which the model refuses: {cause}")
    return is_refusal
