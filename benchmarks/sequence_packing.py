"""Sequence packing on real lengths: fill, attention balance, planning time, startup at scale, and throughput."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import corpora, loaders, scale
from benchmarks.harness import (
    BATCH_SECONDS,
    SAMPLE_RATE,
    SHUFFLE_BUFFER_SIZE,
    Metrics,
    compare_jobs,
    measure_epoch,
    print_table,
)
from shardio import Dataset, Tokens
from shardio.sampling.constraints import TOKEN_COUNT_KEY, BatchConstraints, LengthBudget, TokenRate
from shardio.sampling.sampler import BatchSampler, SamplerState
from shardio.sampling.shuffle import BlockShuffle

WORLD_SIZE = 8
BUDGETS = (2048, 8192)
SECONDS_PER_TOKEN = 0.08
CHARACTERS_PER_TOKEN = 4
FLAC_BYTES_PER_TOKEN = 1100
FLAC_COPY_COUNT = 4


def main(round_count: int) -> None:
    header = [f"{WORLD_SIZE} ranks", "steps", "fewest possible", "fill", "slowest rank's attention cost"]
    print_table(header, measure_quality())
    print_table(["planning", "shardio", "TRL", "binpacking", "ratio to the fastest"], _compare_planning(round_count))

    index = scale.build_synthetic_index()
    metrics = compare_jobs({"first": partial(measure_first_step, index)}, round_count, [index])["first"]
    row = ["100 million samples, 1,024 ranks", f"{metrics['seconds']:.2f} s", f"{metrics['memory']:.0f} MB"]
    print_table(["first step", "time", "private memory"], [row])
    print_table(["FLAC", "audio seconds per second", "of unpacked"], _compare_throughput(round_count))


def load_sequence_lengths() -> dict[str, np.ndarray]:
    """Return audio plus text tokens. The lists without transcripts get the text rates of test-clean's."""
    lines = (corpora.DURATIONS_DIRECTORY / "librispeech_test_clean.tsv").read_text().splitlines()[1:]
    rows = [line.split("\t") for line in lines]
    test_durations = np.array([float(row[2]) for row in rows])
    text_rates = np.array([len(row[3]) for row in rows]) / CHARACTERS_PER_TOKEN / test_durations
    durations_by_name = {
        "test-clean": test_durations,
        "train-clean-100": corpora.load_durations("long"),
        "AMI": corpora.load_durations("short"),
    }
    lengths = {}
    for name, durations in durations_by_name.items():
        text_counts = np.ceil(durations * np.resize(text_rates, len(durations)))
        lengths[name] = (np.ceil(durations / SECONDS_PER_TOKEN) + text_counts).astype(np.int64)
    return lengths


def pack_with_shardio(lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Return the sample ids of each pack of an epoch, by step and then by rank."""
    constraints = BatchConstraints(
        world_size=WORLD_SIZE,
        bucket_fields=("tokens",),
        budgets=(LengthBudget(TOKEN_COUNT_KEY, budget),),
        token_rates=(TokenRate("tokens", 1, 1),),
        packed_fields=(TOKEN_COUNT_KEY,),
    )
    shuffle = BlockShuffle(len(lengths), None, seed=0, shuffle=True)
    block_size = shuffle.choose_block_size(int(lengths.sum()) * FLAC_BYTES_PER_TOKEN, SHUFFLE_BUFFER_SIZE, WORLD_SIZE)
    sampler = BatchSampler(
        shuffle, lambda _, ids: {"tokens": lengths[ids]}, SHUFFLE_BUFFER_SIZE, block_size, constraints
    )
    packs = []
    for buffer, _ in sampler.iterate_buffers(SamplerState(0)):
        packs += [buffer.get_batch(step, rank)[0] for step in range(buffer.step_count) for rank in range(WORLD_SIZE)]
    return packs


def measure_quality() -> Iterator[list[object]]:
    """Samples that exceed the budget are dropped, as with `drop_outliers`."""
    for name, all_lengths in load_sequence_lengths().items():
        for budget in BUDGETS:
            lengths = all_lengths[all_lengths <= budget]
            packs = pack_with_shardio(lengths, budget)
            costs = np.array([(lengths[pack] ** 2).sum() for pack in packs]).reshape(-1, WORLD_SIZE)
            fewest_steps = -(-lengths.sum() // (WORLD_SIZE * budget))
            fill = lengths.sum() / (len(packs) * budget)
            imbalance = costs.max(axis=1).sum() / costs.mean(axis=1).sum()
            yield [f"{name}, {budget:,} tokens", len(costs), fewest_steps, f"{fill:.2%}", f"{imbalance:.3f}"]


def measure_planning(packer_name: str, lengths: np.ndarray, budget: int) -> Metrics:
    """Time packing `lengths`. Imports and the construction of a peer's input are not timed."""
    if packer_name == "TRL":
        import datasets
        import pyarrow as pa
        from trl.data_utils import pack_dataset

        datasets.disable_progress_bars()
        # TRL packs token lists, not lengths. One byte per token minimizes what it copies.
        token_lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.zeros(lengths.sum(), np.int8))
        pack = partial(pack_dataset, datasets.Dataset(pa.table({"input_ids": token_lists})), budget, "bfd")
    elif packer_name == "binpacking":
        import binpacking

        pack = partial(binpacking.to_constant_volume, lengths.tolist(), budget)
    else:
        pack = partial(pack_with_shardio, lengths, budget)
    start_time = time.perf_counter()
    pack()
    return {"seconds": time.perf_counter() - start_time}


def measure_first_step(corpus: Path) -> Metrics:
    start_time = time.perf_counter()
    tokens = Tokens(batch_tokens=max(BUDGETS), packed=True, token_equivalent_duration=SECONDS_PER_TOKEN)
    sampler = Dataset(corpus, tokens=tokens).index.create_sampler(scale.WORLD_SIZE)
    next(sampler.iterate_batches(sampler.build_cursor(SamplerState(0)), scale.RANK))
    return {"seconds": time.perf_counter() - start_time}


def _compare_planning(round_count: int) -> Iterator[list[str]]:
    lengths = load_sequence_lengths()["train-clean-100"]
    for budget in BUDGETS:
        jobs = {name: partial(measure_planning, name, lengths, budget) for name in ("shardio", "TRL", "binpacking")}
        times = [metrics["seconds"] for metrics in compare_jobs(jobs, round_count).values()]
        cells = [f"{1000 * seconds:,.0f} ms" for seconds in times]
        yield [f"train-clean-100, {budget:,} tokens", *cells, f"{min(times[1:]) / times[0]:.1f}x"]


def _compare_throughput(round_count: int) -> Iterator[list[str]]:
    corpus = corpora.build_shardio_corpus("long", "flac", FLAC_COPY_COUNT)
    options = {"batch_tokens": round(BATCH_SECONDS / SECONDS_PER_TOKEN), "token_equivalent_duration": SECONDS_PER_TOKEN}
    tokens_by_name = {
        "unpacked": Tokens(**options),
        "packed": Tokens(packed=True, **options),
        "packed, flat audio": Tokens(packed=True, flat_audio=True, **options),
    }
    measure = partial(measure_epoch, loaders.create_thread_loader, corpus, batch_duration=None, sample_rate=SAMPLE_RATE)
    results = compare_jobs(
        {name: partial(measure, tokens=t) for name, t in tokens_by_name.items()}, round_count, [corpus]
    )
    for name, metrics in results.items():
        yield [name, f"{metrics['speed']:,.0f}", f"{metrics['speed'] / results['unpacked']['speed']:.0%}"]
