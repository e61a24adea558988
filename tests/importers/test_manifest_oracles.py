"""Fuzz tests: an accepted manifest gives the correct records, whatever its whitespace or corruption."""

import csv
import io
import json
import re
from contextlib import suppress

import pytest

from shardio import ShardioError
from shardio.importers.record import Record
from tests.importers.reading import get_causes
from tests.support.files import encode_content, write_files
from tests.support.fuzzing import FUZZ_ROUNDS, assert_only_shardio_errors
from tests.support.mutations import mutate_content, mutate_one_file
from tests.support.sources import CUT, RECORDING, SUPERVISION

TEXTS_BY_KEY = {"u0": "it's 5\" long", "u1": "a, b; c", "u2": "语音\u2028\x85 007", "u3": "file"}


def format_lines(template):
    return [template.format(key=key, text=text) for key, text in TEXTS_BY_KEY.items()]


def format_json_lines(create_row):
    return [json.dumps(create_row(key, text), ensure_ascii=False) for key, text in TEXTS_BY_KEY.items()]


def format_table(header, template, **dialect):
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n", **dialect)
    writer.writerow(header.split())
    for key, text in TEXTS_BY_KEY.items():
        writer.writerow([cell.format(key=key, text=text) for cell in template.split()])
    return output.getvalue().split("\n")[:-1]


def create_nemo_row(key, text):
    return {"audio_filepath": f"{key}.wav", "offset": 0.5, "duration": 1, "comment": text}


def create_wenet_row(key, text):
    return {"key": key, "wav": f"{key}.wav", "txt": text, "start": 1, "end": 2}


def create_supervision(key, text):
    return SUPERVISION | {"id": key, "recording_id": key, "text": text}


KALDI_FILES = {
    "wav.scp": format_lines("{key} {key}.wav"),
    "text": format_lines("{key} {text}"),
    "utt2spk": format_lines("{key} s-{key}"),
}
MANIFESTS = {
    "nemo": {"m.json": format_json_lines(create_nemo_row)},
    "json lines": {"m.jsonl": format_json_lines(lambda key, text: {"id": key, "audio": f"{key}.wav", "comment": text})},
    "wenet": {"data.list": format_json_lines(create_wenet_row)},
    "audiofolder": {
        "metadata.jsonl": format_json_lines(
            lambda key, text: {"file_name": f"{key}.wav", "clean_file_name": f"c{key}.wav"}
        )
    },
    "lhotse": {
        "cuts.jsonl": format_json_lines(
            lambda key, text: CUT | {"id": key, "supervisions": [create_supervision(key, text)]}
        )
    },
    "lhotse parts": {
        "recordings.jsonl": format_json_lines(lambda key, text: RECORDING | {"id": key}),
        "supervisions.jsonl": format_json_lines(create_supervision),
    },
    "csv": {"m.csv": format_table("path comment offset", "{key}.wav {text} 1.5")},
    "semicolons": {"m.csv": format_table("comment offset path", "{text} 1,5 {key}.wav", delimiter=";")},
    "tsv": {"m.tsv": format_table("path comment id", "{key}.wav {text} {key}", delimiter="\t")},
    "quoted": {"m.csv": format_table("id path comment", "{key} {key}.wav {text}", quoting=csv.QUOTE_ALL)},
    "text table": {"m.csv": format_table("text id", "{text} {key}")},
    "speechbrain": {"m.csv": format_table("ID wav wrd start stop", "{key} $root/{key}.wav {text} 10 20")},
    "commonvoice": {"m.tsv": ["client_id\tpath\tsentence", *format_lines("c\t{key}.mp3\t{text}")]},
    "ljspeech": {"metadata.csv": format_lines("{key}|{text}|{text}")},
    "librispeech": {"1-2.trans.txt": format_lines("{key} {text}")},
    "fairseq": {"m.tsv": ["root", *format_lines("{key}.wav\t400")], "m.wrd": format_lines("{text}")},
    "kaldi": KALDI_FILES,
    "kaldi segments": KALDI_FILES
    | {"segments": format_lines("{key} {key} 0.5 2"), "spk2gender": format_lines("s-{key} f")},
    "espnet": {
        "w,audio,sound": KALDI_FILES["wav.scp"],
        "t,text,text": KALDI_FILES["text"],
        "i,units,text_int": format_lines("{key} 1 2"),
    },
}
"""The lines of each file. The first file is the source. Each file ends with one line per key of `TEXTS_BY_KEY`."""


@pytest.fixture
def read_files(read_records, tmp_path, manifest_name):
    options = {"audio_field": "", "format": "csv"} if manifest_name == "text table" else {}

    def write_and_read(files):
        write_files(tmp_path, {name.partition(",")[0]: content for name, content in files.items()})
        first_name, *other_names = files
        espnet_triples = [name for name in other_names if "," in name]
        sources = [tmp_path / name for name in (first_name, *espnet_triples)]
        return read_records(*sources, **options)

    return write_and_read


def encode_files(files):
    return {name: b"".join(encode_content(line) + b"\n" for line in rows) for name, rows in files.items()}


def get_samples(results):
    return [(result.key, result.media, result.fields) for result in results if isinstance(result, Record)]


def has_unbalanced_quotes(results):
    """Such a problem can span several lines."""
    return any("are unbalanced" in cause for cause in get_causes(results))


def format_with_random_whitespace(rng, rows, allow_padding, allow_shuffle):
    if allow_shuffle:
        rows = rng.sample(rows, len(rows))
    paddings = ["", " ", "  ", "\t"] if allow_padding else [""]
    rows = [row + rng.choice(paddings) for row in rows]
    for _ in range(rng.choice([0, 1, 3])):
        rows.insert(rng.randint(0, len(rows)), rng.choice(["", "", " ", "\t"]))
    end = rng.choice(["\n", "\r\n", "\r", "\r\r\n"])
    return rng.choice(["", "\ufeff"]) + end.join(rows) + rng.choice(["", end])


@pytest.mark.parametrize("manifest_name", MANIFESTS)
def test_whitespace_and_line_endings_do_not_change_records(read_files, manifest_name):
    files = MANIFESTS[manifest_name]
    expected = get_samples(read_files(encode_files(files)))
    assert len(expected) == len(TEXTS_BY_KEY)
    # In a table, trailing spaces are part of a cell.
    allow_padding = manifest_name not in (*SEPARATORS_BY_TABLE, "text table", "speechbrain", "commonvoice")
    allow_shuffle = manifest_name.startswith(("kaldi", "espnet", "lhotse"))

    def check_case(files):
        try:
            results = read_files(files)
        except ShardioError as error:
            raise AssertionError(error) from None
        assert len(results) == len(expected)
        assert sorted(get_samples(results)) == expected

    assert_only_shardio_errors(
        lambda rng: {
            name: format_with_random_whitespace(rng, rows, allow_padding, allow_shuffle) for name, rows in files.items()
        },
        check_case,
    )


def corrupt_one_line(rng, files):
    name = rng.choice(list(files))
    line_index = rng.randrange(-len(TEXTS_BY_KEY), 0)
    rows = list(files[name])
    line = rows[line_index]
    content = [json.loads(line)] if line.startswith("{") else line
    line = mutate_content(rng, content)
    rows[line_index] = re.sub(rb"[\r\n]", b"", line)
    return line_index, encode_files(files | {name: rows})


@pytest.mark.parametrize("manifest_name", MANIFESTS)
def test_corrupt_line_does_not_change_other_records(read_files, manifest_name):
    expected = get_samples(read_files(encode_files(MANIFESTS[manifest_name])))

    def check_case(case):
        line_index, files = case
        results = read_files(files)
        actual = get_samples(results)
        if not has_unbalanced_quotes(results):
            assert [sample for sample in expected if sample not in actual] in ([], [expected[line_index]])

    assert_only_shardio_errors(lambda rng: corrupt_one_line(rng, MANIFESTS[manifest_name]), check_case, 2 * FUZZ_ROUNDS)


@pytest.mark.parametrize("manifest_name", ["wenet", "lhotse parts"])
def test_format_detection_tolerates_an_atypical_first_row(read_files, manifest_name):
    files = MANIFESTS[manifest_name]
    name = next(iter(files))
    first_row, *other_rows = files[name]
    atypical_row = re.sub('"(key|duration)"', '"other"', first_row)
    actual = get_samples(read_files(encode_files(files | {name: [atypical_row, *other_rows]})))
    expected = get_samples(read_files(encode_files(files)))
    assert actual[-3:] == expected[-3:]


def parse_with_json_module(text):
    for line_number, line in enumerate(text, 1):
        if line.strip():
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(line)
            yield line_number, row


def parse_with_csv_module(text, delimiter):
    reader = csv.reader(text, delimiter=delimiter, strict=True)
    names = next(reader)
    line_number = reader.line_num + 1
    for cells in reader:
        if "".join(cells).strip():
            yield line_number, dict(zip(names, cells, strict=False))
        line_number = reader.line_num + 1


SEPARATORS_BY_TABLE = {"csv": ",", "semicolons": ";", "tsv": "\t", "quoted": ","}
CONVERTED_FIELDS = {"offset", "duration", "start", "end", "key"}
PATH_FIELDS = {"audio_filepath", "audio", "wav", "path", "file_name", "clean_file_name"}


def assert_fields_match(record, expected_row):
    for name, expected in expected_row.items():
        if name in CONVERTED_FIELDS:
            continue
        if name in PATH_FIELDS and expected:
            expected = expected.strip()
        actual = record.fields.get(f"source_{name}", record.fields.get(name))
        assert repr(actual) == repr(expected)


@pytest.mark.parametrize("manifest_name", ["nemo", "json lines", "wenet", "audiofolder", *SEPARATORS_BY_TABLE])
def test_each_row_is_a_problem_or_matches_the_standard_library_parser(read_files, manifest_name):
    [(name, original)] = encode_files(MANIFESTS[manifest_name]).items()
    start = (
        original.index(b"\n") + 1 if manifest_name in SEPARATORS_BY_TABLE else 0
    )  # A mutated header could change the separator.

    def check_case(data):
        results = {result.line: result for result in read_files({name: data})}
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
        try:
            rows = dict(
                parse_with_csv_module(text, SEPARATORS_BY_TABLE[manifest_name])
                if manifest_name in SEPARATORS_BY_TABLE
                else parse_with_json_module(text)
            )
        except csv.Error:
            assert manifest_name == "tsv" or has_unbalanced_quotes(results.values())
            return
        if manifest_name == "tsv" and any("\n" in cell for row in rows.values() for cell in row.values()):
            return  # In a TSV, a quote that is not closed on its own line is literal.
        assert results.keys() == rows.keys()
        for line_number, result in results.items():
            if isinstance(result, Record):
                assert_fields_match(result, rows[line_number])

    assert_only_shardio_errors(
        lambda rng: original[:start] + mutate_content(rng, original[start:]), check_case, 5 * FUZZ_ROUNDS
    )


@pytest.mark.parametrize("manifest_name", ["kaldi"])
def test_each_kaldi_line_is_a_problem_or_matches_a_regex_parser(read_files, manifest_name):
    def check_case(files):
        results = read_files(files)
        paths, texts, speakers = (
            dict(re.findall(rb"([^ \t\r\n]+)[ \t]*([^\r\n]*?)[ \t]*(?:[\r\n]|$)", data)) for data in files.values()
        )
        assert len(results) == len(paths | texts)
        for key, _, fields in get_samples(results):
            actual = [fields[name].encode() if name in fields else None for name in ("wav", "text", "speaker")]
            assert actual == [values.get(key.encode()) for values in (paths, texts, speakers)]

    original = encode_files(KALDI_FILES)
    assert_only_shardio_errors(lambda rng: original | mutate_one_file(rng, original), check_case, 5 * FUZZ_ROUNDS)
