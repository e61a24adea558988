"""Differential fuzzing of arks, zips, Parquet, Shar and NeMo tars: each input is rejected or matches its oracle."""

import io
import shutil
import tempfile
import zipfile
from pathlib import Path

import kaldiio
import lhotse
import numpy as np
import pyarrow.parquet
import pytest

from shardio import ShardioError
from shardio.importers.record import Problem
from tests.importers.reading import create_wav_bytes, get_causes, load_bytes, load_values
from tests.support.files import build_tar, write_files
from tests.support.fuzzing import FUZZ_ROUNDS, assert_only_shardio_errors
from tests.support.mutations import mutate_content


@pytest.fixture
def create_directory(tmp_path):
    return lambda: Path(tempfile.mkdtemp(dir=tmp_path))


@pytest.fixture
def read_valid_records(read_records):
    """Like `read_records`, but raises the first problem: a rejected input needs no comparison with the oracle."""

    def read_or_raise(*sources, **options):
        results = read_records(*sources, **options)
        if causes := get_causes(results):
            raise ShardioError(causes[0])
        return results

    return read_or_raise


def test_matrices_match_kaldiio(read_valid_records, create_directory):
    axis_ranges = [":", "1", "1:2", "0:8", "2:40", "30:40", "2:1", "1:", ":2", "0:4:2"]

    def generate_case(rng):
        ark_options = rng.choice([{}, {"text": True}, {"compression_method": rng.choice([1, 2, 3, 5])}])
        row_range = rng.choice(axis_ranges)
        column_range = rng.choice(axis_ranges)
        row_count = rng.randint(1, 12)
        return ark_options, row_count, rng.choice(["", f"[{row_range}]", f"[{row_range},{column_range}]"])

    def check_case(case):
        ark_options, row_count, ranges = case
        directory = create_directory()
        matrix = np.random.default_rng(row_count).normal(size=(row_count, 9)).astype(np.float32)
        kaldiio.save_ark(f"{directory}/x.ark", {"a": matrix}, **ark_options)
        [record] = read_valid_records(write_files(directory, {"feats.scp": f"a x.ark:2{ranges}"}))
        actual = load_values(record.media["features"])
        np.testing.assert_allclose(actual, kaldiio.load_mat(f"{directory}/x.ark:2{ranges}"), atol=1e-5, strict=True)
        assert actual.size
        assert "40" not in ranges  # kaldiio clips a range that is out of bounds, but Kaldi rejects it.

    assert_only_shardio_errors(generate_case, check_case, 10 * FUZZ_ROUNDS)


def generate_zip(rng):
    """Return a zip of two audio members with different contents, whose names may be equal."""
    names = rng.choices(["a.wav", "b.wav", "d/a.wav", "语 音.wav"], k=2)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, name in enumerate(names):
            archive.writestr(zipfile.ZipInfo(name), f"{index} of {names}")
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_no_zip_member_is_silently_dropped(read_valid_records, create_directory):
    def generate_case(rng):
        zips = [generate_zip(rng) for _ in range(rng.randint(1, 2))]
        concatenated = b"".join(zips)
        return zips, rng.choice([concatenated, mutate_content(rng, concatenated)])

    def check_case(case):
        zips, data = case
        records = read_valid_records(write_files(create_directory(), {"x.zip": data}))
        is_mutated = data != b"".join(zips)
        expected = set()
        for zip_bytes in [data] if is_mutated else zips:
            with zipfile.ZipFile(io.BytesIO(zip_bytes)) as archive:
                expected.update(map(archive.read, archive.infolist()))
        assert {load_bytes(record.media["audio"]) for record in records} == expected

    assert_only_shardio_errors(generate_case, check_case, 10 * FUZZ_ROUNDS)


def test_parquet_rows_match_pyarrow(read_valid_records, create_directory):
    def generate_parquet(rng):
        cell_count = rng.randint(1, 7)
        is_struct = rng.random() < 0.7
        cells = [
            {"bytes": rng.choice([b"%d" % index, None]), "path": rng.choice(["x.wav", None])}
            for index in range(cell_count)
        ]
        row_indices = range(cell_count + 1)
        audio = (
            [{"bytes": b"first", "path": "x.wav"}, *cells] if is_struct else [b"%d" % index for index in row_indices]
        )
        texts = [rng.choice([f"t{index}", "", None]) for index in row_indices]
        table = pyarrow.table({"audio": audio, "text": texts})
        buffer = io.BytesIO()
        pyarrow.parquet.write_table(table, buffer, row_group_size=rng.randint(1, 4), write_page_checksum=True)
        return rng.choice([buffer.getvalue(), mutate_content(rng, buffer.getvalue())])

    def check_parquet(data):
        records = read_valid_records(write_files(create_directory(), {"x.parquet": data, "x.wav": "external"}))
        actual = [(load_bytes(record.media["audio"]), record.fields.get("text")) for record in records]
        expected = []
        for row in pyarrow.parquet.ParquetFile(io.BytesIO(data), page_checksum_verification=True).read().to_pylist():
            embedded_bytes = row["audio"]["bytes"] if isinstance(row["audio"], dict) else row["audio"]
            expected.append((embedded_bytes or b"external", row.get("text")))
        assert actual == expected

    assert_only_shardio_errors(generate_parquet, check_parquet, 10 * FUZZ_ROUNDS)


def test_modified_shar_matches_lhotse(read_valid_records, create_directory):
    audio_directory = create_directory()
    audio_files = {f"{index}.wav": create_wav_bytes(index) for index in range(4)}
    write_files(audio_directory, audio_files)
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(audio_directory / name).to_cut() for name in audio_files)
    cuts = cuts.compute_and_store_features(
        lhotse.Fbank(), audio_directory / "features", storage_type=lhotse.NumpyFilesWriter
    )
    original_directory = create_directory()
    cuts.to_shar(original_directory, {"recording": "wav", "features": "numpy"}, shard_size=2)

    def generate_case(rng):
        directory = shutil.copytree(original_directory, create_directory(), dirs_exist_ok=True)
        target_path, other_path = rng.sample(sorted(directory.iterdir()), 2)
        cuts_path = directory / "cuts.000001.jsonl.gz"
        first, second = lhotse.CutSet.from_file(cuts_path)
        trimmed = first.truncate(offset=rng.choice([0, 0.02]), duration=first.duration / 2, preserve_id=True)
        if rng.random() < 0.6:
            modified_cuts = rng.choice([[trimmed, second], [trimmed, second], [second, first], [first], [first, first]])
            lhotse.CutSet.from_cuts(modified_cuts).to_file(cuts_path)
        elif rng.random() < 0.7:
            target_path.unlink()
        else:
            shutil.copy(other_path, target_path)
        return directory, rng.choice(["", "recording.{000000..000001}.tar"]), rng.choice([None, "lhotse_shar"])

    def check_case(case):
        directory, pattern, format_name = case
        records = read_valid_records(directory / pattern, format=format_name, media="both")
        for record, cut in zip(records, lhotse.CutSet.from_shar(in_dir=directory), strict=True):
            assert record.key == cut.id
            np.testing.assert_array_equal(load_values(record.media["audio"]), cut.load_audio(), strict=True)
            np.testing.assert_array_equal(load_values(record.media["features"]), cut.load_features(), strict=True)

    assert_only_shardio_errors(generate_case, check_case, 4 * FUZZ_ROUNDS)


def test_each_nemo_row_resolves_to_its_own_member(read_records, create_directory):
    def generate_files(rng):
        """Return a tarred dataset in which each row's `text` equals the content of its member."""
        has_shard_ids = rng.random() < 0.7
        tars = {}
        rows = []
        for shard_id in range(2):
            names = rng.choices(["a.wav", "a.flac", "b.wav", "c.1", "c.2", "d.mp3"], k=3)
            members = [(name, f"{shard_id}.{index}") for index, name in enumerate(names)]
            segments = [(name.replace(".", "-sub1."), text) for name, text in members if rng.random() < 0.3]
            shard_fields = {"shard_id": shard_id} if has_shard_ids else {}
            rows += [{"audio_filepath": name, "text": text, **shard_fields} for name, text in members + segments]
            if len(set(names)) == 3 and has_shard_ids and rng.random() < 0.3:
                members.pop()
            tars[f"audio_{shard_id}.tar"] = build_tar(rng.sample(members, len(members)))
        return tars | {"tarred_audio_manifest.json": rows}

    def check_files(files):
        directory = create_directory()
        write_files(directory, files)
        results = read_records(directory)
        assert len(results) == len(files["tarred_audio_manifest.json"])
        for result in results:
            assert isinstance(result, Problem) or load_bytes(result.media["audio"]).decode() == result.fields["text"]

    assert_only_shardio_errors(generate_files, check_files, 10 * FUZZ_ROUNDS)
