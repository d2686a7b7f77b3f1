"""For every test that runs the real engine in its own process: timings that are brief and always the same.

A search chooses its widths, precision and winner by timings, so real ones would make a test's outcome depend on the
processor and its load. Here a model takes as long as it is large. No shortcut changes how a file is written.
"""

from dataclasses import replace
from functools import cache
from weakref import WeakKeyDictionary

from torch.onnx._internal.exporter._registration import ONNXRegistry

from pruning.runtimes import runtimes
from pruning.runtimes.eager import Eager
from pruning.timers import LocalTimer
from pruning.timing import clock

_CALL_MS, _MS_A_MEGABYTE = 0.02, 4
_megabytes = WeakKeyDictionary()
_time_paired, _time, _draft = clock.time_paired, LocalTimer.time, Eager.draft


def take_shortcuts():
    clock.time_paired, LocalTimer.time, Eager.draft = _time_briefly, _time_by_size, _weighed_draft
    for kind in runtimes().values():
        kind.load = _weighing(kind.load)
    # Each export builds this table anew, which takes longer than exporting a small model.
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


def use_real_timings(monkeypatch):
    monkeypatch.setattr(LocalTimer, "time", _time)


def _time_briefly(dense, candidate, device, threads, length, *more, **options):
    return _time_paired(dense, candidate, device, threads, clock.Length(0.02, clock.LEAST_TURNS), *more, **options)


def _time_by_size(timer, dense, candidate, inputs, length, overhead_ms=0):
    """Both still run, under the real lock."""
    real = _time(timer, dense, candidate, inputs, length, overhead_ms)
    first, second = (_CALL_MS + overhead_ms + _MS_A_MEGABYTE * _megabytes.get(one, 0) for one in (dense, candidate))
    return replace(real, dense_ms=_around(first), candidate_ms=_around(second), speedup=_around(first / second))


def _around(value):
    return clock.Estimate(value, (0.99 * value, 1.01 * value))


def _weighing(load):
    def weighed_load(runtime, folder, signature):
        _megabytes[artifact := load(runtime, folder, signature)] = runtime.size_mb(folder)
        return artifact

    return weighed_load


def _weighed_draft(runtime, source):
    _megabytes[artifact := _draft(runtime, source)] = sum(x.nbytes for x in source.network.tensors.values()) / 1e6
    return artifact
