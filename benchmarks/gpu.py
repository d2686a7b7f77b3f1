"""The engine and search benchmarks on one GPU, without the service.

python -m benchmarks.gpu --data DIR --models DIR [--device cuda:0] [--minutes 2] [--only MODEL...] [--rows ROW...]
"""

import argparse
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--minutes", default="2", help="for each search")
    parser.add_argument("--only", nargs="+", help="these models of the zoo")
    parser.add_argument("--rows", nargs="+", default=["resnet56-no-gradient", "resnet56-half", "resnet20-zeros"])
    options = parser.parse_args()
    commands = [
        ["benchmarks.coverage", *(["--only", *options.only] if options.only else [])],
        ["benchmarks.search", *options.rows, "--data", options.data, "--minutes", options.minutes],
    ]
    shared = ["--models", options.models, "--device", options.device]
    codes = [subprocess.run([sys.executable, "-m", *command, *shared], check=False).returncode for command in commands]
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
