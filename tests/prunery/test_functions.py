"""A user's metric or loss that hangs, exits or has no value."""

import math
import os
import signal
import stat
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import prunery
from prunery import _functions, _local
from prunery._functions import SOCKET_VARIABLE, Functions, call, serving
from pruning.tasks.user_functions import UserFunctions, UserMetric
from tests.service.fake_engine import Script
from tests.service.servers import wait_for


@pytest.fixture
def hang():
    """A function that never returns, until the test is over."""
    release = threading.Event()

    def function(*_):
        function.entered.set()
        release.wait()

    function.entered = threading.Event()
    yield function
    release.set()


@pytest.fixture
def served(monkeypatch):
    @contextmanager
    def serve(functions):
        with serving(functions) as address:
            monkeypatch.setenv(SOCKET_VARIABLE, str(address))
            yield address

    return serve


def ask(task, name):
    return call(task, name, torch.ones(2), None, *([None] if name == "metric" else []))


@pytest.mark.parametrize("name", ["metric", "loss"])
@pytest.mark.parametrize("fault", ["hangs", "exits"])
def test_a_function_that_hangs_or_exits_is_an_error_and_is_not_called_again(name, fault, hang, served):
    calls, function = [], hang if fault == "hangs" else lambda *_: sys.exit(3)
    functions = Functions(*[lambda *_: calls.append(1) or function()] * 2, None)
    if fault == "hangs":
        functions.seconds_per_call = 0.2
    words = "did not return within" if fault == "hangs" else "failed with SystemExit"
    with served(functions) as address:
        for _ in range(2):
            with pytest.raises(prunery.InputError, match=f"Your {name} {words}"):
                ask(address.name, name)
    assert wait_for(lambda: calls) == [1]


def test_the_limit_is_for_one_call_and_not_for_all_the_resamples(served, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(_functions, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def slow(*_):
        clock[0] += 0.9 * _functions.CALL_SECONDS
        threading.Event().wait(0.15)  # The watch looks meanwhile.
        return 1

    with served(Functions(slow, None, None)) as address:
        assert call(address.name, "metric", torch.ones(2), None, torch.ones(3, 2).long()) == [1, 1, 1]


def test_only_its_user_can_reach_the_socket():
    with serving(Functions(None, None, None)) as address:
        assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700


@pytest.fixture
def searching(fake_server, tmp_path, monkeypatch):
    """Runs `prune` on a job that would never end. Once it has a result, its metric is called as a worker calls it."""
    (tmp_path / "model.pt2").write_text(Script(hang=[1]).model_dump_json())
    (tmp_path / "data.npz").write_text("data")

    def work(job_of, address):
        wait_for(lambda: (job := job_of()) and job.state["files"])
        with pytest.raises(prunery.InputError):
            ask(address.name, "metric")

    @contextmanager
    def server(variables, progress):
        monkeypatch.setenv(SOCKET_VARIABLE, variables[SOCKET_VARIABLE])
        with prunery.Client(fake_server) as client:
            arguments = lambda: next(iter(client.jobs(status="running")), None), Path(variables[SOCKET_VARIABLE])
            worker = threading.Thread(target=work, args=arguments)
            worker.start()
            try:
                yield client
            finally:
                for job in client.jobs(status="running"):
                    job.cancel()

    monkeypatch.setattr(_local, "_private_server", server)
    files = tmp_path / "model.pt2", tmp_path / "data.npz"
    return lambda metric: prunery.prune(*files, metric=metric, trials=5, out=tmp_path / "out", progress=False)


def test_prune_ends_with_the_error_and_does_not_use_up_its_budget(searching, hang, monkeypatch):
    monkeypatch.setattr(_functions, "CALL_SECONDS", 0.2)
    with pytest.raises(prunery.InputError, match="Your metric did not return"):
        searching(hang)


def test_ctrl_c_ends_prune_while_the_metric_hangs(searching, hang):
    def press_ctrl_c(*_):
        os.kill(os.getpid(), signal.SIGINT)
        hang()

    with pytest.warns(UserWarning, match="best model so far"):
        assert searching(press_ctrl_c).trial == 0


@pytest.mark.parametrize(
    ("score", "output", "words"),
    [
        (math.nan, 0.0, "returned nan for a pruned model"),
        (math.inf, 0.0, "returned inf for a pruned model"),
        (1.0, math.nan, "outputs hold NaN"),
    ],
)
def test_a_metric_with_no_value_for_the_pruned_model_alone_is_an_error(score, output, words, served):
    functions = Functions(lambda outputs, _: 90 if outputs.any() else score, None, None)
    with served(functions) as address:
        layout = _functions.pytree.treespec_dumps(_functions.pytree.tree_structure("0"))
        reach = UserFunctions(
            key=address.name, metric="m", loss=None, task=None, layout=layout, leaves=["0"], paths=["0"]
        )
        task, dense, pruned = (
            UserMetric(SimpleNamespace(beside=(), beside_weight=0), reach),
            [(torch.ones(1), None, None)],
            [(torch.tensor([output]), None, None)],
        )
        assert task.metric(dense, dense) == 90
        with pytest.raises(prunery.InputError, match="not finite for the dense model"):
            task.check_dense(pruned)
        assert functions.failure is None

        with pytest.raises(prunery.InputError, match=words):
            task.metric(pruned, dense)
    assert words in functions.failure.detail
