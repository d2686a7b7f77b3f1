"""Two savings of time for every test that runs the real engine. Neither changes a file that it writes."""

from functools import cache

from torch.onnx._internal.exporter._registration import ONNXRegistry

from pruning.timing import clock

_time_paired = clock.time_paired


def take_shortcuts():
    # No test asserts a speed, so a timing may stop after its fewest turns instead of going on for seconds.
    clock.time_paired = _time_briefly
    # Each export builds this table anew, which takes longer than exporting a small model.
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


def _time_briefly(dense, candidate, device, threads, length, *more, **options):
    return _time_paired(dense, candidate, device, threads, clock.Length(0.02, clock.LEAST_TURNS), *more, **options)
