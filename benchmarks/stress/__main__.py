"""Run the stress tests and print Markdown tables: `python -m benchmarks.stress [PART...] [--minutes 30]`."""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

TIME_SHARES = {"ranks": 0.5, "changes": 0.1, "trainers": 0.2, "writers": 0.2}
"""Each part is a module whose `main(directory, seconds, seed)` prints its results and returns its failures."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(TIME_SHARES), help="default: all")
    parser.add_argument("--minutes", type=float, default=30, help="the total duration")
    parser.add_argument("--seed", type=int, default=0, help="the seed for the corpora, kills and restarts")
    arguments = parser.parse_args()
    parts = arguments.parts or list(TIME_SHARES)
    failures = []
    for part in parts:
        print(f"\n## {part}\n", flush=True)
        seconds = arguments.minutes * 60 * TIME_SHARES[part] / sum(map(TIME_SHARES.get, parts))
        with tempfile.TemporaryDirectory() as directory:
            failures += import_module(f"benchmarks.stress.{part}").main(Path(directory), seconds, arguments.seed)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
