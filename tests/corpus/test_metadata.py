"""The metadata namespace that listings and dataset filters have in common."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import shardio
from shardio.cli import app
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.metadata import derive_fields, iterate_metadata, list_metadata_names
from shardio.storage.options import RemoteOptions

DERIVED_FIELDS = {
    "duration": 0.5,
    "audio_lens": 8000,
    "audio_channels": 2,
    "target_duration": 0.25,
    "target_lens": 2000,
    "target_channels": 1,
    "codes_frames": 7,
    "codes_lens": 7,
}
DEFAULT_METADATA = {"key": "full", "text": "a", "duration": 0.5, "target_duration": 0.25, "codes_frames": 7}


def write_sample(writer, **fields):
    """Write one sample whose derived fields are `DERIVED_FIELDS`."""
    target = shardio.Audio(np.zeros(2000, np.int16), sample_rate=8000)
    audio = np.zeros((2, 8000), np.int16)
    writer.write("full", audio, sample_rate=16000, target=target, codes=np.zeros((7, 3), np.int16), text="a", **fields)


def open_index(directory):
    return ConcatIndex(directory, None, RemoteOptions())


@pytest.fixture
def media_corpus(tmp_path):
    with shardio.Writer(tmp_path / "corpus") as writer:
        write_sample(writer)
        writer.write("text only", text="b")
    return tmp_path / "corpus"


def test_derive_fields_returns_every_length(media_corpus):
    media_row, text_row = open_index(media_corpus).iterate_rows()
    assert derive_fields(media_row, "audio") == DERIVED_FIELDS
    assert derive_fields(media_row, "target") == DERIVED_FIELDS | {"duration": 0.25}
    assert "duration" not in derive_fields(media_row, None)
    assert derive_fields(text_row, "audio") == {}


def test_metadata_names_cover_stored_and_derived_fields(media_corpus):
    names = list_metadata_names(open_index(media_corpus))
    assert sorted(names) == sorted(["key", "text", "codes_channels", *DERIVED_FIELDS])


@pytest.mark.parametrize(("name", "value"), DERIVED_FIELDS.items())
def test_condition_sees_derived_field_and_output_keeps_default_columns(media_corpus, name, value):
    samples = iterate_metadata(open_index(media_corpus), where=lambda metadata: metadata.get(name) == value)
    assert [sample.metadata for sample in samples] == [DEFAULT_METADATA]


def test_to_arrow_includes_other_derived_fields_only_on_request(media_corpus):
    corpus = shardio.Corpus(media_corpus)
    assert corpus.to_arrow().to_pylist()[0] == DEFAULT_METADATA
    assert corpus.to_arrow(DERIVED_FIELDS).to_pylist() == [DERIVED_FIELDS, dict.fromkeys(DERIVED_FIELDS)]


def test_stored_field_precedence(tmp_path):
    with shardio.Writer(tmp_path / "corpus") as writer:
        write_sample(writer, duration=99, target_duration=99, codes_frames=99)
        writer.write("text only", codes_lens=99)
    index = open_index(tmp_path / "corpus")

    media_sample, text_sample = iterate_metadata(index, where=bool, columns=["codes_lens"])
    assert media_sample.metadata == DEFAULT_METADATA
    assert text_sample.metadata == {"key": "text only", "codes_lens": 99}

    filter_metadata = media_sample.row | derive_fields(media_sample.row, "audio", index.fields)
    expected = DERIVED_FIELDS | {"target_duration": 99, "codes_frames": 99}
    assert {name: filter_metadata[name] for name in expected} == expected


@pytest.mark.parametrize(("name", "value"), DERIVED_FIELDS.items())
def test_ls_and_dataset_filters_accept_same_names(tmp_path, name, value):
    with shardio.Writer(tmp_path) as writer:
        write_sample(writer)
        target = shardio.Audio(np.zeros((2, 100), np.int16), sample_rate=8000)
        codes = np.zeros((1, 3), np.int16)
        writer.write("other", np.zeros(100, np.int16), sample_rate=16000, target=target, codes=codes, text="b")
    condition = f"{name} == {value}"

    result = CliRunner().invoke(app, ["ls", str(tmp_path), "--where", condition, "--field", name])
    assert [json.loads(line) for line in result.stdout.splitlines()] == [{"key": "full", name: value}]
    [batch] = shardio.Dataset(tmp_path, batch_size=2, filters=[condition])
    assert batch["key"] == ["full"]
