import pytest

from service.jobs.idempotency import request_checksum
from service.schemas import JobRequest

REQUEST = {"model": "m", "dataset": "d", "goal": {"speedup": 2}, "latency": {"runtime": "onnxruntime"}}
STORED_BY_THE_FIRST_RELEASE = "378f160462cf2ebd0a1ca3670a247bb35b988e1c2b54635ab6b59ed5bc48a299"


@pytest.mark.parametrize("defaults", [{}, {"precision": "float", "cuts": {"rescale": False}}])
def test_a_request_keeps_the_checksum_that_the_first_release_stored(defaults):
    found = request_checksum(JobRequest(**REQUEST | defaults))
    assert found == STORED_BY_THE_FIRST_RELEASE, "List each new field of a request in _LATER_FIELDS."


def test_each_later_field_makes_another_request():
    changes = [{}, {"precision": "auto"}, {"precision": "int8"}, {"cuts": {"rescale": True}}]
    changes += [{"goal": goal} for goal in ({}, {"latency_ms": 2}, {"size_mb": 2})]
    assert len({request_checksum(JobRequest(**REQUEST | change)) for change in changes}) == len(changes)
