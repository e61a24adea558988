"""`load_config`: layers, YAML parsing, error locations, credentials and tokenizers."""

import inspect
import json
import math
import re
import shutil

import pytest
import sentencepiece
import torch
from omegaconf import OmegaConf

import shardio
from shardio import SettingsError, load_config
from shardio.config.documents import parse_yaml
from shardio.config.schema import LoaderSettings, get_setting_types
from shardio.dataset.config import DatasetConfig
from shardio.transforms import AddNoise, Concatenate, Speed
from shardio.tuning.batch_size_search import find_batch_sizes
from tests.support.corpora import REPOSITORY_ROOT, SAMPLE_RATE, generate_keys

EXAMPLE_NAMES = sorted({path.stem for path in (REPOSITORY_ROOT / "configs").glob("*.yaml")} - {"nemo"})
ASR_OVERLAY_NAMES = ("bins_2d", "augmentation", "ctc")
BATCH_PREDICATES_BY_EXAMPLE = {
    "asr": lambda batch: batch["audio"].numel() <= 360 * SAMPLE_RATE and all(batch["text"]),
    "ctc": lambda batch: batch["audio"].numel() <= 40 * SAMPLE_RATE,
    "multilingual": lambda batch: set(batch["lang"]) == {"en", "de", "no"},
    "bins_2d": lambda batch: len(batch["key"]) <= (96 if batch["tokens"].shape[1] <= 20 else 80),
    "augmentation": lambda batch: batch["features"].shape[2] == 80,
    "hubert": lambda batch: not batch["padding_mask"].any(),
    "evaluation": lambda batch: batch["key"] == [f"dev-{index}" for index in range(20)],
}
# Each anchor doubles the previous one, so this expands to more than 2**60 values.
EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


def write_config(directory, content, name="config.yaml"):
    path = directory / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def get_batch_keys(batches):
    return [batch["key"] for batch in batches]


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_config_yields_the_expected_batch(project, name):
    base_layers = [project / "asr.yaml"] if name in ASR_OVERLAY_NAMES else []
    loader = load_config(*base_layers, project / f"{name}.yaml").loader()
    assert BATCH_PREDICATES_BY_EXAMPLE[name](next(iter(loader)))


def test_config_yields_the_same_batches_as_equivalent_keywords(project, tmp_path):
    data_directory = project / "data"
    text = f"""
        corpus:
          sources: [{{corpus: {data_directory}/train, weight: 3}}, {{corpus: {data_directory}/de, weight: 1}}]
          epoch_size: 50
        batch_duration: 8
        seed: 3
        filters: [wer < 0.8, {{keys: [train-1], exclude: yes}}]
        transforms: [Speed, AddNoise: {{source: {data_directory}/noise, snr_db: 5}}]
    """
    sources = [shardio.Source(data_directory / "train", weight=3), shardio.Source(data_directory / "de", weight=1)]
    expected_dataset = shardio.Dataset(
        shardio.Mix(sources, epoch_size=50),
        batch_duration=8,
        seed=3,
        filters=["wer < 0.8", shardio.Keys(["train-1"], exclude=True)],
        transforms=[Speed(), AddNoise(source=data_directory / "noise", snr_db=5)],
    )
    dataset = load_config(write_config(tmp_path, text)).dataset()
    for actual, expected in zip(dataset, expected_dataset, strict=True):
        assert actual["key"] == expected["key"]
        assert torch.equal(actual["audio"], expected["audio"])


def test_schema_has_every_keyword_of_dataset_and_loader():
    assert get_setting_types(DatasetConfig).keys() >= inspect.signature(shardio.Dataset).parameters.keys()
    assert get_setting_types(LoaderSettings).keys() == inspect.signature(shardio.Loader).parameters.keys() - {"dataset"}


def test_layers_merge_and_each_path_is_relative_to_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = """
        corpus: train
        fields: [text]
        seed: 1
        collate_fn: {PadTokens: {pad_id: 0}}
        remote: {cache_size: 1GB}
        transforms: [Speed, AddNoise: {source: noise}]
    """
    config = load_config(
        write_config(tmp_path, base, "a/base.yaml"),
        write_config(tmp_path, "remote: {cache_dir: cache}\ncollate_fn: {SpeechBrainBatch: }", "b/overlay.yaml"),
        OmegaConf.create({"batch_size": 4, "max_bad_samples": "${batch_size}"}),
        "transforms.1.AddNoise.probability=1",
        "fields.metadata_only=true",
        "filters=[{keys: keys.txt}]",
        "seed=null",
    )
    assert config.settings == {
        "corpus": f"{tmp_path}/a/train",
        "fields": {"names": ["text"], "metadata_only": True},
        "seed": None,
        "collate_fn": {"SpeechBrainBatch": None},
        "remote": {"cache_size": "1GB", "cache_dir": f"{tmp_path}/b/cache"},
        "transforms": ["Speed", {"AddNoise": {"source": f"{tmp_path}/a/noise", "probability": 1}}],
        "batch_size": 4,
        "max_bad_samples": 4,
        "filters": [{"keys": f"{tmp_path}/keys.txt"}],
    }


def test_null_selects_the_default_unless_none_is_valid(corpus):
    config = load_config({"batch_size": 2, "shuffle": None, "transforms": [{"Concatenate": {"lufs": None}}]})
    dataset_config = config.dataset(corpus).config
    assert dataset_config.shuffle is True
    assert dataset_config.transforms == (Concatenate(lufs=None),)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ambiguous_scalars_are_strings_unless_the_schema_has_a_type(tmp_path, corpus, encoding):
    lines = [
        "corpus:",
        f"  corpus: {corpus}",
        "  tags: {lang: no, id: 007, at: 1:30, day: 2024-01-01, utt: 84_121123, on: é, n: 1e3}",
        "shuffle: no",
        "batch_size: 1e1",
        "shuffle_buffer_size: 10_000",
        "max_duration: .inf",
    ]
    path = write_config(tmp_path, "".join(f"{line}\r\n" for line in lines).encode(encoding))
    batch = next(iter(load_config(path).dataset()))
    assert batch["key"] == generate_keys(10)
    tags = {"lang": "no", "id": "007", "at": "1:30", "day": "2024-01-01", "utt": "84_121123", "on": "é", "n": 1000}
    assert {name: batch[name][0] for name in tags} == tags


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max_duration: inf", math.inf),
        ("max_duration: .inf", math.inf),
        ("max_duration: 1e1", 10.0),
        ("max_duration: '2.5'", 2.5),
        ("batch_size: 1e3", 1000),
        ("batch_size: 10_000", 10_000),
        ("batch_size: 2.0", 2),
        ("batch_size: '8'", 8),
        ("seed: 007", 7),
        ("shuffle: no", False),
        ("shuffle: off", False),
        ("shuffle: 0", False),
        ("shuffle: Yes", True),
        ("shuffle: on", True),
        ("channel_selector: 1", 1),
        ("channel_selector: no", "no"),
        ("fields: {aligned: {km: 1, clean: true}}", {"aligned": {"km": 1.0, "clean": True}}),
        ("fields: {aligned: {km: 50.5, clean: yes}}", {"aligned": {"km": 50.5, "clean": True}}),
    ],
)
def test_scalars_parse_as_in_release_0_1(tmp_path, text, expected):
    [actual] = load_config(write_config(tmp_path, text)).settings.values()
    assert repr(actual) == repr(expected)  # `==` does not distinguish 1, 1.0 and True.


def test_anchors_and_merge_keys_are_resolved():
    assert parse_yaml("a: &x {b: 1, c: 2}\nd: {<<: *x, c: 3}", "config.yaml")["d"] == {"b": 1, "c": 3}


def test_to_yaml_round_trips(tmp_path):
    tags = {"a": "no", "b": "1e3", "c": "007", "d": 1e-7, "e": "null", "f": "", "g": "日本"}
    config = load_config({"corpus": {"corpus": "x", "tags": tags}, "buckets": {"bins": [[1, 2], [3.5, 4]]}})
    assert load_config(write_config(tmp_path, config.to_yaml(), "other/saved.yaml")).settings == config.settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_durtion: 3", "batch_durtion: unknown key. Did you mean 'batch_duration'?"),
        ("num_workers: 3", "Did you mean 'loader.num_workers'?"),
        ("loader: {batch_size: 3}", "loader.batch_size: unknown key. Did you mean 'batch_size' at the top level?"),
        ("loader: {device: gpu}", "loader.device: expected a device"),
        ("loader: {prefetch: -1}", "loader.prefetch: prefetch must be"),
        ("corpus: {sources: [a, {corpus: b, wieght: 1}]}", "corpus.sources.1.wieght: unknown key. Did you mean"),
        ("corpus: {soruces: [a]}", "Did you mean 'sources'?"),
        ("corpus: {sources: [a, {weight: 1}]}", "corpus.sources.1: the key 'corpus' is missing"),
        ("corpus: {corpus: a, options: {allow_commands: true}}", "corpus.options.allow_commands: a config cannot set"),
        ("preprocess: os.system", "preprocess: a config cannot set this"),
        ("collate_fn: os.system", "collate_fn: 'os.system' is not built in"),
        ("transforms: [add_noise]", "transforms.0: 'add_noise' is not built in. Did you mean 'AddNoise'?"),
        ("transforms:\n- Reverb:\n  probability: 1", "transforms.0: expected one `Name`"),
        ("transforms: [Reverb: {probability: 2}]", "transforms.0.Reverb.probability: "),
        ("transforms: [Truncate: {duration: 1, offset_type: mid}]", "'random' or 'start' or 'end', got 'mid'"),
        ("buckets: {bins: [2, 1]}", "buckets.bins: Buckets: bins must be ascending"),
        ("buckets: {bins: [1, x]}", "buckets.bins.1: expected a number or a list, got 'x'"),
        ("batch_size: true", "batch_size: expected an integer, got True"),
        ("batch_size: 2.5", "batch_size: expected an integer, got 2.5"),
        ("batch_size: inf", "batch_size: expected an integer, got 'inf'"),
        ("batch_size: 0", "batch_size: batch_size must be an integer >= 1, got 0"),
        ("max_duration: true", "max_duration: expected a number, got True"),
        ("shuffle: 2", "shuffle: expected true or false, got 2"),
        ("tokens: {max_tps: 3}", "tokens: a tokenizer is required"),
        ("tokens: absent.model", "tokens.tokenizer: cannot read the tokenizer"),
        ("tokens: config.yaml", "tokens.tokenizer: cannot load the tokenizer {path}: "),
        ("seed: 1\nseed: 2", "line 2: duplicate key 'seed'"),
        ("seed: 1\n\tshuffle: no", "line 2: "),
        ("seed: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("seed: !!int x", "does not match its !!tag"),
        ("seed: !!binary aGk=", "cannot hold a bytes"),
        (b"seed: \xe9", "not YAML in UTF-8"),
        ("- a", "a config must be a mapping"),
        ("a: &a [*a]", "an alias has no preceding anchor"),
        pytest.param(EXPONENTIAL_ALIASES, "more than 1,000,000 values", id="exponential aliases"),
        # libyaml has its own limit for flow collections, with its own message.
        pytest.param("a: " + "[" * 10**6, "nest", id="deep flow nesting"),
        pytest.param("- " * 200, "nested more than 100 levels deep", id="deep block nesting"),
        pytest.param("#" * 2**25, "exceeds the limit of 16 MiB", id="oversized file"),
    ],
)
def test_error_names_the_file_and_key(tmp_path, corpus, text, message):
    path = write_config(tmp_path, text)
    with pytest.raises(SettingsError, match=f"^{re.escape(str(path))}.*{re.escape(message.format(path=path))}"):
        load_config({"corpus": corpus, "batch_size": 2}, path, "drop_last=false").loader()


@pytest.mark.parametrize(
    "text",
    [
        "storage_options: hunter2",
        "storage_options: [hunter2]",
        "storage_options: {secret: *hunter2}",
        "storage_options: {secret: !hunter2 x}",
        "storage_options: {secret: !!int hunter2}",
        "storage_options: {secret: 'hunter2}",
        "storage_options:\n  secret: hunter2: x",
        "storage_option: {secret: hunter2}",
        "storage_options: {secret: hunter2}\nseed: x",
        "seed: https://me:hunter2@host/a",
    ],
)
def test_errors_omit_credentials(tmp_path, text):
    with pytest.raises(SettingsError) as exception_info:
        load_config(write_config(tmp_path, text))
    error = exception_info.value
    assert "hunter2" not in str(error)
    assert error.__suppress_context__ or not error.__context__


def test_repr_and_to_yaml_omit_credentials():
    config = load_config({"corpus": "https://me:hunter2@127.0.0.1/a"}, "storage_options.secret=hunter2")
    assert "hunter2" not in repr(config) + config.to_yaml()


def test_tokenizer_is_accepted_as_a_path_or_an_object(project, tmp_path):
    from transformers import PreTrainedTokenizerFast

    data_directory = project / "data"
    subword_tokenizer = sentencepiece.SentencePieceProcessor(str(data_directory / "tokenizer.model"))
    word_tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(data_directory / "words.json"))
    word_tokenizer.save_pretrained(tmp_path / "pretrained")
    tokenizers_by_path = {
        data_directory / "tokenizer.model": subword_tokenizer,
        data_directory / "words.json": word_tokenizer,
        tmp_path / "pretrained": word_tokenizer,
    }
    config = load_config({"corpus": data_directory / "dev", "tokens": {"batch_tokens": 100}})
    for path, tokenizer in tokenizers_by_path.items():
        for dataset in (load_config(config, f"tokens={path}").dataset(), config.dataset(tokenizer=tokenizer)):
            batch = next(iter(dataset))
            assert batch["tokens"].numel() <= 100
            assert batch["tokens"][0, : batch["tokens_lens"][0]].tolist() == tokenizer.encode(batch["text"][0])


def test_custom_tokenizer_code_is_not_executed(project, tmp_path):
    marker_path = tmp_path / "executed"
    shutil.copy(project / "data/words.json", tmp_path / "tokenizer.json")
    (tmp_path / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(SettingsError, match="cannot load the tokenizer"):
        load_config(project / "asr.yaml", {"tokens": tmp_path}).dataset()
    assert not marker_path.exists()


def test_find_batch_sizes_saves_a_config_layer(project, tmp_path):
    find_batch_sizes(len, [[1, 80], [2, 80]], device="cpu", max_batch_size=3, save_to=tmp_path / "sizes.yaml")
    config = load_config(project / "asr.yaml", project / "bins_2d.yaml", tmp_path / "sizes.yaml")
    assert max(map(len, get_batch_keys(config.dataset()))) == 3


def test_only_the_loader_requires_the_configured_cuda_device(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = load_config(project / "evaluation.yaml", "loader.device=cuda")
    assert len(config.dataset()) == len(config.loader(device="cpu")) == 2
    with pytest.raises(SettingsError, match="device: this machine has no CUDA device"):
        config.loader()


def test_keywords_override_the_config_and_accept_python_objects(project):
    config = load_config(project / "evaluation.yaml", "loader.prefetch=1")
    filters = [lambda sample: sample["wer"] < 0.5]
    assert list(config.loader(rank=1, world_size=2, collate_fn=len, filters=filters, num_threads=1)) == [10]
    assert get_batch_keys(config.dataset(batch_size=40)) == [[f"dev-{index}" for index in range(40)]]
