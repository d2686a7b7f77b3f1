import prunery
from service.demo import submit_demo
from tests.service.servers import wait_for


def test_the_demo_trains_a_model_that_the_server_finds_accurate(server):
    job = submit_demo(prunery.Client(server))
    try:
        wait_for(lambda: job.refresh().state["preparation"] or job.state["error"], seconds=300)
    finally:
        job.cancel()
    assert job.state["error"] is None and job.state["preparation"]["dense"]["metric"] > 95
    assert job.state["preparation"]["baselines"]["int8"]["metric"] > 95
