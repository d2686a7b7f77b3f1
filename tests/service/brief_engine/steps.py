from search import steps
from tests.shortcuts import ONNXRegistry, take_shortcuts

take_shortcuts()
# Every job is verified in a fresh process, which has the table for nothing if it is forked from one that has it.
ONNXRegistry.from_torchlib()


def __getattr__(name):
    return getattr(steps, name)
