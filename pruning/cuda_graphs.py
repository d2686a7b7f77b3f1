"""Recording a function's kernels once and replaying them, so that launching them no longer holds the card back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
WARM_UP_CALLS = 3
"""Libraries choose their kernels and take their memory in the first calls, which a graph cannot hold."""


@contextmanager
def on_side_stream() -> Iterator[None]:
    """Where CUDA wants the calls that warm a graph up."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


def record(function: Callable[[], T]) -> Callable[[], T]:
    """Runs nothing. A replay reads and writes the very tensors that `function` does, and returns the same ones.

    Raises `RuntimeError` if the function waits for the card, as reading a value does.
    """
    graph = torch.cuda.CUDAGraph()
    # A capture that fails would leave its own stream current. Other threads may go on pinning batches meanwhile.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function()

    def replay() -> T:
        graph.replay()
        return result

    return replay
