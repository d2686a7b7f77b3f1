import os
import subprocess
import sys
import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pruning.timing.clock import LEAST_TURNS, Estimate, Length, time_paired

WORKER = """
import sys, time
from pruning.timing.lock import pause_for_timing, working_on
with working_on("test-device"), open(sys.argv[1], "a", buffering=1) as log:
    print("working", flush=True)
    for _ in range(3000):
        log.write("step\\n")
        time.sleep(0.01)
        pause_for_timing()
"""


def test_models_take_turns_on_the_threads_asked_for(monkeypatch):
    calls, durations, before = [], [], torch.get_num_threads()
    monkeypatch.setattr("pruning.timing.timer.time", SimpleNamespace(perf_counter=lambda: sum(durations)))

    def call(name, seconds):
        return lambda: (calls.append((name, torch.get_num_threads())), durations.append(seconds))

    result = time_paired(call("dense", 0.03), call("cut", 0.001), "test-device", threads=3, length=Length(0, 3))

    assert sum(a != b for a, b in pairwise(calls)) >= 2 * LEAST_TURNS
    assert {threads for _, threads in calls} == {3}
    assert torch.get_num_threads() == before
    assert (result.dense_ms.value, result.candidate_ms.value, result.speedup.value) == pytest.approx((30, 1, 30))


@pytest.mark.parametrize("turns", [LEAST_TURNS, 7, 8, 9, 11, 13, 16, 40])
def test_the_interval_of_a_median_covers_it(turns):
    draws = np.random.default_rng(0).standard_cauchy((2000, turns))
    covered = [low <= 0 <= high for low, high in (Estimate.of(row).interval for row in draws)]

    assert 0.94 < np.mean(covered) < 0.997


def test_another_process_pauses_during_a_timing_and_then_carries_on(tmp_path):
    log, sizes = tmp_path / "log", []
    with subprocess.Popen([sys.executable, "-c", WORKER, log], stdout=subprocess.PIPE, env=os.environ) as worker:
        try:
            worker.stdout.readline()
            look = lambda: (sizes.append(log.stat().st_size), time.sleep(0.01))  # noqa: E731
            time_paired(look, look, "test-device", threads=1, length=Length(0.2, 1))
            assert len(set(sizes)) == 1
            deadline = time.monotonic() + 20
            while log.stat().st_size == sizes[0]:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            worker.kill()
