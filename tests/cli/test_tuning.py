"""`shardio bins`, `plan` and `bench`."""

import json
import shlex
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import yaml

import shardio
from shardio.loading.stats import Stats
from shardio.tuning.bottleneck import ADVICE, BenchmarkResult, find_bottleneck
from shardio.tuning.preview import preview_epoch
from tests.support.cli import get_json_report, invoke_cli
from tests.support.corpora import SAMPLE_RATE, run_cli
from tests.support.workspace import write_example_project

TORCH_IMPORT_CHECK_SCRIPT = """
    import sys
    from shardio.cli import main
    try:
        main()
    finally:
        assert "torch" not in sys.modules, "the subcommand imported torch"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_example_project(tmp_path_factory.mktemp("project") / "configs")


@pytest.fixture(autouse=True)
def working_directory(project, monkeypatch):
    monkeypatch.chdir(project)


def run_command(command):
    return invoke_cli(*shlex.split(command)).stdout


def run_without_torch(*arguments):
    """Return the JSON report of a subcommand, and assert that its process did not import torch."""
    command = [sys.executable, "-c", TORCH_IMPORT_CHECK_SCRIPT, *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def build_config(has_speed):
    """Return a config in which building the loader, the collator or `Reverb` would import torch."""
    return {
        "batch_duration": 12,
        "transforms": ["Speed", "Reverb"] if has_speed else ["Reverb"],
        "collate_fn": {"PadTokens": {"pad_id": 0}},
        "loader": {"num_workers": 2, "device": "cuda"},
    }


def build_nemo_config(has_speed):
    return {
        "manifest_filepath": "data/train",
        "batch_duration": 12,
        "perturb_speed": has_speed,
        "rir_enabled": True,
        "noise_path": "data/noise",
        "num_workers": 2,
        "pin_memory": True,
    }


def test_bins_have_equal_total_durations_after_filtering():
    bins = json.loads(run_command("bins data/train -n 4 --max-duration 1.5 --json"))["buckets"]["bins"]
    [batch] = shardio.Dataset("data/train", batch_size=200, max_duration=1.5)
    durations = batch["audio_lens"].numpy() / SAMPLE_RATE
    assert bins[-1] == durations.max()
    total_durations = np.bincount(np.searchsorted(bins, durations), durations)
    assert total_durations / durations.sum() == pytest.approx([0.25] * 4, abs=0.03)


def test_2d_bins_are_a_config_layer_that_fits_every_sample_at_any_speed(tmp_path):
    layer_path = tmp_path / "bins.yaml"
    command = "bins -c asr.yaml -c bins_2d.yaml --set transforms=[Speed] -n 3 --token-buckets 2"
    layer_path.write_text(run_command(command))
    config = shardio.load_config("asr.yaml", "bins_2d.yaml", layer_path, "transforms=[Speed]", "batch_size=50")
    dataset = shardio.load_config(config, "buckets.drop_outliers=false", "buckets.pad_to_bin=true").dataset()
    shapes = {(batch["audio"].shape[1] / SAMPLE_RATE, batch["tokens"].shape[1]) for batch in dataset}
    assert shapes == set(map(tuple, config.get("buckets.bins")))
    assert len(shapes) == 6


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["batch_duration=12", "filters=[wer < 0.7]"], id="filter"),
        pytest.param(
            ["batch_duration=12", "transforms=[Speed, Concatenate]", "fields=[audio, text, lang]"],
            id="length transforms",
        ),
        pytest.param(["batch_size=1", "corpus.epoch_size=31"], id="repeats"),
        pytest.param(
            ["batch_duration=12", "buckets={bins: [1, 2], pad_to_bin: true}", "shuffle_buffer_size=30"], id="pad_to_bin"
        ),
    ],
)
def test_plan_matches_the_batches_of_all_ranks(overrides):
    set_options = [f"--set={override}" for override in overrides]
    report = get_json_report("plan", "-c", "multilingual.yaml", "--world-size", 3, "--epoch", 1, *set_options)
    batches_by_rank = []
    for rank in range(3):
        dataset = shardio.load_config("multilingual.yaml", *overrides).dataset(rank=rank, world_size=3)
        dataset.set_epoch(1)
        batches_by_rank.append(list(dataset))
    all_batches = [batch for batches in batches_by_rank for batch in batches]
    # Both have the shape [rank, step].
    audio_frames = np.array([[int(batch["audio_lens"].sum()) for batch in batches] for batches in batches_by_rank])
    padded_frames = np.array([[batch["audio"].numel() for batch in batches] for batches in batches_by_rank])

    assert report["steps"] == len(batches_by_rank[0])
    assert report["padding"]["audio"] == pytest.approx(1 - audio_frames.sum() / padded_frames.sum())
    assert report["rank_hours"] == pytest.approx(audio_frames.sum(axis=1) / SAMPLE_RATE / 3600)
    assert report["rank_idle"] == pytest.approx(1 - padded_frames.mean(axis=0).sum() / padded_frames.max(axis=0).sum())
    assert report["removed"] == [filter_stats._asdict() for filter_stats in dataset.removed]
    assert report["repeats"] == sum(int(batch["is_repeat"].sum()) for batch in all_batches)
    if "batch_duration=12" in overrides:
        assert report["budget_use"]["mean"] == pytest.approx(padded_frames.mean() / SAMPLE_RATE / 12)
    if not dataset.config.transforms:
        counts = Counter(lang for batch in all_batches if not batch["is_repeat"].any() for lang in batch["lang"])
        assert [source["samples"] for source in report["sources"]] == [counts["en"], counts["de"], counts["no"]]


def test_long_epoch_is_estimated_from_a_subset_of_shuffle_buffers():
    config = shardio.load_config("multilingual.yaml", "corpus.epoch_size=40000", "batch_duration=30")
    index = config.build_index(shuffle_buffer_size=500)
    exact_report = preview_epoch(index, 2)
    estimated_report = preview_epoch(index, 2, max_samples=8000)
    assert exact_report["estimated_from_samples"] is None
    assert estimated_report["estimated_from_samples"] == pytest.approx(8000, rel=0.05)
    for name in ("steps", "samples", "hours"):
        assert estimated_report[name] == pytest.approx(exact_report[name], rel=0.03)


def test_plan_reads_no_audio(corpus_copy):
    for shard_path in corpus_copy.glob("*.tar"):
        shard_path.unlink()
    assert "steps         6 on 2 ranks" in run_command(f"plan {corpus_copy} --batch-size 10 --world-size 2")


@pytest.mark.parametrize("subcommand", ["plan", "bins"])
def test_corpus_argument_does_not_import_torch(subcommand):
    assert run_without_torch(subcommand, "data/train") == get_json_report(subcommand, "data/train")


@pytest.mark.parametrize(("subcommand", "report_key"), [("plan", "hours"), ("bins", "buckets")])
@pytest.mark.parametrize(
    ("options", "build_settings"),
    [(["data/train", "--config"], build_config), (["--nemo-config"], build_nemo_config)],
    ids=["config", "nemo config"],
)
def test_config_applies_speed_without_importing_torch(tmp_path, subcommand, report_key, options, build_settings):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(build_settings(has_speed=True)))
    report = run_without_torch(subcommand, *options, path)
    path.write_text(yaml.safe_dump(build_settings(has_speed=False)))
    assert report[report_key] != get_json_report(subcommand, *options, path)[report_key]


def test_plan_page_has_charts_and_audio_and_escapes_markup(tmp_path):
    page_path = tmp_path / "plan.html"
    options = ["--world-size=2", "--batch-duration=9", "--samples=3", "--set", "filters=['text != \"<script>\"']"]
    invoke_cli("plan", "-c", "multilingual.yaml", "--html", page_path, *options)
    page = page_path.read_text()
    assert page.count("<svg") == 4
    assert page.count("data:audio/flac") == 3
    assert page.count("&lt;script&gt;") == 1
    assert "<script" not in page


def test_bench_reports_throughput_and_advice():
    report = json.loads(run_command("bench -c asr.yaml -c augmentation.yaml --batch-size 4 --seconds 0.2 --json"))
    stats = report["stats"]
    assert report["advice"] == ADVICE[report["bottleneck"]]
    assert report["audio_seconds_per_second"] == stats["audio_seconds"] / stats["elapsed_seconds"] > 0


@pytest.mark.parametrize(
    ("seconds_by_stage", "cores_used", "expected"),
    [
        ({"read": 60, "decode": 9}, 1.0, "storage"),
        ({"read": 2, "decode": 75}, 7.5, "decoding"),
        ({"decode": 20, "transform": 50}, 7.0, "transforms"),
        ({"decode": 2, "collate": 9}, 1.1, "collation"),
        ({"decode": 20, "transform": 50}, 1.2, "the interpreter's lock"),
        ({"decode": 75}, 0.1, "decoding"),
    ],
)
def test_bottleneck_follows_from_stage_times_and_cpu_use(seconds_by_stage, cores_used, expected):
    stats = Stats(elapsed_seconds=10, **{f"{stage}_seconds": seconds for stage, seconds in seconds_by_stage.items()})
    result = BenchmarkResult(first_batch_seconds=0, stats=stats, cores_used=cores_used, epoch_count=0)
    assert find_bottleneck(result, core_count=8) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan", "pass a CORPUS or --config"),
        ("plan -c absent.yaml", "absent.yaml"),
        ("plan -c data", "data"),
        ("bench absent", "there is no corpus here"),
        ("bins data/dev --token-buckets 2", "requires --tokenizer"),
        ("plan data/dev --set seed", "--set must have the form KEY=VALUE"),
        ("plan data/dev --batch-duration 1", "cannot fit in a batch"),
        ("plan data/no --batch-size 1 --world-size 99 --set drop_last=true", "leaves no step"),
        ("plan -c nemo.yaml", "--nemo-config"),
    ],
)
def test_invalid_arguments_raise_shardio_error(command, message):
    with pytest.raises(shardio.ShardioError, match=message):
        run_command(command)


def test_invalid_override_prints_one_line():
    [line] = run_cli("plan", "data/dev", "--set", "sede=1", expected_status=1).stderr.splitlines()
    assert line == "error: an override: sede: unknown key. Did you mean 'seed'?"
