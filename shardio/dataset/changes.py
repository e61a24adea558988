"""Match the corpora of a saved run with those of another dataset, and describe the differences in words."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache

from shardio.dataset.progress import CorpusDescription, SavedCorpus
from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.stored_progress import SavedProgress
from shardio.storage.ranges import compute_checksum

# Several sources can read one corpus. They are paired by the first of these that is equal, and otherwise in order.
_TIE_BREAKERS: list[Callable[[CorpusDescription], Hashable]] = [
    lambda corpus: corpus.source_name or object(),
    lambda corpus: (corpus.overrides_checksum, corpus.source_filters, corpus.location),
    lambda corpus: (corpus.overrides_checksum, corpus.source_filters),
    lambda corpus: corpus.overrides_checksum,
    lambda corpus: corpus.source_filters,
    lambda corpus: corpus.location,
    lambda corpus: None,
]


class CorpusMatching:
    """Pairs each corpus of `index` with the saved corpus that it equals or extends.

    Attributes:
        matches: The saved corpus of each corpus index that has one.
        overwritten: The same, for a corpus that has the name or location of a saved one, but other samples.
        paused_corpora: The saved corpora of the sources that now have weight 0.
    """

    def __init__(self, index: SampleIndex, saved: SavedProgress) -> None:
        self._index = index
        self._saved = saved
        self._corpora = index.corpus_descriptions
        self._saved_corpora = [*saved.corpora, *(saved.origin.paused_corpora if saved.origin else ())]
        self._unmatched = dict(enumerate(self._saved_corpora))
        self._saved_indices: dict[int, int] = {}
        self._compute_prefix_id = cache(self._compute_uncached_prefix_id)
        self._normalize_location = cache(os.path.abspath)  # It also makes the spellings of a URL comparable.
        for get_key in _TIE_BREAKERS:
            self._match_corpora(get_key)
        self.matches = {index: self._saved_corpora[saved] for index, saved in sorted(self._saved_indices.items())}
        self.overwritten = self._find_overwritten_corpora()

        paused_sources = [source for source in index.config.mix.iterate_all_sources() if source.weight == 0]
        paused_names = {source.name for source in paused_sources if source.name}
        paused_locations = {
            self._normalize_location(location) for source in paused_sources for location in source.list_locations()
        }
        self._paused = {
            saved_index: corpus
            for saved_index, corpus in self._unmatched.items()
            if corpus.description.source_name in paused_names
            or self._normalize_location(corpus.description.location) in paused_locations
        }
        self.paused_corpora = list(self._paused.values())

    def describe_changes(self) -> list[str]:
        """Return a sentence for each difference in the corpora, their filters and their weights."""
        changes = [
            f"{name} changed from {self._saved.mix_settings.get(name, 'the default')} to {value}"
            for name, value in self._index.describe_mix().items()
            if self._saved.mix_settings.get(name) != value
        ]
        for corpus_index, corpus in enumerate(self._corpora):
            if corpus_index in self.overwritten:
                changes.append(f"{corpus.label} was overwritten, or had samples deleted")
            elif corpus_index not in self.matches:
                changes.append(f"{corpus.label} was added, with {corpus.selected_count:,} samples")
            elif self._saved_indices[corpus_index] >= len(self._saved.corpora):
                changes.append(f"{corpus.label} had weight 0, and continues its pass")
            else:
                changes += _compare_corpora(self.matches[corpus_index].description, corpus)
        for saved_index, (description, _) in self._unmatched.items():
            if saved_index not in self._paused:
                changes.append(f"{description.label} was removed")
            elif saved_index < len(self._saved.corpora):
                changes.append(f"{description.label} has weight 0, and keeps its position")
        saved_order = [saved for _, saved in sorted(self._saved_indices.items()) if saved < len(self._saved.corpora)]
        if saved_order != sorted(saved_order):
            changes.append("the sources were reordered")
        return list(dict.fromkeys(changes))  # The corpora of a named source share a label.

    def _match_corpora(self, get_key: Callable[[CorpusDescription], Hashable]) -> None:
        saved_indices: defaultdict[Hashable, dict[int, dict[str, list[int]]]] = defaultdict(dict)
        for saved_index, (saved, _) in self._unmatched.items():
            indices_by_id = saved_indices[get_key(saved)].setdefault(saved.shard_count, {})
            indices_by_id.setdefault(saved.corpus_id, []).append(saved_index)
        for corpus_index, corpus in enumerate(self._corpora):
            indices_by_shard_count = {} if corpus_index in self._saved_indices else saved_indices[get_key(corpus)]
            for shard_count in sorted(indices_by_shard_count, reverse=True):
                if candidates := indices_by_shard_count[shard_count].get(
                    self._compute_prefix_id(corpus_index, shard_count)
                ):
                    self._saved_indices[corpus_index] = candidates.pop(0)
                    del self._unmatched[self._saved_indices[corpus_index]]
                    break

    def _compute_uncached_prefix_id(self, corpus_index: int, shard_count: int) -> str:
        """Return the id that a corpus had with its first `shard_count` shards. Only an append needs its tables."""
        corpus = self._index.corpus.corpora[corpus_index]
        if shard_count >= corpus.manifest.shard_count:
            return corpus.manifest.id
        return compute_checksum(corpus.shards["xxh3"][:shard_count].tobytes())

    def _find_overwritten_corpora(self) -> dict[int, SavedCorpus]:
        continued_names = {self._corpora[corpus_index].source_name for corpus_index in self.matches}
        overwritten = {}
        for corpus_index in sorted(set(range(len(self._corpora))) - self.matches.keys()):
            corpus = self._corpora[corpus_index]
            name = corpus.source_name if corpus.source_name not in continued_names else None
            location = self._normalize_location(corpus.location)
            for saved_index, (saved, _) in self._unmatched.items():
                if self._normalize_location(saved.location) == location or (name and saved.source_name == name):
                    overwritten[corpus_index] = self._unmatched.pop(saved_index)
                    break
        return overwritten


def _compare_corpora(saved: CorpusDescription, corpus: CorpusDescription) -> Iterator[str]:
    if appended_count := corpus.row_count - saved.row_count:
        yield f"{corpus.label} has {appended_count:,} appended samples"
    if saved.weight != corpus.weight:
        yield f"{corpus.label} had {saved.weight} and now has {corpus.weight}"
    saved_filters = saved.selection.format_filters()
    filters = corpus.selection.format_filters()
    counts = f"{corpus.selected_count:,} samples instead of {saved.selected_count:,}"
    if saved_filters != filters:
        yield f"{corpus.label} had the filters {saved_filters} and now has {filters}, which select {counts}"
    elif not appended_count and saved.selection.checksum != corpus.selection.checksum:
        cause = "new annotations" if saved.selection.version != corpus.selection.version else "changed filters"
        yield f"{corpus.label} has {cause}, so {filters} select a different set: {counts}"
