"""Save a loader's position, and resume from it on the same dataset or on a changed one."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NoReturn

from shardio.dataset.changes import CorpusMatching
from shardio.dataset.continuation import UnknownSelectionError, continue_from_origin
from shardio.dataset.inferred_progress import infer_progress
from shardio.dataset.progress import CorpusDescription, CorpusProgress, Origin
from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.selections import MAX_STORED_RUNS
from shardio.dataset.state import (
    State,
    list_setting_changes,
    parse_state,
    serialize_state,
    translate_state_errors,
    validate_position,
)
from shardio.dataset.stored_progress import SavedProgress, decode_progress, encode_progress, record_progress
from shardio.errors import ResumeError, SettingsError
from shardio.sampling.sampler import SamplerState
from shardio.validation import format_suggestion

_MAX_LISTED_ITEMS = 10
# `CorpusMatching` describes these settings for each source.
_DETAILED_SETTINGS = ("corpus", "filters", "mix", "min_duration", "max_duration")
_UNKNOWN_SELECTION = (
    "the samples that its earlier filters selected cannot be recomputed. That requires the earlier annotations, which "
    f"`annotate` keeps for keep_days, and any function or key list whose result has over {MAX_STORED_RUNS:,} runs"
)


class ResumePoint(NamedTuple):
    sample_index: SampleIndex
    """The dataset's index, with the order in which the run continues."""
    state: SamplerState
    changes: list[str]


def save_state(index: SampleIndex, sampler_state: SamplerState) -> State:
    """Return a state from which any dataset can continue."""
    return serialize_state(index, sampler_state, encode_progress(record_progress(index, sampler_state)))


def load_state(
    index: SampleIndex,
    state: Mapping[str, Any],
    allow_changes: bool = False,
    restart_sources: bool | Collection[str] = (),
) -> ResumePoint:
    """Return where `state` continues on `index`. `Loader.load_state_dict` documents the arguments and errors."""
    with translate_state_errors():
        sampler_state = parse_state(state)
        setting_changes = list_setting_changes(index, state["dataset"], sampler_state)
        has_origin = state["version"] > 1
        saved = decode_progress(state["progress"]) if "progress" in state and (setting_changes or has_origin) else None
    if not setting_changes:
        try:
            continued_index = continue_from_origin(index, saved.origin) if saved and saved.origin else index
        except UnknownSelectionError:
            setting_changes = {"history": "the filters from before an earlier change cannot be recomputed"}
        else:
            with translate_state_errors():
                validate_position(continued_index, sampler_state)
            return ResumePoint(continued_index, sampler_state, [])

    changes = list(setting_changes.values())
    if saved:
        matching = CorpusMatching(index, saved)
        other_changes = [text for key, text in setting_changes.items() if key not in _DETAILED_SETTINGS]
        changes = [*other_changes, *matching.describe_changes()] or changes
    if not allow_changes:
        raise ResumeError(
            f"the state was saved with a different dataset: {format_items(changes)}. To continue with these changes, "
            "pass allow_changes=True to shardio.Loader or to its load_state_dict"
        )
    if not saved:
        saved = infer_progress(index, state["dataset"], sampler_state) or _raise_missing_progress(changes)
        matching = CorpusMatching(index, saved)
    continuation = _Continuation(index, saved, matching, restart_sources)
    continued_index = continuation.build_index(setting_changes)
    position = SamplerState(saved.position.epoch, saved.position.step)
    return ResumePoint(continued_index, position, changes + continuation.restarts)


def format_items(items: list[str], separator: str = "; ") -> str:
    """Return the first few of `items`, and the count of the others."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return separator.join(items[:_MAX_LISTED_ITEMS] + [f"and {omitted_count:,} more"] * (omitted_count > 0))


class _Continuation:
    """Continues the pass of each corpus, and restarts those that cannot be continued if the user has allowed that.

    Attributes:
        restarts: A sentence for each restarted corpus.
    """

    def __init__(
        self,
        index: SampleIndex,
        saved: SavedProgress,
        matching: CorpusMatching,
        restart_sources: bool | Collection[str],
    ) -> None:
        self._index = index
        self._saved = saved
        self._matching = matching
        self._restart_sources = restart_sources
        self._progresses = {corpus_index: corpus.progress for corpus_index, corpus in matching.matches.items()}
        self.restarts: list[str] = []

    def build_index(self, setting_changes: Mapping[str, str]) -> SampleIndex:
        index = self._index
        paused_corpora = self._matching.paused_corpora
        causes = dict.fromkeys(self._matching.overwritten, "its corpus was overwritten, or had samples deleted")
        for corpus_index, (saved, _) in self._matching.matches.items():
            if not self._has_same_sample_ids(corpus_index, saved, setting_changes):
                causes[corpus_index] = "its rows are divided into different windows or alternative texts"
        if order_changes := [setting_changes[key] for key in ("seed", "shuffle") if key in setting_changes]:
            causes |= dict.fromkeys(self._matching.matches, order_changes[0])
            paused_corpora = []

        while True:
            self._restart_corpora(causes)
            corpus_indices = range(len(index.corpus_descriptions))
            origin = Origin(
                position=self._saved.position,
                change_count=1 + (self._saved.origin.change_count if self._saved.origin else 0),
                corpora=[self._progresses.get(corpus_index, CorpusProgress()) for corpus_index in corpus_indices],
                source_positions=[0] * len(index.corpus_groups),
                paused_corpora=paused_corpora,
            )
            try:
                return continue_from_origin(index, origin)
            except UnknownSelectionError as error:
                causes = dict.fromkeys(error.corpus_indices, _UNKNOWN_SELECTION)

    def _has_same_sample_ids(
        self, corpus_index: int, saved: CorpusDescription, setting_changes: Collection[str]
    ) -> bool:
        id_map = self._index.id_map
        first_row_id = id_map.corpus.first_rows[corpus_index]
        start, stop = map(id_map.get_first_sample_id, (first_row_id, first_row_id + saved.row_count))
        has_other_windows = self._index.lengths.length_transforms.windows and "edits" in setting_changes
        return stop - start == saved.selection.sample_count and not has_other_windows

    def _restart_corpora(self, causes: dict[int, str]) -> None:
        """Forget the progress of the corpora in `causes`, or raise if `restart_sources` does not list all of them."""
        problems: dict[str, list[str]] = {}
        for corpus_index, cause in sorted(causes.items()):
            corpus = self._index.corpus_descriptions[corpus_index]
            names = self._restart_sources
            if names is True or (names and not {corpus.source_name, corpus.location}.isdisjoint(names)):
                progress = self._progresses.get(corpus_index)
                self._progresses[corpus_index] = CorpusProgress(progress.pass_index + 1 if progress else 0)
                self.restarts.append(f"{corpus.label} starts a new pass")
            else:
                problems.setdefault(cause, []).append(corpus.label)
        if not problems:
            return
        labels = list(dict.fromkeys(label for labels in problems.values() for label in labels))
        descriptions = [
            f"{format_items(list(dict.fromkeys(names)), ', ')}: {cause}" for cause, names in problems.items()
        ]
        argument = f"[{', '.join(labels)}]" if len(labels) <= _MAX_LISTED_ITEMS else "True"
        raise ResumeError(
            f"the pass cannot be continued exactly for {'; '.join(descriptions)}. To start a new pass there and "
            f"continue any other source, pass restart_sources={argument} with allow_changes=True"
        )


def validate_restart_sources(index: SampleIndex, restart_sources: bool | Collection[str]) -> None:
    if isinstance(restart_sources, bool) or not restart_sources:
        return
    sources = index.config.mix.iterate_all_sources()
    valid_names = {name for source in sources for name in (source.name, *source.list_locations()) if name}
    if unknown_names := set(restart_sources) - valid_names:
        name = min(unknown_names)
        suggestion = format_suggestion(name, sorted(valid_names))
        raise SettingsError(
            f"restart_sources: no source has the name or location {name!r}. {suggestion}",
            parameter="restart_sources",
        )


def _raise_missing_progress(changes: list[str]) -> NoReturn:
    raise ResumeError(
        f"the state was saved with a different dataset: {format_items(changes)}. It is from release 0.1, which stored "
        "only checksums of the weights and filters. Convert it first: load it into a Loader that has its original "
        "settings, with allow_changes=True, and take that loader's state_dict()"
    )
