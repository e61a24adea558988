"""Run the benchmarks and print Markdown tables: `python -m benchmarks [SECTION...]`."""

import argparse
import platform
from importlib import import_module
from importlib.metadata import version

from benchmarks.corpora import DATA_DIRECTORY
from shardio.concurrency import get_cpu_count

SECTION_MODULES = {
    "paths": "read_paths",
    "epochs": "later_epochs",
    "decoding": "decoding",
    "overhead": "overhead",
    "batching": "batching",
    "sequences": "sequence_packing",
    "packing": "packing",
    "verbs": "subcommands",
    "mapping": "mapping",
    "operations": "operations",
    "deleting": "deleting",
    "exporting": "exporting",
    "remote": "remote",
    "clients": "s3_clients",
    "resuming": "resuming",
    "scale": "scale",
    "changes": "changes",
    "foreign": "external_formats",
    "recipes": "sampling",
    "augmentation": "augmentation",
    "trainer": "training_loop",
    "gpu": "gpu",
    "gpu_batching": "gpu_batching",
    "scaling": "scaling",
}
"""The module of each section. Each has a function `main(round_count)`."""


def main() -> None:
    section_names = ", ".join(SECTION_MODULES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {section_names} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each measurement; the median is reported")
    arguments = parser.parse_args()
    for section in arguments.sections:
        if section not in SECTION_MODULES:
            parser.error(f"SECTION must be one of {section_names}, got {section!r}")

    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "webdataset", "lhotse"))
    print(f"{get_cpu_count()} cores, Python {platform.python_version()}, {versions}")
    for section in arguments.sections or SECTION_MODULES:
        print(f"\n## {section}\n", flush=True)
        import_module(f"benchmarks.{SECTION_MODULES[section]}").main(arguments.rounds)


if __name__ == "__main__":
    main()
