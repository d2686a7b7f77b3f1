import json
import os
import time
from dataclasses import replace
from pathlib import Path

from tests.service.fake_engine import Script, steps
from tests.service.gated_engine import PREFIX


def run(model, step, context, **more):
    salt = Script.model_validate_json(model.read_bytes()).salt
    if salt.startswith(PREFIX):
        _wait_at(Path(salt.removeprefix(PREFIX)), step, context)
        if step.kind == "train" and not step.steps:
            # The wait stands for the training, so a slice that only the clock limits ends at once.
            context = replace(context, should_stop=lambda: True)
    return steps.run(model=model, step=step, context=context, **more)


def _wait_at(gate, step, context):
    passes = gate / str(step.index), gate / "open"
    if not passes[0].exists():
        with (gate / "arrivals").open("a") as arrivals:
            print(json.dumps(step.model_dump(mode="json") | {"pid": os.getpid()}), file=arrivals)
    while not (context.should_stop() or any(map(Path.exists, passes))):
        time.sleep(0.05)


def __getattr__(name):
    return getattr(steps, name)
