"""CSV and TSV parsing, and the formats that consist of tables or plain lines."""

import json

import numpy as np
import pytest

from shardio import SettingsError, ShardioError
from tests.importers.reading import create_wav_bytes, get_causes, get_texts_by_key, load_values
from tests.support.corpora import encode_audio_file, get_expected_pcm
from tests.support.files import write_files

TABLE = [
    ["path", "offset", "duration", "text"],
    ["a.wav", "0.5", "1.25", "null"],
    ["b.wav", "0", "2", "NA"],
    ["c.wav", "", "", "007"],
    ["d.wav", "", "", ""],
]


def format_table(rows, separator=",", end="\n", format_cell=str):
    return "".join(separator.join(map(format_cell, row)) + end for row in rows)


def get_offset_and_duration(record):
    audio = record.media["audio"]
    return audio.offset, audio.duration


def summarize_records(records):
    return [(record.key, record.media, record.fields["text"]) for record in records]


@pytest.fixture
def read_table(read_records, tmp_path):
    def write_and_read(content, name="m.csv", **options):
        return read_records(write_files(tmp_path, {name: content}), **options)

    return write_and_read


def test_cells_stay_strings(read_table):
    records = read_table(format_table(TABLE))
    assert get_texts_by_key(records) == {"a.wav@0.5": "null", "b.wav": "NA", "c.wav": "007", "d.wav": ""}
    assert get_offset_and_duration(records[0]) == (0.5, 1.25)


TABLE_DIALECTS = {
    "byte-order mark": "\ufeff" + format_table(TABLE),
    "CRLF": format_table(TABLE, end="\r\n"),
    "tabs": format_table(TABLE, "\t"),
    "bars": format_table(TABLE, "|"),
    "spaces after commas": format_table(TABLE, ", "),
    "decimal commas": format_table(
        TABLE, ";", format_cell=lambda cell: cell.replace(".5", ",500").replace(".25", ",25")
    ),
    "all quoted": format_table(TABLE, "\t", format_cell=lambda cell: f'"{cell}"'),
    "letter case": format_table([["Path ", "OFFSET", "Duration", "Text"], *TABLE[1:]]),
    "blank rows": "\n" + format_table(TABLE, end="\n\n,,,\n"),
    "title": "sep=,\nMy corpus, by me\nAudio,,,\n\n" + format_table(TABLE),
    "empty columns": format_table(TABLE, end=",,\n"),
    "no empty last cells": format_table(TABLE).replace(",,,\n", "\n"),
    "concatenated files": format_table([*TABLE[:3], TABLE[0], *TABLE[3:]]),
    "concatenated files, with spaces": format_table([*TABLE[:3], TABLE[0], *TABLE[3:]]).replace("text", "text "),
}


@pytest.mark.parametrize("content", TABLE_DIALECTS.values(), ids=TABLE_DIALECTS)
def test_dialects_give_the_same_records(read_table, content):
    assert summarize_records(read_table(content)) == summarize_records(read_table(format_table(TABLE)))


def test_quoted_cells_are_parsed_and_malformed_rows_are_reported(read_table):
    assert get_texts_by_key(read_table('path,text\na,"x, ""y""\n\nz"\nb,5" nail\n')) == {
        "a": 'x, "y"\n\nz',
        "b": '5" nail',
    }
    assert get_texts_by_key(read_table('path\ttext\na\t"lone\nb\t"""Hi"" I said"\n')) == {
        "a": '"lone',
        "b": '"Hi" I said',
    }
    problems = read_table('path,text\na,one, two\nb,"open\nc,x\n')
    assert [problem.line for problem in problems] == [2, 3]
    assert "must be quoted" in problems[0].cause
    assert "to line 4 are unbalanced" in problems[1].cause


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("a.wav,hello\n", "none of the first 20 lines is a header"),
        ("clip,text\na,b\n", r"no audio column was detected among \['clip', 'text'\]"),
        ("a.wav,hello\nb.wav,file\nc.wav,again\n", "none of the first 20 lines is a header"),
        ("path,text,text\na,b,c\n", "m.csv:1: the header has the duplicate column 'text'"),
        ("ID,wav,start,end\nk,a,1,2\n", "'start' may select a part of each file"),
        ("path,start,end\na,1,2\n", "'start' may select a part of each file"),
        ("path,text\na,b\n".encode("utf-16"), "the file is not UTF-8"),
    ],
    ids=range(7),
)
def test_ambiguous_table_raises(read_table, content, expected_message):
    with pytest.raises(ShardioError, match=expected_message):
        read_table(content)


def test_field_options_select_the_columns(read_table):
    content = "Nr;Datei;Satz;start;end\n007;a.wav;Hallo;1,5;2\n"
    options = {"key_field": "nr", "audio_field": "Datei", "text_field": "Satz"}
    [record] = read_table(content, **options, start_field="start", end_field="end")
    assert (record.key, record.fields["text"], get_offset_and_duration(record)) == ("007", "Hallo", (1.5, 0.5))
    assert read_table(content, **options, start_field="")[0].media["audio"].offset is None


@pytest.mark.parametrize("header", ["client_id\tpath\tsentence\tlocale", "path\tsentence"])
def test_common_voice_quotes_are_literal(read_records, tmp_path, header):
    sentences = ['"Hello', '"Quoted."', 'x ""y']
    column_names = header.split("\t")
    rows = [column_names]
    for index, sentence in enumerate(sentences):
        fields = {"client_id": "c", "path": f"{index}.mp3", "sentence": sentence, "locale": "en"}
        rows.append([fields[name] for name in column_names])
    content = format_table(rows, "\t")
    records = read_records(write_files(tmp_path, {"train.tsv": content, "clips/0.mp3": b""}))
    assert list(get_texts_by_key(records).values()) == sentences
    assert records[0].media["audio"].origin.path == f"{tmp_path}/clips/0.mp3"


def test_speechbrain_uses_frame_offsets_and_expands_placeholders(read_records, tmp_path):
    pcm = get_expected_pcm("utt-1")
    entries = {
        "a": {"wav": {"file": "{data_root}/x.wav", "start": 100, "stop": 500}, "wrd": "A", "spk_id": "s"},
        "b": {"wav": {"files": ["{data_root}/x.wav", "{data_root}/y.wav"], "start": 100, "stop": 500}},
    }
    table = "ID, duration, wav, start, stop, wrd\n\na, 9.0, $data_folder/x.wav, 100, 500, A\nb, 1, x.wav, 0.5, 1, B\n"
    write_files(tmp_path, {"m.json": json.dumps(entries), "m.csv": table})
    write_files(tmp_path / "root", {"x.wav": create_wav_bytes(1), "y.wav": encode_audio_file(pcm[::-1])})
    first, second, csv_record, problem = read_records(
        tmp_path / "m.json", tmp_path / "m.csv", audio_root=tmp_path / "root"
    )
    assert (first.key, first.fields["text"], first.fields["speaker"]) == ("a", "A", "s")
    assert (csv_record.key, csv_record.media, csv_record.fields["text"]) == ("a", first.media, "A")
    assert np.array_equal(load_values(second.media["audio"]) * 2**15, [pcm[100:500], pcm[::-1][100:500]])
    assert "`start` must be a non-negative integer frame index" in problem.cause


def test_duplicate_id_in_a_json_document_raises(read_table):
    with pytest.raises(ShardioError, match="an object has the duplicate key 'a'"):
        read_table('{"a": {"wav": "x"},\n "a": {"wav": "y"}}', "m.json")


def test_ljspeech_rows_have_one_or_two_texts(read_records, tmp_path):
    write_files(tmp_path, {"metadata.csv": '\ufeffLJ1|"No. 1|"Number one\r\n\r\nLJ2|text\r\nLJ3|a|b|c\r\n'})
    first, second, problem = read_records(tmp_path)
    assert first.fields == {"text": '"No. 1', "normalized_text": '"Number one'}
    assert (second.key, second.media["audio"].origin.path) == ("LJ2", f"{tmp_path}/wavs/LJ2.wav")
    assert (problem.line, problem.cause[:19]) == (4, "the row must be id|")


def test_ljspeech_accepts_a_spreadsheet_export(read_table):
    assert get_texts_by_key(read_table('sep=|\n"LJ1"|"""No. 1"\nLJ2 | text\n', "metadata.csv")) == {
        "LJ1": '"No. 1',
        "LJ2": "text",
    }


def test_librispeech_adds_speaker_and_reports_untranscribed_audio(read_records, tmp_path):
    write_files(tmp_path / "dev/7/12", {"7-12.trans.txt": "7-12-0 A  B\n", "7-12-0.flac": b"", "7-12-1.flac": b""})
    write_files(tmp_path / "test/8/1", {"8-1.trans.txt": "8-1-0 C\n", "8-1-0.flac": b""})
    record, problem = read_records(tmp_path, exclude="test")
    assert (record.key, record.fields) == ("7-12-0", {"text": "A  B", "speaker": "7", "chapter": "12"})
    assert problem.path.endswith("7-12-1.flac")
    assert get_texts_by_key(read_records(tmp_path, include="test")) == {"8-1-0": "C"}


def test_audiofolder_splits_are_read_together_on_request(read_records, tmp_path):
    write_files(tmp_path, {"train/metadata.csv": "file_name,transcription\na.wav,A\n"})
    write_files(tmp_path, {"test/metadata.jsonl": [{"file_name": "a.wav", "text": "B", "clean_file_name": "c.wav"}]})
    records = read_records(tmp_path, splits="all")
    assert get_texts_by_key(records) == {"test/a.wav": "B", "train/a.wav": "A"}
    assert records[0].media["clean"].origin.path == f"{tmp_path}/test/c.wav"


def test_audiofolder_extra_waveform_can_be_absent_from_the_first_rows(read_table):
    rows = [{"file_name": f"{index}.wav"} for index in range(30)]
    rows.append({"file_name": "a.wav", "clean_file_name": "c.wav"})
    assert list(read_table(rows, "metadata.jsonl")[-1].media) == ["audio", "clean"]


def test_fairseq_labels_match_by_line(read_records, tmp_path):
    manifest = write_files(tmp_path, {"t.tsv": "/root\r\na.flac\t720\r\n\r\nb.flac\t400\r\n", "t.ltr": "H I | O |\n\n"})
    write_files(tmp_path, {"km/t.km": "17 4\n\n9\n"})
    first, second = read_records(manifest)
    assert first.fields == {"path": "a.flac", "n_frames": 720, "ltr": "H I | O |", "text": "HI O"}
    assert (second.media["audio"].origin.path, second.fields["ltr"]) == ("/root/b.flac", "")
    records = read_records(manifest, label_dir=tmp_path / "km", audio_root="/other")
    assert [record.fields["km"] for record in records] == ["17 4", "9"]
    assert records[0].media["audio"].origin.path == "/other/a.flac"
    write_files(tmp_path, {"t.wrd": "A\nB\nC\n"})
    with pytest.raises(ShardioError, match=r"t\.wrd has 3 lines, but .*t\.tsv has 2 rows"):
        read_records(manifest)


def test_wenet_start_and_end_select_a_segment(read_table):
    row = {"key": "a/1", "wav": "x.wav", "txt": "广州", "start": 1, "end": 3}
    record, problem = read_table([row, {**row, "end": 1}], "data.list")
    assert (record.key, record.fields["text"], get_offset_and_duration(record)) == ("a/1", "广州", (1, 2))
    assert get_causes([problem]) == ["the segment starts at 1.0 s and ends at 1.0 s"]


def test_text_only_files_are_read_and_paired_by_line(read_records, tmp_path):
    source_path = write_files(
        tmp_path, {"en.txt": "null\n\n007\n", "de": "nichts\nleer\n7", "fr": "\n\na\nb\n", "it": "\n\n\na"}
    )
    with pytest.raises(SettingsError, match="the format cannot be detected"):
        read_records(source_path)
    assert get_texts_by_key(read_records(source_path, format="txt")) == {"en.txt:1": "null", "en.txt:3": "007"}

    def read_pairs(target_name):
        return [
            tuple(record.fields.values())
            for record in read_records(source_path, tmp_path / target_name, format="txt_pair")
        ]

    assert read_pairs("de") == [("null", "nichts"), ("", "leer"), ("007", "7")]
    assert read_pairs("fr") == [("null", "a"), ("007", "b")]
    with pytest.raises(ShardioError, match=r"en\.txt has 2 lines, but .*it has 1"):
        read_pairs("it")


def test_null_character_is_preserved(read_table):
    assert get_texts_by_key(read_table("path,text\na,b\0\n")) == {"a": "b\0"}
