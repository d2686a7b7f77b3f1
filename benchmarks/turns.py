"""How long a one-minute job takes behind a ten-minute fine-tune, on one worker.

python -m benchmarks.turns MODEL.pt2 DATA
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.records import save
from service.launch import running_server
from service.settings import Settings
from tests.service.client import Api
from tests.service.servers import wait_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, running_server(Settings(home=Path(home)), workers=1) as server:
        client, api = server.client(), Api.of(server)
        long = client.submit(options.model, options.data, macs=0.5, trials=1, progress=False)
        # With its one trial done and the count lifted, all the minutes of an extension go to the fine-tune.
        wait_for(lambda: "Fine-tuning" in " ".join(api.log(long.id)), 300)
        long.cancel()
        long.extend(minutes=11)
        wait_for(lambda: long.refresh().status == "running")

        start, waited_for = time.monotonic(), set()
        short = client.submit(options.model, options.data, macs=0.7, minutes=1, progress=False)
        while short.refresh().status in ("queued", "running"):
            waited_for.add(short.state["waiting_for"])
            time.sleep(1)
        result = {
            "seconds": round(time.monotonic() - start),
            "status": short.status,
            "own_seconds": round(short.state["elapsed_seconds"]),
            "waited_for": sorted(filter(None, waited_for)),
            "long_job_seconds_left": round(long.refresh().state["progress"]["seconds_left"]),
        }
        long.cancel()
    print(json.dumps(save("turns", result), indent=1))


if __name__ == "__main__":
    main()
