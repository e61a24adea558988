"""The `progress` of a saved state: JSON that is compressed with Zstandard and encoded in Base64.

Records are stored as lists, in the order of their fields. That order is part of the format.
"""

import json
from base64 import b64decode, b64encode
from compression import zstd
from typing import Any, NamedTuple

import numpy as np

from shardio.dataset.progress import (
    CorpusDescription,
    CorpusProgress,
    Origin,
    SavedCorpus,
    Visit,
    advance_origin,
    measure_progress,
)
from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.selections import Selection
from shardio.sampling.passes import BlockOrder
from shardio.sampling.resumption import RunPosition
from shardio.sampling.sampler import SamplerState

_MAX_JSON_BYTES = 2**30
# The long window finds the key lists that successive selections share.
_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 7,
    zstd.CompressionParameter.window_log: 25,
    zstd.CompressionParameter.checksum_flag: 1,
}


class SavedProgress(NamedTuple):
    """The progress of a run.

    Attributes:
        position: The position at which it was saved.
        corpora: Each corpus of the dataset, with its progress at that position. Another dataset continues from there.
        mix_settings: The settings that apply to all sources, by name, as text.
        origin: If the run has changed its dataset, the point from which the same dataset reproduces its order.
    """

    position: RunPosition
    corpora: list[SavedCorpus]
    mix_settings: dict[str, str]
    origin: Origin | None


def record_progress(index: SampleIndex, state: SamplerState) -> SavedProgress:
    position, progresses = measure_progress(index, state)
    corpora = list(map(SavedCorpus, index.corpus_descriptions, progresses, strict=True))
    return SavedProgress(position, corpora, index.describe_mix(), advance_origin(index, state.epoch))


def encode_progress(saved: SavedProgress) -> str:
    origin = saved.origin
    document: dict[str, Any] = {
        "position": saved.position,
        "mix": saved.mix_settings,
        "corpora": list(map(_encode_corpus, saved.corpora)),
    }
    if origin:
        # Each entry is beside the later progress of its corpus, which repeats most of it.
        for entry, progress in zip(document["corpora"], origin.corpora, strict=True):
            entry.append(_encode_corpus_progress(progress))
        document["origin"] = {
            "position": origin.position,
            "changes": origin.change_count,
            "sources": origin.source_positions,
            "paused": list(map(_encode_corpus, origin.paused_corpora)),
        }
    data = json.dumps(document, separators=(",", ":"), check_circular=False).encode()
    return b64encode(zstd.compress(data, options=_COMPRESSION_OPTIONS)).decode()


def decode_progress(text: str) -> SavedProgress:
    """Raise `ValueError` if `text` does not match its checksum."""
    decompressor = zstd.ZstdDecompressor()
    try:
        data = decompressor.decompress(b64decode(text), _MAX_JSON_BYTES)
    except zstd.ZstdError as error:
        raise ValueError(f"its progress cannot be decompressed: {error}") from None
    if not decompressor.eof:
        raise ValueError("its progress is truncated")
    document = json.loads(data)
    origin = None
    if saved_origin := document.get("origin"):
        origin = Origin(
            position=RunPosition(*saved_origin["position"]),
            change_count=saved_origin["changes"],
            corpora=[_decode_corpus_progress(*entry[2]) for entry in document["corpora"]],
            source_positions=saved_origin["sources"],
            paused_corpora=list(map(_decode_corpus, saved_origin["paused"])),
        )
    corpora = list(map(_decode_corpus, document["corpora"]))
    return SavedProgress(RunPosition(*document["position"]), corpora, document["mix"], origin)


def _encode_corpus(corpus: SavedCorpus) -> list[Any]:
    return [corpus.description, _encode_corpus_progress(corpus.progress)]


def _decode_corpus(entry: list[Any]) -> SavedCorpus:
    *values, selection = entry[0]
    description = CorpusDescription._make([*values, _decode_selection(selection)])
    return SavedCorpus(description, _decode_corpus_progress(*entry[1]))


def _encode_corpus_progress(progress: CorpusProgress) -> list[Any]:
    """The differences between pending ids are one digit each. A 0 stands for the next of those outside 1 to 9."""
    differences = np.diff(progress.pending_ids, prepend=np.uint64(0))
    digits = np.where(differences <= 9, differences, 0).astype(np.uint8)
    return [
        progress.pass_index,
        progress.visits,
        (digits + ord("0")).tobytes().decode(),
        differences[digits == 0].tolist(),
    ]


def _decode_corpus_progress(
    pass_index: int, visits: list[Any], digits: str, other_differences: list[int]
) -> CorpusProgress:
    decoded_visits = tuple(
        Visit(BlockOrder(*order), block_count, _decode_selection(selection), subset_checksum)
        for order, block_count, selection, subset_checksum in visits
    )
    differences = (np.frombuffer(digits.encode(), np.uint8) - ord("0")).astype(np.uint64)
    differences[differences == 0] = other_differences
    return CorpusProgress(pass_index, decoded_visits, differences.cumsum(dtype=np.uint64))


def _decode_selection(values: list[Any]) -> Selection:
    sample_count, checksum, bounds, conditions, version, other_filters, other_runs = values
    return Selection(
        sample_count,
        checksum,
        tuple(bounds),
        tuple(conditions),
        version and tuple(version),
        tuple(other_filters),
        other_runs,
    )
