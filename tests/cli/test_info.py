"""`shardio info`: statistics and the HTML page."""

import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile

import shardio
from tests.support.cli import get_json_report, invoke_cli, list_samples
from tests.support.corpora import SAMPLE_RATE, generate_keys, generate_tone, get_expected_pcm, run_cli
from tests.support.media_corpora import MEDIA_CORPUS_TYPES, write_media_corpus

MEDIA_NAMES_BY_CORPUS_TYPE = {"pairs": ["audio", "target"], "features": ["features"], "text": []}


class ParsedPage(HTMLParser):
    """The start tags, as `(name, attributes)` pairs, and the text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def assert_histogram_counts(histogram, lengths):
    for entry in histogram:
        assert entry["samples"] == sum(entry["from"] <= length < entry["to"] for length in lengths)


def test_totals_match_the_corpus(corpus):
    report = json.loads(run_cli("info", corpus, "--json").stdout)
    durations = [len(get_expected_pcm(key)) / SAMPLE_RATE for key in generate_keys(120)]
    assert report["hours"] == pytest.approx(sum(durations) / 3600)
    assert report["samples"] == 120
    assert report["shards"] == len(list(corpus.glob("*.tar")))
    assert report["codecs"] == {"flac": 120}
    assert report["sample_rates"] == {"16000": 120}
    assert report["fields"] == {"text": 120}
    assert_histogram_counts(report["histogram"], durations)
    assert "█" * 40 in run_cli("info", corpus).stdout


@pytest.mark.parametrize("corpus_type", MEDIA_CORPUS_TYPES)
def test_each_media_field_has_statistics_and_a_histogram(tmp_path, corpus_type):
    corpus = write_media_corpus(corpus_type, tmp_path / "corpus")
    media = get_json_report("info", corpus)["media"]
    assert list(media) == MEDIA_NAMES_BY_CORPUS_TYPE.get(corpus_type, ["audio"])
    for name, statistics in media.items():
        unit = "duration" if "duration" in statistics else "frames"
        column = unit if name == "audio" else f"{name}_{unit}"
        lengths = [row[column] for row in list_samples(corpus)]
        assert statistics[unit] == pytest.approx({"min": min(lengths), "mean": np.mean(lengths), "max": max(lengths)})
        assert_histogram_counts(statistics["histogram"], lengths)
    output = invoke_cli("info", corpus, "--html", tmp_path / "page.html").stdout
    assert ("█" in output) == bool(media)
    assert (tmp_path / "page.html").read_text().count("<svg") == len(media)


def test_statistics_exclude_samples_without_the_field(tmp_path):
    with shardio.Writer(tmp_path) as writer:
        writer.write("a", generate_tone(0.3, 22050), sample_rate=22050, labels=np.zeros(0, int), empty=np.zeros(0))
        writer.write("b", generate_tone(2), sample_rate=SAMPLE_RATE, labels=np.zeros(4, int))
        writer.write("c", text="no media")
    audio, labels, empty = get_json_report("info", tmp_path)["media"].values()
    assert audio["samples"] == 2
    assert audio["duration"] == {"min": 0.3, "mean": 1.15, "max": 2}
    assert {entry["from"]: entry["samples"] for entry in audio["histogram"] if entry["samples"]} == {0.3: 1, 2: 1}
    assert labels["frames"] == {"min": 0, "mean": 2, "max": 4}
    assert empty["frames"] == {"min": 0, "mean": 0, "max": 0}


def test_page_embeds_audio_and_escapes_markup(tmp_path):
    markup = '</p><script src="x">&amp;'
    corpus = tmp_path / "<i>"
    with shardio.Writer(corpus) as writer:
        stereo_audio = np.stack([generate_tone(31, 96000)] * 2)
        writer.write(f"key{markup}", stereo_audio, sample_rate=96000, text=markup, **{markup: 1})
    invoke_cli("info", corpus, "--html", tmp_path / "page.html")

    page = ParsedPage(tmp_path / "page.html")
    assert {markup, f"key{markup}", f"{markup}: 1", str(corpus)} <= set(page.texts)
    assert not {"script", "i", "link"} & {name for name, _ in page.tags}
    [data_url] = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    flac_bytes = base64.b64decode(data_url.removeprefix("data:audio/flac;base64,"))
    audio, sample_rate = soundfile.read(io.BytesIO(flac_bytes))
    np.testing.assert_allclose(audio[100:-100], generate_tone(30, sample_rate)[100:-100], atol=1e-3)


def test_page_supports_a_field_that_is_audio_in_one_sample_and_an_array_in_another(tmp_path):
    with shardio.Writer(tmp_path / "corpus") as writer:
        writer.write("a", target=shardio.Audio(generate_tone(0.1), SAMPLE_RATE))
        writer.write("b", target=np.ones(3))
    invoke_cli("info", tmp_path / "corpus", "--html", tmp_path / "page.html")
    assert [name for name, _ in ParsedPage(tmp_path / "page.html").tags].count("audio") == 1
