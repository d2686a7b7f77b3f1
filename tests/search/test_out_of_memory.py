import pytest
import torch

from prunery.errors import PruneryError
from pruning.repair.calibration import Calibration
from pruning.scoring import Scorer
from pruning.structure.proof import Checks
from pruning.training.teacher_student import TeacherStudent
from search.steps.stopwatch import Stopwatch
from service.failures import failure_of

SPEC = {"goal": {"macs": 0.5}, "budget": {"trials": 1}}


@pytest.fixture
def run_out(monkeypatch):
    """Make the next so many calls of a method run out of memory."""

    def inject(kind, name, times=1):
        method, left = getattr(kind, name), iter(range(times))

        def cramped(*arguments, **options):
            if next(left, None) is not None:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            return method(*arguments, **options)

        monkeypatch.setattr(kind, name, cramped)

    return inject


def ran_out(warnings):
    return [line.partition(" ran out")[0] for line in warnings if "ran out of memory" in line]


def test_each_stage_recovers_with_fewer_rows_and_locks_nothing(start, run_out):
    run_out(Checks, "_close")
    run_out(Calibration, "stepper")
    job = start(fine_tune=False, **SPEC)
    assert not job.preparation.space.unproven
    assert len(job.preparation.model.groups) == 3
    assert (job.preparation.space.effort.calibration, job.preparation.space.effort.validation) == (512 // 16, 1000)

    run_out(Stopwatch, "compare")
    winner = job.search()
    run_out(Scorer, "compare")
    report = job.verify(winner)

    assert report.goal_met
    assert ran_out(report.warnings) == ["Preparing", "Trial 0", "Verifying"]


@pytest.mark.parametrize(
    ("kind", "name", "stage"), [(Checks, "_close", "Preparing"), (TeacherStudent, "loss", "Trial 0")]
)
def test_a_stage_that_never_fits_fails_by_its_own_name(start, run_out, kind, name, stage):
    run_out(kind, name, times=1000)

    with pytest.raises(PruneryError, match=f"{stage} ran out of memory on cpu.*2.00 GiB") as failed:
        start(**SPEC).search()
    assert failure_of(failed.value)["code"] == "out_of_memory"
