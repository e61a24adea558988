"""Unfinished packs that release 0.1 wrote are resumed. Never regenerate the files in `golden/`.

Input fingerprints cover the URLs and versions of the source files. fsspec's in-memory file system makes both the same
on every machine.
"""

import json
import shutil
from pathlib import Path

import fsspec
import pytest

from shardio import ImportOptions
from shardio.packing.pack import pack
from tests.support.corpora import read_directory

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
REPORT_NAME = "bad-samples.jsonl"
CASES = {
    "converted": (
        "rows.jsonl",
        {
            "codec": "wav",
            "channel_selector": 0,
            "sample_rate": 8000,
            "bit_depth": 16,
            "import_options": ImportOptions(array_fields=["codes"]),
            "shuffle": True,
            "seed": 3,
        },
    ),
    "archive": ("audio.tar.gz", {}),
    "indexed": ("rows.jsonl", {"in_place": True}),
}


@pytest.fixture(autouse=True)
def memory_sources():
    filesystem = fsspec.filesystem("memory")
    for path in (GOLDEN_DIRECTORY / "sources").iterdir():
        filesystem.pipe_file(f"/golden/{path.name}", path.read_bytes())
    yield
    filesystem.rm("/golden", recursive=True)


def read_without_messages(directory):
    """Return the files by name, with error messages blanked: their wording is not part of the format."""
    files = read_directory(directory)
    report_rows = [json.loads(line) | {"cause": ""} for line in files[REPORT_NAME].splitlines()]
    files[REPORT_NAME] = json.dumps(report_rows)
    for path in directory.glob("unfinished/shard-*.json"):
        checkpoint = json.loads(path.read_bytes()) | {"_xxh3": ""}
        for problem in checkpoint["notes"]["problems"]:
            problem[3] = ""
        files[f"unfinished/{path.name}"] = json.dumps(checkpoint)
    return files


def pack_case(case, dest, **overrides):
    source, options = CASES[case]
    return pack(f"memory://golden/{source}", dest, check=False, jobs=1, shard_size="14kB", **options, **overrides)


@pytest.mark.parametrize("case", CASES)
def test_checkpoints_and_report_match_the_golden_bytes(tmp_path, case):
    assert pack_case(case, tmp_path).status == "refused"
    assert read_without_messages(tmp_path) == read_without_messages(GOLDEN_DIRECTORY / case)


@pytest.mark.parametrize("case", CASES)
def test_resume_reuses_every_finished_shard(tmp_path, case):
    dest = shutil.copytree(GOLDEN_DIRECTORY / case, tmp_path / "corpus")
    checkpoint_count = len(list(dest.glob("unfinished/shard-*.json")))
    result = pack_case(case, dest, skip_bad=True)
    assert result.status == "published"
    assert result.reused_shard_count == checkpoint_count > 0
    assert read_without_messages(dest)[REPORT_NAME] == read_without_messages(GOLDEN_DIRECTORY / case)[REPORT_NAME]
