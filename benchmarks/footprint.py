"""Memory and disk of a job on a random Llama of 135M parameters in bfloat16, against another commit.

python -m benchmarks.footprint [--against COMMIT]

Each runs `prunery run` with one trial and its fine-tune, for 80% of the parameters.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from benchmarks.checkouts import ROOT, checked_out, environment
from benchmarks.records import save

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
VOCABULARY, ROWS, TOKENS = 49152, 96, 32


def write_inputs(folder: Path) -> int:
    """Returns the bytes of the weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=30, vocab_size=VOCABULARY, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "llama")
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, TOKENS))
    np.savez(folder / "ids.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    return (folder / "llama/model.safetensors").stat().st_size


def bytes_on_disk(folder: Path) -> int:
    """Hard links count once."""
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def run(checkout: Path, inputs: Path, folder: Path) -> dict[str, Any]:
    """Memory is the proportional set size of all of its processes, so that shared pages count once."""
    command = [sys.executable, "-c", "from service.cli import main; main()", "run", inputs / "llama"]
    command += ["--data", inputs / "ids.npz", "--task", "agreement", "--params", "0.8", "--trials", "1"]
    command += ["--home", folder / "home", "--out", folder / "out"]
    start, memory, disk = time.monotonic(), [], [0]
    with subprocess.Popen(command, env=environment(checkout, folder)) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
                memory.append(sum(process.memory_full_info().pss for process in family))
            disk.append(bytes_on_disk(folder / "home"))
            time.sleep(0.5)
    if job.returncode:
        sys.exit(f"The job in {checkout} ended with exit code {job.returncode}.")
    return {
        "seconds": round(time.monotonic() - start),
        "peak_memory_gb": round(max(memory) / 1e9, 2),
        "memory_gb_by_twentieth": [round(float(part.max()) / 1e9, 2) for part in np.array_split(np.array(memory), 20)],
        "peak_home_gb": round(max(disk) / 1e9, 2),
        "home_gb": round(bytes_on_disk(folder / "home") / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", metavar="COMMIT")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        weights_gb, checkouts = round(write_inputs(folder) / 1e9, 3), {"ours": ROOT}
        if options.against:
            checkouts["theirs"] = stack.enter_context(checked_out(options.against))
        with ThreadPoolExecutor() as pool:
            found = dict(
                zip(checkouts, pool.map(lambda arm: run(checkouts[arm], folder, folder / arm), checkouts), strict=True)
            )
    print(save("footprint", {"against": options.against, "weights_gb": weights_gb, **found}))


if __name__ == "__main__":
    main()
