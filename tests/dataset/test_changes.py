"""Resuming on a changed dataset, through the public interface."""

import json
import shutil
from collections import Counter
from functools import partial
from itertools import batched, islice

import numpy as np
import pytest

import shardio
from shardio import Dataset, Fields, Keys, Loader, Mix, ResumeError, SettingsError, Source
from shardio.dataset.stored_progress import decode_progress
from shardio.transforms import Windows


def write_samples(directory, numbers, **options):
    with shardio.Writer(directory, codec="wav", **options) as writer:
        for number in numbers:
            audio = np.zeros(10 + number * 37 % 90, np.int16)
            writer.write(f"{directory.name}{number}", audio, sample_rate=1000, score=number % 10)
    return str(directory)


def list_keys(name, numbers):
    return [f"{name}{number}" for number in numbers]


@pytest.fixture
def a(tmp_path):
    return write_samples(tmp_path / "a", range(100))


@pytest.fixture
def b(tmp_path):
    return write_samples(tmp_path / "b", range(60))


def create_loader(corpus, **settings):
    return Loader(Dataset(corpus, **{"batch_size": 5, "fields": Fields(metadata_only=True)} | settings), num_threads=1)


def create_mix(*entries, **options):
    return Mix([Source(corpus, weight=weight) for corpus, weight in entries], **options)


def read_keys(batches, step_count=None):
    return [key for batch in islice(batches, step_count) for key in batch["key"]]


def run_and_save(loader, step_count, has_progress=True):
    """A state without `progress` is what release 0.1 saved, as the golden states show."""
    keys = read_keys(loader.stream(), step_count)
    state = json.loads(json.dumps(loader.state_dict()))
    return keys, {key: value for key, value in state.items() if has_progress or key != "progress"}


def resume_loader(state, corpus, **settings):
    loader = create_loader(corpus, **settings)
    loader.load_state_dict(state, allow_changes=True)
    return loader


@pytest.mark.parametrize("has_progress", [True, False])
def test_appended_samples_and_new_filters_apply_to_the_current_epoch(a, b, tmp_path, has_progress):
    consumed, state = run_and_save(create_loader(a, max_duration=0.08, filters="score < 9"), 6, has_progress)
    write_samples(tmp_path / "a", range(100, 130), append=True)
    settings = {"filters": ["score < 9", "score != 3"], "world_size": 2, "batch_size": 4}
    loaders = [resume_loader(state, [a, b], rank=rank, **settings) for rank in range(2)]
    step_counts = {len(loader) - 6 for loader in loaders}
    batches = [list(loader) for loader in loaders]

    expected = read_keys(create_loader([a, b], filters=settings["filters"]))
    assert sorted(read_keys(batches[0] + batches[1])) == sorted(set(expected) - set(consumed))
    assert step_counts == set(map(len, batches))
    assert sorted(key for loader in loaders for key in read_keys(loader)) == sorted(expected)


def test_new_samples_are_spread_over_the_rest_of_the_pass(a, tmp_path):
    _, state = run_and_save(create_loader(a, shuffle_buffer_size=5), 14)
    write_samples(tmp_path / "a", range(100, 160), append=True)
    keys = read_keys(resume_loader(state, a, shuffle_buffer_size=5))
    for third in batched(keys, 30, strict=True):
        assert {int(key[1:]) < 100 for key in third} == {False, True}


def test_source_with_weight_zero_keeps_its_position_across_epochs(a, b):
    consumed, state = run_and_save(create_loader(create_mix((a, 1), (b, 1), epoch_size=80)), 5)
    keys, state = run_and_save(resume_loader(state, create_mix((a, 1), (b, 0))), 50)
    assert {key[0] for key in keys} == {"a"}
    _, state = run_and_save(resume_loader(state, create_mix((a, 1), (b, 0))), 3)

    remaining = set(list_keys("b", range(60))) - set(consumed)
    loader = resume_loader(state, create_mix((a, 0), (b, 1)), batch_size=1, shuffle_buffer_size=1)
    assert set(read_keys(loader.stream(), len(remaining))) == remaining


def test_dataset_gains_and_loses_weights(a, b):
    keys, state = run_and_save(create_loader([a, b]), 7)
    later_keys, state = run_and_save(resume_loader(state, create_mix((b, 1), (a, 1), epoch_size=85)), 4)
    last_keys = read_keys(resume_loader(state, [a, b]))
    assert sorted(keys + later_keys + last_keys) == sorted(list_keys("a", range(100)) + list_keys("b", range(60)))


def test_removed_source_need_not_exist(a, b):
    consumed, state = run_and_save(create_loader([a, b]), 9)
    shutil.rmtree(a)
    assert sorted(read_keys(resume_loader(state, b))) == sorted(set(list_keys("b", range(60))) - set(consumed))


def test_sources_over_one_corpus_are_matched_by_their_settings(a, tmp_path):
    sources = [Source(a, tags={"task": task}) for task in ("transcribe", "translate")]
    loader = create_loader(Mix(sources))
    batches = list(islice(loader, 11))
    moved = shutil.move(a, tmp_path / "moved")
    sources = [Source(moved, tags=source.tags) for source in sources[::-1]]
    batches += resume_loader(loader.state_dict(), Mix(sources), filters="score > 0")
    samples = Counter(pair for batch in batches for pair in zip(batch["key"], batch["task"], strict=True))
    assert max(samples.values()) == 1
    assert sum(not key.endswith("0") for key, _ in samples) == 180


def test_windows_continue_after_an_append(a, tmp_path):
    settings = {"transforms": [Windows(0.03)], "fields": ["audio"]}
    consumed, state = run_and_save(create_loader(a, **settings), 12)
    write_samples(tmp_path / "a", range(100, 120), append=True)
    assert sorted(consumed + read_keys(resume_loader(state, a, **settings))) == sorted(
        read_keys(create_loader(a, **settings))
    )
    with pytest.raises(ResumeError, match="different windows"):
        resume_loader(state, a, transforms=[Windows(0.04)], fields=["audio"])


def test_changes_are_listed_in_words(a, b, tmp_path, caplog):
    sources = [Source(a, name="english", weight=1), Source(b, name="german", weight=1)]
    _, state = run_and_save(create_loader(Mix(sources)), 3)
    write_samples(tmp_path / "a", range(100, 107), append=True)
    french = Source(write_samples(tmp_path / "c", range(9)), name="french", weight=1, filters="score < 5")
    loader = create_loader(Mix([french, Source(a, name="english", weight=3, filters="score > 0")], temperature=0.5))
    expected_changes = [
        "temperature changed from 1 to 0.5",
        "the epoch size changed from 160 to 101",
        "'french' was added, with 5 samples",
        "'english' has 7 appended samples",
        "'english' had weight=1 and now has weight=3",
        "'english' had the filters [] and now has [score > 0], which select 96 samples instead of 100",
        "'german' was removed",
    ]
    with pytest.raises(ResumeError, match="allow_changes=True") as error:
        loader.load_state_dict(state)
    assert "; ".join(expected_changes) in str(error.value)
    assert loader.load_state_dict(state, allow_changes=True) == expected_changes
    assert "; ".join(expected_changes) in caplog.text
    assert loader.load_state_dict(loader.state_dict()) == []


def test_overwritten_source_is_restarted_only_on_request(a, b, tmp_path):
    consumed, state = run_and_save(create_loader([a, b]), 9)
    write_samples(tmp_path / "b", range(20, 70), overwrite=True)
    loader = create_loader([a, b])
    with pytest.raises(ResumeError, match="overwritten") as error:
        loader.load_state_dict(state, allow_changes=True)
    assert f"restart_sources=[{b!r}]" in str(error.value)
    with pytest.raises(SettingsError, match="no source has the name or location 'x'"):
        loader.load_state_dict(state, allow_changes=True, restart_sources="x")

    assert f"{b!r} starts a new pass" in loader.load_state_dict(state, allow_changes=True, restart_sources=[a, b])
    expected = [*set(list_keys("a", range(100))) - set(consumed), *list_keys("b", range(20, 70))]
    assert sorted(read_keys(loader)) == sorted(expected)


def test_another_seed_cannot_be_continued(a):
    _, state = run_and_save(create_loader(Source(a, name="english")), 3)
    loader = create_loader(Source(a, name="english"), seed=1)
    with pytest.raises(ResumeError, match=r"'english': seed=0 is now seed=1.*restart_sources=\['english'\]"):
        loader.load_state_dict(state, allow_changes=True)
    loader.load_state_dict(state, allow_changes=True, restart_sources=True)
    assert len(set(read_keys(loader))) == 100


def test_expired_annotations_are_an_error_only_where_they_are_needed(a):
    settings = {"filters": "score < 8", "shuffle_buffer_size": 10}
    consumed, state = run_and_save(create_loader(a, **settings), 9)
    shardio.annotate(a, dict.fromkeys(list_keys("a", range(0, 100, 4)), {"score": 9}))  # noqa: RUF024
    later_keys, later_state = run_and_save(resume_loader(state, a, **settings), 1)
    shardio.annotate(a, keep_days=0)

    with pytest.raises(ResumeError, match="earlier filters selected cannot be recomputed"):
        resume_loader(state, a, **settings)
    loader = create_loader(a, **settings)
    loader.load_state_dict(later_state)
    assert sorted(later_keys + read_keys(loader)) == sorted(
        set(read_keys(create_loader(a, **settings))) - set(consumed)
    )


def test_filter_that_is_too_large_to_store_must_be_kept(a, monkeypatch):
    monkeypatch.setattr("shardio.dataset.selections.MAX_STORED_RUNS", 3)
    large_filter = Keys(list_keys("a", range(0, 100, 2)))
    consumed, state = run_and_save(create_loader(a, filters=large_filter), 4)
    loader = resume_loader(state, a, filters=[large_filter, Keys(list_keys("a", range(10)), exclude=True)])
    assert sorted(read_keys(loader)) == sorted(set(list_keys("a", range(10, 100, 2))) - set(consumed))
    with pytest.raises(ResumeError, match="cannot be recomputed"):
        resume_loader(state, a)


def test_function_can_be_added_beside_a_large_one_of_the_same_name(a, monkeypatch):
    monkeypatch.setattr("shardio.dataset.selections.MAX_STORED_RUNS", 3)
    filters = [lambda sample: sample["score"] != 1, lambda sample: sample["score"] != 2]
    consumed, state = run_and_save(create_loader(a, filters=[filters[1], "score < 5"]), 4)
    expected = set(read_keys(create_loader(a, filters=filters))) - set(consumed)
    assert sorted(read_keys(resume_loader(state, a, filters=filters))) == sorted(expected)


def test_state_has_neither_the_arguments_nor_the_address_of_a_filter(a):
    class TokenFilter:
        def __call__(self, sample, token=None):
            return True

    state = create_loader(a, filters=[partial(TokenFilter(), token="secret")]).state_dict()
    assert decode_progress(state["progress"]).corpora[0].description.selection.other_filters == ("TokenFilter",)


def test_stream_continues_if_drop_last_empties_the_epoch_of_a_change(a):
    _, state = run_and_save(create_loader(create_mix((a, 1), epoch_size=99), batch_size=33), 3)
    loader = resume_loader(state, a, world_size=4, rank=0, drop_last=True)
    assert len(loader) == 0
    assert len(read_keys(loader.stream(), 3)) == 15


def test_location_with_a_trailing_slash_is_the_same_source(a, b, tmp_path):
    _, state = run_and_save(create_loader(create_mix((a, 1), (b, 1))), 4)
    changes = create_loader(create_mix((a, 1), (f"{b}/", 0))).load_state_dict(state, allow_changes=True)
    assert f"{b!r} has weight 0, and keeps its position" in changes

    shutil.rmtree(b)
    write_samples(tmp_path / "b", range(1, 60))
    with pytest.raises(ResumeError, match="overwritten"):
        resume_loader(state, create_mix((a, 1), (f"{b}/", 1)))


def test_released_state_of_a_mix(a, b, tmp_path):
    settings = {"batch_size": 1, "shuffle_buffer_size": 1}
    consumed, state = run_and_save(create_loader(create_mix((a, 1), (b, 1), epoch_size=20), **settings), 47, False)
    write_samples(tmp_path / "b", range(60, 65), append=True)
    reweighted = create_mix((a, 0), (b, 1))
    with pytest.raises(ResumeError, match=r"release 0\.1.*original settings"):
        resume_loader(state, reweighted, **settings)

    converted = resume_loader(state, create_mix((a, 1), (b, 1), epoch_size=20), **settings).state_dict()
    remaining = set(list_keys("b", range(65))) - set(consumed)
    assert set(read_keys(resume_loader(converted, reweighted, **settings).stream(), len(remaining))) == remaining


def test_history_is_dropped_when_its_pass_has_ended(a, b):
    state = None
    for max_score in range(9, 1, -1):
        loader = create_loader(
            create_mix((a, max_score), (b, 1)), filters=f"score != {max_score}", shuffle_buffer_size=5
        )
        if state:
            loader.load_state_dict(state, allow_changes=True)
        _, state = run_and_save(loader, 2)
    _, later_state = run_and_save(loader, 4 * len(loader))
    assert "score != 8" in str(decode_progress(state["progress"]))
    assert "score != 8" not in str(decode_progress(later_state["progress"]))


def test_earlier_epochs_are_those_of_the_new_dataset(a, b):
    _, state = run_and_save(create_loader(a), 25)
    loader = resume_loader(state, [a, b])
    assert loader.count_remaining_steps(3) == 27 + 32
    loader.set_epoch(0)
    assert read_keys(loader) == read_keys(create_loader([a, b]))


def test_corrupt_progress_is_rejected(a, b):
    _, state = run_and_save(create_loader(a), 3)
    for progress in (state["progress"][:-8], state["progress"][:40] + "AAAA" + state["progress"][44:], 5):
        with pytest.raises(ResumeError, match="corrupt"):
            resume_loader(state | {"progress": progress}, b)


def test_source_filters_and_statistics(a, b):
    mix = Mix(
        [Source(a, name="english", filters=["score < 5", lambda sample: sample["score"]]), Source(b, repetitions=2)]
    )
    loader = Loader(Dataset(mix, batch_size=20, filters="score != 1"), num_workers=1)
    keys = read_keys(loader)
    assert Counter(key[0] for key in keys) == {"a": 30, "b": 108}
    assert [stats[:2] for stats in loader.dataset.removed] == [
        ("score != 1", 16),
        ("score < 5 in english", 50),
        ("<lambda> in english", 10),
    ]
    stats = loader.stats
    assert {name: (source.samples, source.passes) for name, source in stats.sources.items()} == {
        "english": (30, 1),
        b: (108, 2),
    }
    assert 3600 * sum(source.hours for source in stats.sources.values()) == pytest.approx(stats.audio_seconds)
    assert (stats - stats).sources[b] == (0, 0, 0)
    with pytest.raises(SettingsError, match="english: filter 'wer < 1': no sample has the field 'wer'"):
        create_loader(Mix([Source(a, name="english", filters="wer < 1"), b]))


def test_source_names_are_unique(a, b):
    with pytest.raises(SettingsError, match="2 sources have name='x'"):
        create_loader(Mix([Source(a, name="x"), Mix([Source(b, name="x")])]))
