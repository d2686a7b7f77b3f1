"""One arm of `benchmarks.minutes`. It imports the engine of whichever checkout it is started in."""

import json
import sys
import time
from pathlib import Path

from pruning.libraries import as_archive
from search.local import LocalJob
from search.spec import JobSpec
from search.steps.context import StepContext


def main(request: dict) -> None:
    """The minutes are all for searching: neither preparing nor verifying is taken from them."""
    folder = Path(request["folder"])
    model = as_archive(request["model"], folder / "dense.pt2")
    job = LocalJob(JobSpec.model_validate(request["spec"]), model, folder, StepContext("cpu", request["threads"]))
    job.prepare(Path(request["data"]), test=request["test"] and Path(request["test"])).space.verify_seconds = 0
    job.elapsed, start = 0, time.monotonic()
    winner = job.search()
    pieces = [run.outcome.slice for run in job.runs]
    result = {
        "seconds": round(time.monotonic() - start),
        "trials": pieces.count(None),
        "steps": max((piece.trained.steps for piece in pieces if piece), default=0),
        "dense": str(model),
        "winner": str(job.files(winner) / "model.pt2"),
        "preparation": job.preparation.model_dump(mode="json"),
    }
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
