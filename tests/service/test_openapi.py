"""Requests that Schemathesis derives from our own OpenAPI schema never get a 5xx."""

import os

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

EXAMPLES = int(os.environ.get("PRUNERY_TEST_EXAMPLES", "10"))
UNSERVED = {"validation": None, "test": None, "device": "absent", "timed_on": None}


def test_no_generated_request_gets_a_server_error(api):
    request = api.request_for(trials=2)
    job_id = api.ended(api.post("/jobs", json=request).json()["id"])["id"]
    real = {"job_id": job_id, "model_id": request["model"], "dataset_id": request["dataset"], "number": 0}
    schema = schemathesis.openapi.from_url(f"{api.root}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 20
    # Reading comes first, while the real job is still there and has ended, so that its event stream ends too.
    for operation in sorted(operations, key=lambda each: ["get", "post", "put", "delete"].index(each.method)):
        exercise(operation, real, request)


def exercise(operation, real, request):
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.booleans())
    def send(case, name_real_things):
        # A generated id is all but certain to be unknown, and so would stop at the first look-up.
        if name_real_things:
            case.path_parameters = {name: real.get(name, value) for name, value in case.path_parameters.items()}
            if operation.path.endswith("/jobs") and isinstance(case.body, dict):
                case.body |= {"model": request["model"], "dataset": request["dataset"]} | UNSERVED
        case.call_and_validate(checks=[not_a_server_error, response_schema_conformance])

    send()
