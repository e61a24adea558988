"""The public `pack` function: its arguments, its errors and its use from scripts."""

import json
import multiprocessing
import os
import subprocess
import sys

import pytest

from shardio import BadSampleError, SettingsError
from shardio.importers.record import ErrorCode
from shardio.packing.pack import PackSettings, pack
from tests.support.corpora import generate_keys, read_directory, run_cli, write_manifest
from tests.support.media import read_corpus_media

UNGUARDED_SCRIPT = """\
import sys
from shardio.packing.pack import pack
print("started", flush=True)
main_module = sys.modules["__main__"]
result = pack("raw/train.jsonl", "corpus", jobs=2, shard_size="100kB", overwrite=True)
print(result.status, result.manifest.shard_count > 2, sys.modules["__main__"] is main_module, "torch" in sys.modules)
"""


def test_sources_may_be_a_path_a_pattern_or_a_list(tmp_path):
    first = write_manifest(tmp_path / "raw", 2, name="0.jsonl")
    second = write_manifest(tmp_path / "raw", 2, start=2, name="1.jsonl")
    cases = {
        "path": (first, 2),
        "string": (str(first), 2),
        "pattern": (tmp_path / "raw/{0..1}.jsonl", 4),
        "list": ([first, str(second)], 4),
    }
    for name, (sources, sample_count) in cases.items():
        assert pack(sources, tmp_path / name, jobs=1).status == "published"
        assert list(read_corpus_media(tmp_path / name)) == generate_keys(sample_count)


def test_keywords_match_the_cli_options(manifest, tmp_path):
    options = ["--shard-size=100kB", "--codec=wav", "--sample-rate=8000", "--channel=0", "--bit-depth=24"]
    command_result = run_cli("pack", manifest, tmp_path / "cli", *options, "--shuffle", "--seed=3", "-j1", "--json")
    conversion = {"codec": "wav", "sample_rate": 8000, "channel_selector": 0, "bit_depth": 24}
    result = pack(manifest, tmp_path / "python", shard_size="100kB", shuffle=True, seed=3, jobs=1, **conversion)
    assert read_directory(tmp_path / "python") == read_directory(tmp_path / "cli")
    assert result.to_json() == json.loads(command_result.stdout)
    assert list(result.to_json()) == ["status", "samples", "shards", "size", "bad_rows", "segments", "reused_shards"]


def test_keywords_override_settings(manifest, tmp_path):
    settings = PackSettings(shard_size="100kB", shuffle=True, jobs=1)
    result = pack(manifest, tmp_path / "corpus", settings, shuffle=False)
    assert result.manifest.shard_count > 1
    assert list(read_corpus_media(tmp_path / "corpus")) == generate_keys(60)


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"sources": 3}, "sources"),
        ({"dest": None}, "dest"),
        ({"settings": {"jobs": 1}}, "settings"),
        ({"jobs": 0}, "jobs"),
        ({"seed": -1}, "seed"),
        ({"codec": "mp3"}, "codec"),
        ({"part": (2, 2)}, "part"),
        ({"part": "0/2"}, "part"),
        ({"import_options": {"format": "nemo"}}, "import_options"),
        ({"in_place": True, "codec": "wav"}, "in_place"),
    ],
    ids=str,
)
def test_invalid_argument_raises_before_writing(tmp_path, arguments, parameter):
    with pytest.raises(SettingsError, match=parameter) as error:
        pack(**{"sources": tmp_path / "train.jsonl", "dest": tmp_path / "corpus", **arguments})
    assert error.value.parameter == parameter
    assert not list(tmp_path.iterdir())


def test_unknown_keyword_raises_type_error(manifest, tmp_path):
    with pytest.raises(TypeError, match="shardsize"):
        pack(manifest, tmp_path / "corpus", shardsize=1)


def test_check_error_lists_the_first_bad_rows_and_the_remedy(manifest, tmp_path):
    for key in generate_keys(7):
        (manifest.parent / f"audio/{key}.flac").unlink()
    with pytest.raises(BadSampleError) as error:
        pack(manifest, tmp_path / "corpus", jobs=1)
    summary, *rows, remedy = str(error.value).splitlines()
    assert summary == f"nothing was published: 7 bad rows, listed in {tmp_path}/corpus/bad-samples.jsonl:"
    assert [row.split(": ")[0] for row in rows] == [f"  {manifest}:{line}" for line in range(1, 6)]
    assert "7 rows reference missing files" in remedy
    assert "audio_root" in remedy
    assert "skip_bad=True" in remedy

    result = pack(manifest, tmp_path / "corpus", jobs=1, skip_bad=True)
    assert result.status == "published"
    assert [problem.code for problem in result.problems] == [ErrorCode.MISSING_FILE] * 7


def test_check_defaults_to_false_only_with_a_settings_object(manifest, tmp_path):
    (manifest.parent / "audio/utt-0.flac").write_bytes(b"")
    dest = tmp_path / "corpus"
    assert pack(manifest, dest, PackSettings(jobs=1)).status == "refused"
    assert pack(manifest, dest, jobs=1, check=False).status == "refused"
    with pytest.raises(BadSampleError, match="1 bad row,") as error:
        pack(manifest, dest, PackSettings(jobs=1), check=True)
    assert "audio_root" not in str(error.value)


def test_check_does_not_raise_for_a_waiting_part(manifest, tmp_path):
    result = pack(manifest, tmp_path / "corpus", jobs=1, shard_size="100kB", part=(0, 2))
    assert result.status == "waiting for other parts"


def test_error_code_of_a_file_deleted_after_the_scan_is_stored_in_the_checkpoint(manifest, tmp_path):
    def delete_file(stage, total, increment):
        if stage == "Packing":
            (manifest.parent / "audio/utt-0.flac").unlink(missing_ok=True)

    [problem] = pack(manifest, tmp_path / "corpus", jobs=1, check=False, on_progress=delete_file).problems
    assert problem.code == ErrorCode.MISSING_FILE
    checkpoint = json.loads((tmp_path / "corpus/unfinished/shard-000000.json").read_bytes())
    assert checkpoint["notes"]["problem_codes"] == [ErrorCode.MISSING_FILE]
    assert list(json.loads((tmp_path / "corpus/bad-samples.jsonl").read_bytes())) == ["source", "line", "path", "cause"]


@pytest.mark.parametrize(
    ("arguments", "temp_name"),
    [(["script.py"], None), (["script.py"], "x" * 110), (["-m", "script"], None), (["-"], None), (["-i"], None)],
    ids=["script", "script with spawn", "module", "standard input", "repl"],
)
def test_script_without_a_main_guard_runs_once(manifest, tmp_path, arguments, temp_name):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    environment = dict(os.environ)
    if temp_name:  # The path is too long for the fork server's socket.
        (tmp_path / temp_name).mkdir()
        environment["TMPDIR"] = str(tmp_path / temp_name)
    process = subprocess.run(
        [sys.executable, *arguments],
        input=UNGUARDED_SCRIPT,
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.stdout.splitlines() == ["started", "published True True False"], process.stderr
    assert process.returncode == 0
    assert list(read_corpus_media(tmp_path / "corpus")) == generate_keys(60)


def test_daemonic_process_uses_threads(manifest, tmp_path):
    with multiprocessing.Pool(1) as pool:
        result = pool.apply(pack, (manifest, tmp_path / "corpus"), {"jobs": 2, "shard_size": "100kB"})
    assert result.manifest.sample_count == 60


def test_worker_processes_compute_the_same_input_fingerprints(tmp_path, monkeypatch):
    manifest_path = write_manifest(tmp_path, 12)
    with manifest_path.open("a") as manifest:
        manifest.write("a bad row, so that the checkpoints remain\n")
    options = {"shard_size": "30kB", "shuffle": True, "check": False}
    pack(manifest_path, tmp_path / "corpus", jobs=1, **options)

    monkeypatch.setattr("shardio.packing.sharding._MIN_RECORDS_PER_PROCESS", 1)
    result = pack(manifest_path, tmp_path / "corpus", jobs=2, skip_bad=True, **options)
    assert result.reused_shard_count == result.manifest.shard_count > 1
