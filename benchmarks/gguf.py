"""A `--stock` result in llama.cpp, against quantising the dense model alone to about the same size.

python -m benchmarks.gguf DENSE PRUNED --converter convert_hf_to_gguf.py --text FILE

Both models are folders for transformers. llama-quantize and llama-perplexity must be on the PATH.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.records import save

TYPES = ("Q5_0", "Q4_K_M", "Q4_0")


def run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True, errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("dense", "pruned"):
        parser.add_argument(name, type=Path)
    for name in ("--converter", "--text"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--blocks", type=int, default=8, help="of 128 tokens")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        whole, small = Path(folder, "whole.gguf"), Path(folder, "small.gguf")
        for name in ("dense", "pruned"):
            run(sys.executable, options.converter, getattr(options, name), "--outfile", whole)
            for kind in TYPES:
                run("llama-quantize", whole, small, kind)
                said = run(
                    "llama-perplexity", "-m", small, "-f", options.text, "-c", 128, "--chunks", options.blocks, "-t", 1
                )
                perplexity = float(re.findall(r"PPL = ([0-9.]+)", said)[-1])
                results[f"{name} {kind}"] = {"size_mb": round(small.stat().st_size / 1e6), "perplexity": perplexity}
    print(save("gguf", {"blocks": options.blocks, "files": results}))


if __name__ == "__main__":
    main()
