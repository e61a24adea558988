"""`shardio annotate`: input formats and errors."""

import gzip
import json
from pathlib import Path

import pytest

import shardio
from tests.support.cli import get_json_report, invoke_cli, list_samples
from tests.support.corpora import read_directory

FIELD_OPTIONS = ["--field", "text", "--field", "score:float"]
JSON_LINES = b'{"key": "utt-0", "text": "NA", "score": 0.5}\n{"id": "utt-2", "text": "a, \\"b\\"", "score": null}\n'
CSV = b'key,text,score,other\nutt-0,NA,0.5,x\nutt-2,"a, ""b""",,x\n'
SPREADSHEET_CSV = b'\xef\xbb\xbfScores\r\n\r\nID;Text;Score\r\nutt-0;NA;0,5\r\n;;\r\nutt-2;"a, ""b""";\r\n'
TSV = b'score\tutt\ttext\n.5\tutt-0\tNA\n\tutt-2\ta, "b"\n'


@pytest.mark.parametrize(
    ("file_name", "content", "options"),
    [
        pytest.param("a.jsonl", JSON_LINES, [], id="jsonl"),
        pytest.param("a.jsonl.gz", gzip.compress(JSON_LINES, mtime=0), [], id="gzip"),
        pytest.param("-", JSON_LINES, [], id="stdin"),
        pytest.param("a.csv", CSV, FIELD_OPTIONS, id="csv"),
        pytest.param("a.CSV", SPREADSHEET_CSV, FIELD_OPTIONS, id="spreadsheet csv"),
        pytest.param("a.tsv", TSV, [*FIELD_OPTIONS, "--key-field", "utt"], id="tsv"),
    ],
)
def test_annotations_are_read_from_each_format(small_corpus, file_name, content, options):
    Path(file_name).write_bytes(content)
    result = invoke_cli("annotate", small_corpus, file_name, *options, stdin=content)
    assert "No annotation for 1 sample: 'utt-1'" in result.stderr
    assert list_samples(small_corpus, "-f", "text", "-f", "score") == [
        {"key": "utt-0", "text": "NA", "score": 0.5},
        {"key": "utt-1", "text": "text of utt-1"},
        {"key": "utt-2", "text": 'a, "b"', "score": None},
    ]


def test_fields_are_replaced_added_and_removed(small_corpus):
    Path("text").write_text("utt-0  two  words\nutt-1\tone, key, two\nutt-2\n")
    Path("km").write_text("utt-0 5 5 17\n")
    Path("sheet.csv").write_text("Key,Text\nutt-2,007\n")
    invoke_cli("annotate", small_corpus, "text", "--field", "text")
    assert [row["text"] for row in list_samples(small_corpus)] == ["two  words", "one, key, two", ""]
    assert get_json_report("annotate", small_corpus, "km", "--field", "km:ints")["unannotated"] == 2
    invoke_cli("annotate", small_corpus, "sheet.csv")
    assert shardio.Corpus(small_corpus)[0]["km"] == [5, 5, 17]
    assert shardio.Corpus(small_corpus)[2]["text"] == "007"
    invoke_cli("annotate", small_corpus, "--remove", "km")
    assert "km" not in shardio.Corpus(small_corpus)[0]


@pytest.mark.parametrize(
    ("file_name", "text", "options", "message"),
    [
        ("text", "utt-0 words", [], "pass one --field NAME"),
        ("a.csv", "utt,text\nutt-0,words", ["--field", "text"], "--key-field"),
        ("a.tsv", "utt-0\twords\t0.5", ["--field", "text"], "there is no header"),
        ("a.csv", "key,text\nutt-0,words", ["--field", "score"], "no file has the field 'score'"),
        ("a.csv", "key,text\nutt-0,a,b", [], "a.csv:2: the row has 3 cells"),
        ("a.tsv", "key\tn\nutt-0\t0,5", ["--field", "n:float"], "a.tsv:2: 'n' must be of type float.*Use a point"),
        ("a.tsv", "key\tn\nutt-0\t5", ["--field", "n:flaot"], "NAME:TYPE"),
        ("a.jsonl", '{"key": "utt-0", "a": 1}\n{"key": ', [], "a.jsonl:2: the line is not JSON"),
        ("a.jsonl", '{"text": "words"}', [], "a.jsonl:1: the row has no 'key'"),
        ("a.jsonl", "", [], "has no annotations"),
    ],
)
def test_invalid_annotations_leave_the_corpus_unchanged(small_corpus, file_name, text, options, message):
    Path(file_name).write_text(text)
    original_files = read_directory(small_corpus)
    with pytest.raises(shardio.ShardioError, match=message):
        invoke_cli("annotate", small_corpus, file_name, *options)
    assert read_directory(small_corpus) == original_files


def test_report_is_written_when_an_unknown_key_raises(small_corpus):
    Path("text").write_text("utt-0 a\nutt-1 b\nutt-9 c\n")
    with pytest.raises(shardio.BadSampleError, match=r"'utt-9' \(.*text:3\)"):
        invoke_cli("annotate", small_corpus, "text", "--field", "text", "--report", "report")
    mismatches = map(json.loads, Path("report").read_text().splitlines())
    assert [(row["kind"], row["key"]) for row in mismatches] == [("unknown", "utt-9"), ("unannotated", "utt-2")]
