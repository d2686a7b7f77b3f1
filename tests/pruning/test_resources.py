import gc
import weakref

import torch

from pruning.resources import yield_resources


def test_discarded_cycles_do_not_pile_up():
    tensors, most = weakref.WeakSet(), 0
    gc.disable()
    try:
        for _ in range(12):
            cycle = [torch.ones(2**25)]
            cycle.append(cycle)
            tensors.add(cycle[0])
            del cycle
            yield_resources()
            most = max(most, len(tensors))
    finally:
        gc.enable()
    assert most <= 4
