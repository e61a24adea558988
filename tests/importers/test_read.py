"""Audio directories, format detection, and remote sources."""

import os

import pyarrow
import pyarrow.parquet
import pytest

from shardio import SettingsError, ShardioError
from shardio.errors import MissingFileError
from shardio.importers.options import ImportOptions
from shardio.importers.read import read_sources
from shardio.storage import open_store
from shardio.storage.resolver import StoreResolver
from tests.importers.reading import RESOLVER, create_wav_bytes, get_texts_by_key, load_bytes
from tests.support.corpora import write_corpus
from tests.support.files import write_files, write_tar
from tests.support.servers import FaultyServer

AUDIO_DIRECTORY_FILES = {
    "a/x.WAV": b"",
    "a/x.txt": "\ufeff007\r\n",
    "a/b/x.flac": b"",
    "a/b/x.lab": "",
    "y.1.mp3": b"",
    "a/._x.WAV": b"",
}


def test_audio_directory_is_read_with_sidecars_and_filters(read_records, tmp_path):
    write_files(tmp_path, AUDIO_DIRECTORY_FILES | {"y.1.json": '{"text": "Y"}', "speakers.csv": "id,age\n1,30\n"})
    os.symlink(tmp_path, tmp_path / "a/cycle")
    assert get_texts_by_key(read_records(tmp_path)) == {"a/b/x.flac": "", "a/x.WAV": "007", "y.1.mp3": "Y"}
    assert get_texts_by_key(read_records(tmp_path, include=["*.WAV", "b"], exclude="**/*.flac")) == {"a/x.WAV": "007"}
    assert get_texts_by_key(read_records(tmp_path / "a/x.WAV", tmp_path / "y.1.mp3")) == {
        "a/x.WAV": "007",
        "y.1.mp3": "Y",
    }
    with pytest.raises(ShardioError, match="none of its 3 audio files passes --include"):
        read_records(tmp_path, include="*.opus")


def test_sidecar_in_another_directory_requires_a_unique_base_name(read_records, tmp_path, caplog):
    write_files(
        tmp_path, {"wav/a.wav": b"", "txt/a.txt": "A", "wav/1/b.wav": b"", "wav/2/b.wav": b"", "txt/b.txt": "B"}
    )
    assert get_texts_by_key(read_records(tmp_path)) == {"wav/1/b.wav": None, "wav/2/b.wav": None, "wav/a.wav": "A"}
    assert "such as 'txt/b.txt', have no audio" in caplog.text


def test_manifest_of_unknown_format_raises(read_records, tmp_path):
    write_files(tmp_path, {"clips/a1.wav": b"", "list.csv": "Datei;Satz\nclips/a1.wav;Hallo\n"})
    with pytest.raises(SettingsError, match=r"list\.csv refers to audio in this directory"):
        read_records(tmp_path)
    assert get_texts_by_key(read_records(tmp_path, audio_field="Datei", text_field="Satz")) == {"clips/a1.wav": "Hallo"}
    assert get_texts_by_key(read_records(tmp_path, format="folder")) == {"clips/a1.wav": None}


def test_nested_corpus_is_ignored(read_records, tmp_path):
    write_corpus(tmp_path / "corpus", 2)
    write_files(tmp_path, {"corpus.wav": b""})
    assert list(get_texts_by_key(read_records(tmp_path))) == ["corpus.wav"]
    with pytest.raises(SettingsError, match="is a shardio corpus"):
        read_records(tmp_path / "corpus")


def test_ambiguous_source_error_lists_the_candidates(read_records, tmp_path):
    write_files(tmp_path, {"wav.scp": "k a.wav\n", "m.json": [{"audio_filepath": "a.wav"}], "a.wav": b""})
    with pytest.raises(SettingsError, match=r"contains m\.json \(nemo\), wav\.scp \(kaldi\)\. Pass the files"):
        read_records(tmp_path)
    for format_name, expected_name in {"kaldi": "wav.scp", "nemo": "m.json", "folder": "a.wav"}.items():
        assert read_records(tmp_path, format=format_name)[0].source == f"{tmp_path}/{expected_name}"
    ambiguous_table = write_files(tmp_path, {"t.csv": "ID,wav,path,sentence,client_id\n"})
    with pytest.raises(SettingsError, match="may be speechbrain or commonvoice"):
        read_records(ambiguous_table)
    with pytest.raises(SettingsError, match="format must be one of espnet, nemo"):
        read_records(ambiguous_table, format="Nemo")
    with pytest.raises(SettingsError, match="not rows of a manifest"):
        read_records(tmp_path / "m.json", exclude="a.wav")
    write_files(tmp_path, {"d/a.wav": b""})
    write_tar(tmp_path / "d/x.tar", {"b.wav": b""})
    with pytest.raises(SettingsError, match=r"contains audio files \(folder\), x\.tar \(tar\)"):
        read_records(tmp_path / "d")


def test_missing_source_raises_before_iteration(tmp_path):
    write_tar(tmp_path / "0.tar", {"a.wav": b""})
    with pytest.raises(MissingFileError, match=r"1\.tar: no such file"):
        read_sources([f"{tmp_path}/{{0..1}}.tar"], ImportOptions(), RESOLVER, tmp_path)


def test_on_read_reports_every_manifest_tar_and_directory(read_records, tmp_path):
    write_files(tmp_path, {"k/wav.scp": "a a.wav\n", "k/text": "a A\n", "k/a.wav": b""})
    read_urls = set()
    tar_path = write_tar(tmp_path / "x.tgz", {"c/metadata.csv": "a|A"}, "w:gz")
    read_records(tmp_path / "k", tar_path, on_read=read_urls.add)
    assert read_urls == {f"{tmp_path}/{name}" for name in ("k/", "k/wav.scp", "k/text", "x.tgz")}


@pytest.fixture
def source_directory(tmp_path):
    """Sources in several formats, each with one sample: the audio `create_wav_bytes(0)` and the text A."""
    directory = tmp_path / "served"
    write_files(directory, {"kaldi/wav.scp": "a a.wav\n", "kaldi/text": "a A"})
    write_files(
        directory,
        {"kaldi/a.wav": create_wav_bytes(0), "plain/deep/a.wav": create_wav_bytes(0), "plain/deep/a.txt": "A"},
    )
    write_files(directory, {"m.json": [{"audio_filepath": "kaldi/a.wav", "text": "A"}]})
    write_tar(directory / "x.tar", {"a.wav": create_wav_bytes(0), "a.txt": "A"})
    write_tar(directory / "lj.tar.gz", {"metadata.csv": "a|A", "wavs/a.wav": create_wav_bytes(0)}, "w:gz")
    pyarrow.parquet.write_table(pyarrow.table({"audio": [create_wav_bytes(0)], "text": ["A"]}), directory / "x.parquet")
    return directory


def assert_reads_expected_sample(read_records, url, resolver=RESOLVER):
    [record] = read_records(url, resolver=resolver)
    assert record.fields["text"] == "A"
    assert load_bytes(record.media["audio"], resolver) == create_wav_bytes(0)
    assert "secret" not in repr([record.source, record.key, record.fields])


def test_http_sources_are_read_without_leaking_credentials(read_records, source_directory, scratch_directory):
    with FaultyServer(source_directory) as server:
        for name in ("m.json", "kaldi/wav.scp", "x.tar", "x.parquet"):
            assert_reads_expected_sample(read_records, f"{server.url}/{name}?signature=secret")
        assert not any(scratch_directory.iterdir())
        server.supports_range_requests = False
        assert_reads_expected_sample(read_records, f"{server.url}/lj.tar.gz?signature=secret")


def test_s3_sources_are_read(read_records, source_directory, minio, s3_url):
    store = open_store(s3_url, minio.options)
    for path in filter(os.path.isfile, source_directory.rglob("*")):
        store.write_file(str(path.relative_to(source_directory)), path.read_bytes())
    resolver = StoreResolver("", minio.options)
    for name in ("m.json", "kaldi", "plain/", "x.tar", "x.parquet", "lj.tar.gz"):
        assert_reads_expected_sample(read_records, f"{s3_url}/{name}", resolver)
    test_prefix = s3_url.rpartition("/")[2]  # Other tests use the same bucket.
    records = read_records("s3://corpora/", resolver=resolver, format="folder", include=f"{test_prefix}/plain")
    assert len(records) == 1
