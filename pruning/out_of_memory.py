"""Recognising that memory ran out, so that it is not taken for a fault of the model or of a cut."""

import re

import torch

from prunery.errors import PruneryError

# Only torch's own CUDA allocator raises a class of its own.
_MESSAGES = re.compile(
    r"CUDA (error|failure \d+): out of memory|(CUBLAS|CUDNN|CUSOLVER)_STATUS_\w*ALLOC\w*_FAILED"
    r"|can't allocate memory|Failed to allocate memory|std::bad_alloc"
    r"|could not create a primitive$"  # oneDNN, when it finds no memory for a kernel that it does have.
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also if that is what caused it."""
    while error is not None:
        # Our own messages may quote a user's file.
        says_so = not isinstance(error, PruneryError) and _MESSAGES.search(str(error))
        if says_so or isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        error = error.__cause__
    return False


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a handler that would read any other failure as an answer."""
    if is_out_of_memory(error):
        raise error
