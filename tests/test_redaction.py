"""Credentials reach no stored file, message or `repr`, and data cannot control the terminal."""

import io
import json

import numpy as np
import pytest
import soundfile

import shardio
from shardio.redaction import redact_credentials, redact_fields
from shardio.transforms import AddNoise, Reverb
from tests.support.cli import invoke_cli
from tests.support.corpora import generate_keys
from tests.support.servers import FaultyServer

SECRET = "SECRET"
QUERY = f"?rscd=attachment;filename*=UTF-8''my clip.wav&sig={SECRET}"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (f"http://host/my clip.wav{QUERY}", "http://host/my clip.wav"),
        ("HTTPS://user:pass@word@host/it's.wav?t=1", "HTTPS://host/it's.wav"),
        ("https://token@host?a=b@c", "https://host"),
        ("s3://key:se/cr+et@bucket/a.wav", "s3://bucket/a.wav"),
        ("zip://a.wav::https://host/a.zip?t=1", "zip://a.wav::https://host/a.zip"),
        ("az://container/a.wav?sv=1&sig=2", "az://container/a.wav"),
        ("s3://bucket/who?.wav", None),
        ("http://[::1]:80/a@b.wav", None),
        ("http://host:80/a@b.wav", None),
        ("abfs://container@account/a.wav", None),
        ("hf://datasets/team/corpus@main/a.wav", None),
    ],
)
def test_redact_credentials(url, expected):
    assert redact_credentials(url) == (expected or url)


@pytest.mark.parametrize(
    "value",
    [
        "https://example.com/watch?v=1",
        "https://example.com/page.php?id=1",
        "see https://example.com/a.pdf?key=1",
        "http://example.com says: write to a@b. Is it example.org? Yes",
    ],
)
def test_text_and_web_pages_are_not_redacted(value):
    assert redact_fields({"field": [value]}) == {"field": [value]}


def assert_no_secret_in(directory):
    assert [path for path in directory.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


@pytest.fixture
def clip():
    file = io.BytesIO()
    soundfile.write(file, np.zeros(800), 8000, format="WAV")
    return file.getvalue()


def test_pack_stores_and_prints_no_credentials(tmp_path, clip):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/it's a clip.wav").write_bytes(clip)
    with FaultyServer(tmp_path / "served") as server:
        url = f"{server.url}/it's a clip.wav{QUERY}"
        fields = {"noise_filepath": f"{server.url}/noise.wav?t={SECRET}", "nested": {"urls": [url]}}
        rows = [{"key": url, "audio_filepath": url, **fields}, {"audio_filepath": f"{server.url}/no clip.wav{QUERY}"}]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        result = invoke_cli("pack", tmp_path / "rows.jsonl", tmp_path / "corpus", "--skip-bad", "--jobs", 1)
    assert SECRET not in result.output
    assert_no_secret_in(tmp_path / "corpus")
    (sample,) = shardio.Corpus(tmp_path / "corpus")
    assert sample["key"] == sample["nested"]["urls"][0] == f"{server.url}/it's a clip.wav"


def test_kaldi_command_stores_and_prints_no_credentials(tmp_path, clip):
    (tmp_path / "clip.wav").write_bytes(clip)
    options = f"-H 'Authorization: {SECRET}' 'http://127.0.0.1/a b.wav{QUERY}'"
    (tmp_path / "data").mkdir()
    (tmp_path / "data/wav.scp").write_text(f"good cat {tmp_path}/clip.wav # {options} |\nbad false # {options} |\n")
    arguments = ["--allow-commands", "--skip-bad", "--jobs", 1]
    assert SECRET not in invoke_cli("pack", tmp_path / "data", tmp_path / "corpus", *arguments).output
    assert_no_secret_in(tmp_path / "corpus")


def test_writer_and_annotate_store_no_credentials(tmp_path, clip):
    with shardio.Writer(tmp_path) as writer:
        writer.write("utt-0", clip, origin=f"https://user:{SECRET}@host/a")
    shardio.annotate(tmp_path, {"utt-0": {"noise": f"https://host/a.wav{QUERY}"}})
    assert_no_secret_in(tmp_path)


def test_reprs_and_settings_errors_show_no_credentials():
    url = f"https://host/my corpus{QUERY}"
    source = shardio.Source([url], options=shardio.ImportOptions(audio_root=url))
    assert SECRET not in repr([source, shardio.Mix([url, source]), AddNoise(source=url), Reverb(source=[url])])
    with pytest.raises(shardio.SettingsError, match="my corpus") as error:
        shardio.Source([(url, 2)])
    assert SECRET not in str(error.value)


def test_commands_escape_control_characters(corpus_copy, tmp_path):
    text = "\x1b]0;title\x07\x9b2J\r"
    shardio.annotate(corpus_copy, {generate_keys(1)[0]: {text: text}})
    (tmp_path / "rows.jsonl").write_text(json.dumps({"audio_filepath": f"{text}.wav"}))
    listing = invoke_cli("ls", corpus_copy, "--limit", 1).output
    assert json.loads(listing)[text] == text
    with pytest.raises(shardio.BadSampleError) as error:
        shardio.pack(tmp_path / "rows.jsonl", tmp_path / "packed", jobs=1)
    for output in [listing, invoke_cli("info", corpus_copy).output, str(error.value)]:
        assert "\\u001b" in output
        assert not set("\x1b\x07\x9b\r") & set(output)
