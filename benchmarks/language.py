"""A small language model, through the service, to shapes that its own config can state.

python -m benchmarks.language --data DIR --keep DIR [--minutes 20]

The job sees only DIR/wikitext2/valid.txt. Stock transformers then scores the dense model and pretrained/ on the first
blocks of test.txt. A result that is already in --keep is scored without a new job.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import httpx

from benchmarks.memory import watching_memory
from benchmarks.records import save
from service.launch import running_server
from service.settings import Settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS, BLOCK_TOKENS = 0.8, 128
MOST_ABOVE_DENSE = 0.35
MEMORY_BYTES, MEMORY_PER_WEIGHT_BYTE = 2e9, 6


def run_job(model: str, text: Path, minutes: float, keep: Path) -> None:
    spec = {"cuts": {"stock": True}}
    with (
        tempfile.TemporaryDirectory() as home,
        watching_memory() as memory,
        running_server(Settings(home=Path(home), log_level="warning")) as server,
        server.client() as client,
    ):
        job = client.submit(model, text, params=PARAMS, minutes=minutes, spec=spec).wait()
        result = job.download(keep)
        token = {"Authorization": f"Bearer {server.secrets.token}"}
        trials = httpx.get(f"{server.url}/api/v1/jobs/{job.id}/trials", headers=token).json()["items"]
    curve = next(trial["curve"] for trial in trials if trial["number"] == result.trial) or [{"step": 0, "seconds": 0}]
    effort = {
        "seconds": round(job.state["elapsed_seconds"]),
        "preparing_seconds": round(job.state["preparation"]["seconds"]),
        "trials": len(trials),
        "fine_tuning_steps": curve[-1]["step"],
        "fine_tuning_seconds": round(curve[-1]["seconds"]),
        "peak_memory_gb": round(max(memory) / 1e9, 2),
    }
    (keep / "effort.json").write_text(json.dumps(effort))


def perplexity(model: str | Path, text: str, blocks: int) -> float:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"][: blocks * BLOCK_TOKENS]
    with torch.no_grad():
        rows = torch.tensor(tokens).view(blocks, 1, BLOCK_TOKENS)
        return math.exp(sum(float(network(row, labels=row, use_cache=False).loss) for row in rows) / blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds wikitext2/")
    parser.add_argument("--keep", type=Path, required=True, help="the folder for the job's result")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--model", default=f"hf:{MODEL}", help="a hub name or a folder")
    parser.add_argument("--blocks", type=int, default=200)
    options = parser.parse_args()
    keep, texts = options.keep, options.data / "wikitext2"
    if not (keep / "effort.json").exists():
        run_job(options.model, texts / "valid.txt", options.minutes, keep)
    report, effort = (json.loads((keep / name).read_text()) for name in ("report.json", "effort.json"))
    print(json.dumps(effort), flush=True)

    text = (texts / "test.txt").read_text(encoding="utf-8")
    models = (options.model.removeprefix("hf:"), keep / "pretrained")
    dense, pruned = (perplexity(model, text, options.blocks) for model in models)
    allowed_gb = (MEMORY_BYTES + MEMORY_PER_WEIGHT_BYTE * 4 * report["dense"]["params"]) / 1e9
    results: dict[str, Any] = {
        "model": options.model,
        "minutes": report["spec"]["budget"]["minutes"],
        "blocks": options.blocks,
        "params": round(report["pruned"]["params"] / report["dense"]["params"], 3),
        "perplexity": {"dense": round(dense, 2), "pruned": round(pruned, 2)},
        "above_dense": round(pruned / dense - 1, 3),
        "perplexity_met": pruned / dense - 1 <= MOST_ABOVE_DENSE,
        "allowed_memory_gb": round(allowed_gb, 2),
        "memory_met": effort["peak_memory_gb"] <= allowed_gb,
        "job": effort,
        "generation": report["generation"],
    }
    print(json.dumps(save("language", results), indent=1))


if __name__ == "__main__":
    main()
