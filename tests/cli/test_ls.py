"""`shardio ls`, and the selection options that it shares with `extract`."""

import subprocess

import pytest

import shardio
from tests.support.cli import invoke_cli, list_samples
from tests.support.corpora import SAMPLE_RATE, build_cli_command, generate_keys, get_expected_pcm, read_directory


@pytest.fixture(scope="module")
def expected_rows():
    return [
        {"key": key, "text": f"text of {key}", "duration": len(get_expected_pcm(key)) / SAMPLE_RATE}
        for key in generate_keys(120)
    ]


def test_rows_are_listed_in_corpus_order(corpus, expected_rows):
    assert list_samples(corpus) == expected_rows
    assert list_samples(corpus, corpus, "-n", 121) == [*expected_rows, expected_rows[0]]


def test_key_options_select_rows(corpus, expected_rows, tmp_path):
    key_file = tmp_path / "keys"
    key_file.write_bytes(b"\xef\xbb\xbfutt-90\r\n\r\nutt-4 \r\n")
    rows = list_samples(corpus, "--key-file", key_file, "--key", "utt-7")
    assert rows == [expected_rows[4], expected_rows[7], expected_rows[90]]
    key_file.write_text("")
    assert list_samples(corpus, "--key-file", key_file) == []


def test_raw_rows_have_byte_ranges(corpus):
    assert list_samples(corpus, "--raw", "-n1")[0]["_media"]["audio"]["offset"] == 512


def test_where_selects_the_same_samples_in_ls_and_extract(corpus, expected_rows, tmp_path):
    options = ["--where", 'duration < 0.2 and "1" in text', "--limit", 7]
    expected_keys = [row["key"] for row in expected_rows if row["duration"] < 0.2 and "1" in row["text"]][:7]
    assert [row["key"] for row in list_samples(corpus, *options)] == expected_keys
    invoke_cli("extract", corpus, tmp_path, *options)
    assert read_directory(tmp_path / "audio").keys() == {f"{key}.flac" for key in expected_keys}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--key", "absent"], "the key 'absent'"),
        (["-f", "txet"], "the field 'txet'"),
        (["--where", "duraton < 1"], "the field 'duraton'"),
    ],
)
def test_unknown_key_or_field_raises(corpus, options, message):
    with pytest.raises(shardio.SettingsError, match=message):
        list_samples(corpus, *options)


def test_closed_pipe_prints_no_error(corpus):
    command = build_cli_command("ls", corpus, "-n1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
