import numpy as np
import pytest
import torch

import prunery
from search.local import LocalJob
from search.spec import JobSpec
from search.steps.context import StepContext
from tests.nets import digits, trained


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("digits"), digits()
    np.savez(folder / "digits.npz", x=x, y=y)
    return prunery.export(trained(), (torch.from_numpy(x[:2]),), folder / "model.pt2"), folder / "digits.npz"


@pytest.fixture
def start(files, tmp_path_factory):
    """A prepared job, with fine-tuning cut short."""

    def prepared(model=files[0], data=files[1], test=None, steps=24, **spec):
        job = LocalJob(JobSpec.model_validate(spec), model, tmp_path_factory.mktemp("job"), StepContext())
        job.prepare(data, test=test).space.effort.steps = steps
        return job

    return prepared
