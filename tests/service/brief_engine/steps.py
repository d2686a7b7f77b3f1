import itertools
import time
from dataclasses import replace

from search import steps
from tests.service.brief_engine import hold_flag
from tests.shortcuts import ONNXRegistry, take_shortcuts

take_shortcuts()
# Every job is verified in a fresh process, which has the table for nothing if it is forked from one that has it.
ONNXRegistry.from_torchlib()


def run(context, **arguments):
    asked = itertools.count()

    def should_stop():
        if next(asked) >= 1 and hold_flag().exists():
            context.progress("Held.")
            while hold_flag().exists() and not context.should_stop():
                time.sleep(0.05)
        return context.should_stop()

    return steps.run(context=replace(context, should_stop=should_stop), **arguments)


def __getattr__(name):
    return getattr(steps, name)
