"""Conversations in each layout are stored as `messages` and clips, by `pack`, `index` and `Writer`."""

import base64
import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shardio
from shardio.corpus.reader import decode_entry
from shardio.errors import BadSampleError
from shardio.format.messages import MAX_CLIP_COUNT, MAX_TURN_COUNT
from shardio.importers.options import ImportOptions
from shardio.packing.auto_index import resolve_corpus_urls
from shardio.storage.options import RemoteOptions
from tests.support.cli import get_json_report, invoke_cli
from tests.support.corpora import SAMPLE_RATE, encode_audio_file, read_index_rows
from tests.support.files import build_parquet, build_tar, write_files

PCM = dict(zip("ab", np.random.default_rng(0).integers(-9000, 9000, (2, SAMPLE_RATE), np.int16), strict=True))
FILES = {f"{name}.flac": encode_audio_file(pcm, "FLAC") for name, pcm in PCM.items()}
SEGMENT = {"offset": 0.25, "duration": 0.5}
SEGMENT_PCM = PCM["b"][4000:12000]


def build_text(text):
    return {"type": "text", "text": text}


def build_audio(source=None, **fields):
    return {"type": "audio", "audio": source, **fields}


def build_messages(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def build_share_gpt(*values):
    return [{"from": ("human", "gpt")[index % 2], "value": value} for index, value in enumerate(values)]


def build_typed_turn(role, value, **fields):
    return {"from": role, "type": "audio" if value in FILES else "text", "value": value, **fields}


def read_rows(corpus):
    """Return the stored rows, with the decoded waveforms in place of the media entries."""
    rows = read_index_rows(corpus, 0)
    for row in rows:
        for name, entry in row["_media"].items():
            path = entry.get("file", corpus / "shard-000000.tar")
            data = np.fromfile(path, "u1", entry["size"], offset=entry["offset"]).tobytes()
            row["_media"][name] = (decode_entry(data, entry)[:, 0] * 2**15).tolist()
    return rows


def summarize_row(row):
    """Return the turns of `row` as roles and lists of texts and waveforms."""
    summary = []
    for turn in row["messages"]:
        parts = [build_text(turn["content"])] if isinstance(turn["content"], str) else turn["content"]
        values = [row["_media"][part["audio"]] if part["type"] == "audio" else part["text"] for part in parts]
        summary.append((turn["role"], values))
    return summary


def build_summary(first_pcm=PCM["a"], second_pcm=PCM["b"]):
    return [("user", ["Compare ", first_pcm.tolist(), second_pcm.tolist()]), ("assistant", ["Noise."])]


@pytest.fixture
def pack_files(tmp_path):
    """A function that writes files beside `FILES`, packs the first one, and returns the stored rows."""

    def pack_first_file(contents, in_place=False, **import_options):
        source = write_files(tmp_path / "source", contents | FILES)
        options = ImportOptions(**import_options)
        shardio.pack(source, tmp_path / "corpus", import_options=options, in_place=in_place, jobs=1)
        return read_rows(tmp_path / "corpus")

    return pack_first_file


def build_chat(*audio_parts):
    return build_messages([build_text("Compare "), *audio_parts], "Noise.")


BASE64_A = base64.b64encode(FILES["a.flac"]).decode()
MULTIMODAL_TURNS = [
    build_typed_turn("User", "Compare "),
    build_typed_turn("User", "a.flac", duration=1.0),
    build_typed_turn("User", "b.flac", duration=1.0, offset=0.0, text=None),
    build_typed_turn("Assistant", "Noise."),
]
ROWS_BY_LAYOUT = {
    "chat": {"messages": build_chat(build_audio("a.flac"), {"type": "audio", "path": "b.flac"})},
    "url": {"messages": build_chat({"type": "audio", "url": "a.flac"}, {"type": "audio", "audio_url": "b.flac"})},
    "placeholders": {"messages": build_chat(build_audio(), build_audio()), "audios": list(FILES)},
    "json_string": {"messages": json.dumps(build_chat(*map(build_audio, FILES)))},
    "audios": {"messages": build_messages("Compare <audio><audio>", "Noise."), "audios": list(FILES)},
    "audios_share_gpt": {"conversations": build_share_gpt("Compare <audio><audio>", "Noise."), "audios": list(FILES)},
    "sound": {"conversations": build_share_gpt("Compare <sound><speech>", "Noise."), "sound": list(FILES)},
    "shared_marker": {"conversations": build_share_gpt("Compare <sound>", "Noise."), "ori_sound": list(FILES)},
    "multimodal": {"conversations": MULTIMODAL_TURNS},
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("file_name", ["train.jsonl", "train.json"])
def test_every_layout_gives_the_same_conversation(pack_files, file_name, in_place):
    rows = [{"id": name, "topic": 7, **row} for name, row in ROWS_BY_LAYOUT.items()]
    content = rows if file_name.endswith("l") else json.dumps(rows, indent=2)
    stored_rows = pack_files({file_name: content}, in_place)
    assert {row["key"]: summarize_row(row) for row in stored_rows} == dict.fromkeys(ROWS_BY_LAYOUT, build_summary())
    assert all(row.keys() == {"key", "id", "topic", "messages", "_media"} for row in stored_rows)
    assert all(list(row["_media"]) == ["clip.0", "clip.1"] for row in stored_rows)


@pytest.mark.parametrize(
    ("layout", "format_name"), [("chat", "messages"), ("sound", "share_gpt"), ("multimodal", "multimodal_conversation")]
)
@pytest.mark.parametrize("is_requested", [False, True])
def test_a_manifest_is_discovered_in_its_directory(read_records, tmp_path, layout, format_name, is_requested):
    write_files(tmp_path, {"chat.jsonl": [ROWS_BY_LAYOUT[layout]], **FILES})
    [record] = read_records(tmp_path, format=format_name if is_requested else None)
    assert (record.key, list(record.media)) == ("chat.jsonl:1", ["clip.0", "clip.1"])


@pytest.mark.parametrize("in_place", [False, True])
def test_times_select_segments(pack_files, in_place):
    turn, answer = build_share_gpt("Compare <sound><sound>", "Noise.")
    rows = [
        {"messages": build_chat(build_audio("a.flac"), build_audio("b.flac", **SEGMENT))},
        {"conversations": [turn | {"offset": [0, 0.25], "duration": [1, 0.5]}, answer], "sound": list(FILES)},
        {"conversations": [*MULTIMODAL_TURNS[:2], build_typed_turn("User", "b.flac", **SEGMENT), MULTIMODAL_TURNS[3]]},
        {"conversations": [turn, answer], "sound": "b.flac", **SEGMENT},
    ]
    expected = [build_summary(second_pcm=SEGMENT_PCM)] * 3 + [build_summary(SEGMENT_PCM, SEGMENT_PCM)]
    assert list(map(summarize_row, pack_files({"chat.jsonl": rows}, in_place))) == expected


def test_other_fields_of_turns_and_parts_are_kept(pack_files):
    turns = build_share_gpt("<audio>", "Noise.")
    turns[1]["loss"] = False
    typed_turns = [
        build_typed_turn("User", "a.flac", text="hiss", duration=1.0),
        build_typed_turn("Assistant", "One."),
        build_typed_turn("Assistant", "Two."),
    ]
    rows = [
        {"conversations": turns, "audios": "a.flac", "system": "Be brief."},
        {"conversations": typed_turns},
        {"conversations": typed_turns, "custom": {"_skipme": True}},
    ]
    share_gpt_row, typed_row = pack_files({"chat.jsonl": rows})
    assert share_gpt_row["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [build_audio("clip.0", source_audio="a.flac")]},
        {"role": "assistant", "content": "Noise.", "loss": False},
    ]
    part = build_audio("clip.0", text="hiss", source_audio="a.flac", source_duration=1.0)
    assert typed_row["messages"] == build_messages([part], [build_text("One."), build_text(" Two.")])


def test_markers_of_other_layouts_stay_text(pack_files):
    text = "Explain <audio>, <sound> and <|AUDIO|>"
    rows = [
        {"messages": build_messages(text, text)},
        {"messages": build_messages([build_audio("a.flac"), build_text(text)], text)},
        {"conversations": [build_typed_turn("User", text), build_typed_turn("Assistant", text)]},
        {"conversations": build_share_gpt("<sound>Explain <audio>", text), "sound": "a.flac"},
    ]
    user_turns = [[text], [PCM["a"].tolist(), text], [text], [PCM["a"].tolist(), "Explain <audio>"]]
    expected = [[("user", values), ("assistant", [text])] for values in user_turns]
    assert list(map(summarize_row, pack_files({"chat.jsonl": rows}))) == expected


BAD_ROWS = [
    ({"messages": build_messages("<audio><audio>", "x"), "audios": ["a.flac"]}, "2 audio marker(s), but 1 clip(s)"),
    ({"messages": build_messages("x", "x"), "audios": ["a.flac"]}, "0 audio marker(s), but 1 clip(s)"),
    ({"messages": build_messages("<audio>", "x"), "audios": []}, "1 audio marker(s), but 0 clip(s)"),
    ({"messages": build_messages([build_audio()], "x")}, "1 audio marker(s), but 0 clip(s)"),
    ({"conversations": build_share_gpt("<sound>", "x")}, "1 audio marker(s), but 0 clip(s)"),
    ({"conversations": build_share_gpt("x", "x"), "sound": "a.flac"}, "0 audio marker(s), but 1 clip(s)"),
    ({"conversations": build_share_gpt("<audio>", "x"), "voice": "a.flac"}, "--audio-field 'voice'"),
    ({"messages": build_messages("Audio 1: <audio>a.flac</audio>", "x")}, "a path inside <audio></audio>"),
    ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role 'narrator'"),
    ({"conversations": [{"from": ["gpt"], "value": "x"}]}, "unknown role ['gpt']"),
    ({"messages": build_messages("x")}, "no assistant turn"),
    ({"messages": []}, "no assistant turn"),
    ({"messages": "x"}, "must be a list of turns"),
    ({"messages": [*build_messages("x", "x"), 3]}, "turn 2 must be an object"),
    ({"messages": build_messages(None, "x")}, "content of turn 0"),
    ({"messages": build_messages([{"type": "image"}], "x")}, "unsupported part"),
    ({"messages": build_chat(build_audio(3))}, "clip.0: the audio must be a path"),
    ({"messages": build_chat(build_audio("data:audio/wav;base64,A"))}, "clip.0: the embedded audio is malformed"),
    ({"messages": build_chat(build_audio("a.flac", offset=-1))}, "clip.0: `offset` must be"),
    ({"messages": build_chat(build_audio("a.flac", offset=5))}, "clip.0: the offset is 5.000 s"),
    ({"messages": build_chat(build_audio("missing.flac"))}, "missing.flac"),
    ({"messages": build_chat(*[build_audio("a.flac")] * (MAX_CLIP_COUNT + 1))}, "the limit is 256"),
    ({"messages": build_messages(*"x" * (MAX_TURN_COUNT + 1))}, "the limit is 10,000"),
]


def test_each_bad_row_is_reported_with_its_line(tmp_path):
    source = write_files(tmp_path, {"chat.jsonl": [row for row, _ in BAD_ROWS], **FILES})
    problems = shardio.pack(source, tmp_path / "corpus", check=False, jobs=1).problems
    for line_number, (problem, (_, cause)) in enumerate(zip(problems, BAD_ROWS, strict=True), 1):
        assert str(problem).startswith(f"{source}:{line_number}: ")
        assert cause in str(problem)


def test_roles_of_chat_apis_are_renamed(read_records, tmp_path):
    turns = [{"role": role, "content": "x"} for role in ("developer", "user", "model")]
    [record] = read_records(write_files(tmp_path, {"chat.jsonl": [{"messages": turns}]}))
    assert [turn["role"] for turn in record.fields["messages"]] == ["system", "user", "assistant"]


UNRELATED_VALUES = [3, "hello", [], [{"role": "tool"}], build_messages("<audio>"), build_messages("x", "y")]


def test_turns_without_audio_beside_a_waveform_are_an_ordinary_field(pack_files, tmp_path):
    rows = [
        {"key": str(index), "audio_filepath": "a.flac", "messages": value, "conversations": value, "system": "x"}
        for index, value in enumerate(UNRELATED_VALUES)
    ]
    media = {"_media": {"audio": PCM["a"].tolist()}}
    assert pack_files({"train.jsonl": rows}) == [row | media for row in rows]
    with shardio.Writer(tmp_path / "written") as writer:
        for row in rows:
            writer.write(audio=FILES["a.flac"], **row)
    assert read_rows(tmp_path / "written") == [row | media for row in rows]


def test_a_requested_format_puts_the_audio_field_at_the_marker(pack_files):
    row = {"conversations": build_share_gpt("<speech>", "Noise."), "voice": "a.flac"}
    [stored_row] = pack_files({"chat.jsonl": [row]}, format="share_gpt", audio_field="voice")
    assert stored_row["_media"] == {"clip.0": PCM["a"].tolist()}


def test_embedded_clips(pack_files, tmp_path):
    first_parts = [
        {"type": "input_audio", "input_audio": {"data": BASE64_A, "format": "flac"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/flac;base64,{BASE64_A}"}},
        build_audio({"array": (PCM["a"] / 2**15).tolist(), "sampling_rate": SAMPLE_RATE}),
    ]
    rows = pack_files({"chat.jsonl": [{"messages": build_chat(part, build_audio("b.flac"))} for part in first_parts]})
    assert list(map(summarize_row, rows)) == [build_summary()] * 3
    assert BASE64_A[:200] not in str(rows)


CELLS = [{"bytes": data, "path": f"elsewhere/{name}"} for name, data in FILES.items()]
PARQUET_COLUMNS = [
    {"messages": [build_messages("Compare <audio><audio>", "Noise.")], "audios": [CELLS]},
    {"messages": [build_messages([build_text("Compare "), *map(build_audio, CELLS)], [build_text("Noise.")])]},
    {"conversations": [MULTIMODAL_TURNS]},
]


@pytest.mark.parametrize("columns", PARQUET_COLUMNS)
@pytest.mark.parametrize("format_name", [None, "messages"])
def test_parquet(pack_files, columns, format_name):
    [row] = pack_files({"chat.parquet": build_parquet(columns)}, format=format_name)
    assert summarize_row(row) == build_summary()


@pytest.mark.parametrize("source_name", ["chat.parquet", "saved"])
def test_datasets_stores_content_of_mixed_types_as_json(tmp_path, source_name):
    import datasets

    write_files(tmp_path, FILES)
    features = datasets.Features({"messages": [{"role": datasets.Value("string"), "content": datasets.Json()}]})
    dataset = datasets.Dataset.from_list([{"messages": build_chat(*map(build_audio, FILES))}], features=features)
    dataset.to_parquet(tmp_path / "chat.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    shardio.pack(tmp_path / source_name, tmp_path / "corpus", import_options=ImportOptions(audio_root=tmp_path), jobs=1)
    assert list(map(summarize_row, read_rows(tmp_path / "corpus"))) == [build_summary()]


def test_the_audio_column_of_parquet_fills_a_placeholder(pack_files):
    messages = build_messages([build_audio()], [build_text("Noise.")])
    [row] = pack_files({"chat.parquet": build_parquet({"messages": [messages], "audio": CELLS[:1]})})
    assert row["_media"] == {"clip.0": PCM["a"].tolist()}


@pytest.mark.parametrize("format_name", [None, "share_gpt_webdataset"])
def test_share_gpt_webdataset(tmp_path, format_name):
    row = {"id": "x", "conversations": build_share_gpt("<sound>", "Noise.")}
    members = {
        "0.json": json.dumps(row),
        "0.flac": FILES["a.flac"],
        "1.flac": FILES["b.flac"],
        "1.json": json.dumps(row | {"sound": "/original/1.wav"}),
    }
    contents = {"wids-meta.json": '{"shardlist": [{"url": "0/shard-0.tar"}]}', "0/shard-0.tar": build_tar(members)}
    source = write_files(tmp_path / "source", contents).parent
    shardio.pack(source, tmp_path / "corpus", import_options=ImportOptions(format=format_name), jobs=1)
    assert [row["_media"] for row in read_rows(tmp_path / "corpus")] == [
        {"clip.0": PCM[name].tolist()} for name in "ab"
    ]


@pytest.mark.parametrize("format_name", [None, "multimodal_conversation"])
def test_tarred_multimodal_conversations(tmp_path, format_name, caplog):
    contents = {}
    for index, files in enumerate([FILES, dict(zip(FILES, reversed(FILES.values()), strict=True))]):
        contents[f"manifest_{index}.jsonl"] = [{"id": index, "conversations": MULTIMODAL_TURNS}]
        contents[f"audio_{index}.tar"] = build_tar(files | {"a.json": "{}", "b.json": "{}"})
    source = write_files(tmp_path / "source", contents).parent
    options = ImportOptions()
    if format_name:
        options = ImportOptions(format=format_name, tarred_audio_filepaths=source / "audio_{0..1}.tar")
        source /= "manifest_{0..1}.jsonl"
    shardio.pack(source, tmp_path / "corpus", import_options=options, jobs=1)
    expected = [build_summary(), build_summary(PCM["b"], PCM["a"])]
    assert list(map(summarize_row, read_rows(tmp_path / "corpus"))) == expected
    assert not caplog.records


def test_writer_accepts_every_kind_of_audio(tmp_path):
    path = write_files(tmp_path, {"b.flac": FILES["b.flac"]})
    sources = [
        path,
        str(path),
        FILES["b.flac"],
        PCM["b"],
        shardio.Audio(PCM["b"], SAMPLE_RATE),
        {"array": PCM["b"] / 2**15, "sampling_rate": SAMPLE_RATE},
        {"bytes": FILES["b.flac"], "path": None},
    ]
    with shardio.Writer(tmp_path / "corpus") as writer:
        for index, source in enumerate(sources):
            messages = build_chat(build_audio(source), build_audio(source, **SEGMENT))
            writer.write(str(index), messages=messages, sample_rate=SAMPLE_RATE)
            assert messages[0]["content"][1]["audio"] is source
    expected = [build_summary(PCM["b"], SEGMENT_PCM)] * len(sources)
    assert list(map(summarize_row, read_rows(tmp_path / "corpus"))) == expected


def test_writer_rejects_a_bad_conversation_and_continues(tmp_path):
    causes_and_messages = {
        "no assistant turn": build_messages("x"),
        "unknown role": [{"role": "narrator", "content": "x"}],
        "has no audio": build_chat(build_audio()),
        "clip.0: .* sample_rate": build_chat(build_audio(PCM["a"])),
        "clip.0: `offset`": build_chat(build_audio(FILES["a.flac"], offset="1")),
    }
    with shardio.Writer(tmp_path / "corpus") as writer:
        for cause, messages in causes_and_messages.items():
            with pytest.raises(BadSampleError, match=f"sample 'chat'.*{cause}"):
                writer.write("chat", messages=messages)
        writer.write("chat", messages=build_chat(*[build_audio(PCM["a"][:100])] * 12), sample_rate=8000)
    [row] = read_rows(tmp_path / "corpus")
    assert list(row["_media"]) == [f"clip.{index}" for index in range(12)]


def test_credentials_of_a_clip_are_not_stored(read_records, tmp_path):
    url = "https://user:secret@localhost/a.flac?signature=secret"
    row = {"messages": build_messages("<audio>", "x"), "audios": [url]}
    bad_row = {"messages": build_messages([{"type": "image", "url": url}], "x")}
    record, problem = read_records(write_files(tmp_path, {"chat.jsonl": [row, bad_row]}))
    assert "secret" not in problem.cause
    assert record.media["clip.0"].origin.path == url
    assert "secret" not in str(record.fields)


@pytest.fixture
def mixed_manifest(tmp_path):
    """Conversations with 0, 1 and 2 clips, a plain sample, and a conversation that also has a waveform."""
    rows = [
        {"messages": build_messages("<audio>", "x")},
        {"messages": build_chat(build_audio("b.flac", **SEGMENT))},
        ROWS_BY_LAYOUT["multimodal"],
        {"audio": "a.flac", "text": "hiss"},
        {"audio": "a.flac", "messages": build_chat(build_audio("b.flac"))},
    ]
    return write_files(tmp_path / "source", {"chat.jsonl": rows, **FILES})


def test_conversions_apply_to_clips(mixed_manifest, tmp_path):
    shardio.pack(mixed_manifest, tmp_path / "corpus", codec="wav", sample_rate=8000, jobs=1)
    with shardio.Writer(tmp_path / "written", codec="wav", sample_rate=8000) as writer:
        writer.write("0", messages=build_chat(build_audio(FILES["a.flac"]), build_audio(FILES["a.flac"], **SEGMENT)))
    rows = read_index_rows(tmp_path / "corpus", 0) + read_index_rows(tmp_path / "written", 0)
    entries = [entry for row in rows for entry in row["_media"].values()]
    assert [entry["frames"] for entry in entries] == [4000, *[8000] * 6, 4000]
    assert {(entry["format"], entry["sample_rate"]) for entry in entries} == {("wav", 8000)}


@pytest.mark.parametrize("subcommand", ["pack", "index"])
def test_extract_writes_a_manifest_that_packs_to_the_same_conversations(mixed_manifest, tmp_path, subcommand):
    invoke_cli(subcommand, mixed_manifest, tmp_path / "corpus", "--jobs", 1)
    command = get_json_report("extract", tmp_path / "corpus", tmp_path / "files")["pack"]
    invoke_cli(*shlex.split(command.replace("DEST", str(tmp_path / "again")))[1:], "--jobs", 1)
    for original, repacked in zip(read_rows(tmp_path / "corpus"), read_rows(tmp_path / "again"), strict=True):
        assert all(original.get(name) == repacked.get(name) for name in ("key", "messages", "_media"))


def test_repacking_the_shards_keeps_the_conversations(mixed_manifest, tmp_path):
    shardio.pack(mixed_manifest, tmp_path / "corpus", jobs=1)
    shardio.pack(tmp_path / "corpus/shard-000000.tar", tmp_path / "again", jobs=1)
    assert read_rows(tmp_path / "again") == read_rows(tmp_path / "corpus")


def test_a_manifest_is_indexed_automatically(mixed_manifest):
    [corpus_url] = resolve_corpus_urls([str(mixed_manifest)], None, None, RemoteOptions())
    assert summarize_row(read_rows(Path(corpus_url))[2]) == build_summary()


def test_other_tools_read_the_shards(mixed_manifest, tmp_path):
    import datasets
    import webdataset

    shardio.pack(mixed_manifest, tmp_path / "corpus", jobs=1)
    shard_path = str(tmp_path / "corpus/shard-000000.tar")
    rows = read_index_rows(tmp_path / "corpus", 0)
    assert "000000-00002.clip.1.flac" in subprocess.check_output(["tar", "-tf", shard_path], text=True).split()

    samples = list(webdataset.WebDataset(shard_path, shardshuffle=False))
    assert [sample.get("clip.1.flac") for sample in samples] == [None, None, FILES["b.flac"], None, None]

    # `datasets` infers features only if all samples have the same members.
    audio_features = dict.fromkeys(["flac", "clip.0.flac", "clip.1.flac"], datasets.Value("binary"))
    text_features = dict.fromkeys(["__key__", "__url__"], datasets.Value("string"))
    features = datasets.Features({"json": datasets.Json(), **audio_features, **text_features})
    options = {"data_files": shard_path, "split": "train", "cache_dir": tmp_path / "cache"}
    samples = list(datasets.load_dataset("webdataset", features=features, **options))
    assert [sample["clip.1.flac"] for sample in samples] == [None, None, FILES["b.flac"], None, None]
    assert [sample["json"].get("messages") for sample in samples] == [row.get("messages") for row in rows]
