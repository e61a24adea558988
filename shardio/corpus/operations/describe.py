"""The report of `shardio info`. It is computed from the manifest and the length tables, without reading any row."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.format.messages import select_clip_names

_MAX_BIN_COUNT = 20
_MIN_BIN_SECONDS = 1e-6
_MIN_BIN_FRAMES = 1


def describe_corpus(index: ConcatIndex) -> dict[str, Any]:
    """Return the report that `shardio info --json` prints.

    `media` has the statistics of each media field. Those of the main field are also at the top level. The clips of
    conversations are described together, as `clip.*`.
    """
    main_field = index.select_main_field(list(index.media))
    clip_names = [name for name in select_clip_names(index.media) if index.is_audio(name)]
    names = sorted((name for name in index.media if name not in clip_names), key=lambda name: name != main_field)
    media_reports = {name: _describe_media(index, [name]) for name in names}
    if clip_names:
        clip_report = _describe_media(index, clip_names)
        sample_count = sum(index.media[clip_names[0]]["formats"].values())
        media_reports["clip.*"] = clip_report | {"samples": sample_count, "clips": clip_report["samples"]}
        main_field = "clip.*" if main_field in clip_names else main_field
    main_report = media_reports[main_field] if main_field else {}
    return {
        **main_report,
        "id": index.id,
        "revision": index.revision,
        "samples": index.sample_count,
        "shards": index.shard_count,
        "bytes": index.size_bytes,
        **({"sidecar_bytes": index.sidecar_size_bytes} if index.sidecar_size_bytes else {}),
        "fields": index.fields,
        "media": media_reports,
    }


def _describe_media(index: ConcatIndex, names: list[str]) -> dict[str, Any]:
    """Return the statistics of the media fields `names`. Lengths are in seconds for audio, and in frames for arrays."""
    counters: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        for key, values in index.media[name].items():
            counters[key].update(values)
    counts = {key: dict(counter) for key, counter in counters.items()}
    format_counts = counts.pop("formats")
    sample_count = sum(format_counts.values())
    lengths = _LengthColumn(index, names, list(counts.get("sample_rates", ["1"])))
    stats = _compute_length_stats(lengths, sample_count)
    length_report = {"min": stats.minimum, "mean": stats.total / sample_count, "max": stats.maximum}

    report: dict[str, Any] = {"samples": sample_count}
    if index.is_audio(names[0]):
        report |= {"hours": stats.total / 3600, "codecs": format_counts, "duration": length_report}
        min_bin_width = _MIN_BIN_SECONDS
    else:
        report["frames"] = length_report
        counts["dtypes"] = {str(np.dtype(code)): count for code, count in counts["dtypes"].items()}
        min_bin_width = _MIN_BIN_FRAMES
    report |= counts
    bin_edges = _compute_bin_edges(stats.maximum, min_bin_width)
    report["histogram"] = _compute_histogram(lengths, bin_edges, sample_count)
    return report


class _LengthColumn:
    """The lengths of some media fields. A sample that lacks a field has length 0.

    With a single sample rate, the values are the stored frame counts, which is several times faster than dividing each
    by the rate. With several rates, they are seconds.

    Attributes:
        scale: The divisor that converts a value to the unit of the report.
    """

    def __init__(self, index: ConcatIndex, names: list[str], sample_rates: list[str]) -> None:
        self._index = index
        self._names = names
        self._is_in_frames = len(sample_rates) == 1
        self.scale = int(sample_rates[0]) if self._is_in_frames else 1

    def iterate_chunks(self) -> Iterator[NDArray[Any]]:
        """Yield the values, one chunk of rows at a time."""
        for name in self._names:
            if self._is_in_frames:
                frame_counts = self._index.read_frame_counts(name)
                yield from (frame_counts[chunk] for chunk in self._index.iterate_chunks())
            else:
                yield from (durations for _, durations in self._index.iterate_durations(name))

    def to_threshold(self, length: float) -> float:
        """Return the smallest value that is at least `length`, which is in the unit of the report."""
        return math.ceil(round(length * self.scale, 6)) if self._is_in_frames else length


class _LengthStats(NamedTuple):
    minimum: float
    maximum: float
    total: float


def _compute_length_stats(lengths: _LengthColumn, sample_count: int) -> _LengthStats:
    """Return the statistics of the `sample_count` samples that have the media field."""
    minima = []
    maxima = []
    sums = []
    nonzero_count = 0
    for chunk in lengths.iterate_chunks():
        nonzero = chunk if chunk.min() else chunk[chunk > 0]
        if len(nonzero):
            minima.append(nonzero.min().item())
            maxima.append(nonzero.max().item())
            sums.append(nonzero.sum())
            nonzero_count += len(nonzero)
    # An empty array has length 0, like a missing one. Only the count distinguishes them.
    has_empty_array = nonzero_count != sample_count
    return _LengthStats(
        minimum=0 if has_empty_array else min(minima) / lengths.scale,
        maximum=max(maxima, default=0) / lengths.scale,
        total=math.fsum(sums) / lengths.scale,
    )


def _compute_bin_edges(max_length: float, min_width: float) -> list[float]:
    """Return equally spaced edges from 0 to beyond `max_length`."""
    width = _round_up_bin_width(max(max_length / _MAX_BIN_COUNT, min_width))
    bin_count = math.floor(round(max_length / width, 9)) + 1
    return [round(edge_index * width, 9) for edge_index in range(bin_count + 1)]


def _round_up_bin_width(width: float) -> float:
    """Round `width` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(width))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= width)


def _compute_histogram(lengths: _LengthColumn, edges: list[float], sample_count: int) -> list[dict[str, float]]:
    """Count the samples that reach each inner edge. The difference between adjacent counts is a bin's height."""
    thresholds = [lengths.to_threshold(edge) for edge in edges[1:-1]]
    cumulative_counts = np.zeros(len(thresholds), np.int64)
    for chunk in lengths.iterate_chunks():
        cumulative_counts += np.array([np.count_nonzero(chunk >= threshold) for threshold in thresholds], np.int64)
    bin_counts = -np.diff([sample_count, *cumulative_counts, 0])
    return [
        {"from": start, "to": end, "samples": count}
        for start, end, count in zip(edges[:-1], edges[1:], bin_counts.tolist(), strict=True)
    ]
