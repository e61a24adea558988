"""The keys of NeMo's Lhotse data loader with NeMo's defaults, and the reader of a config's values for them."""

import difflib
import math
import os
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_type_hints

from shardio.config.documents import is_omegaconf, read_document, resolve_interpolations, to_builtin_types
from shardio.errors import SettingsError, require_package
from shardio.importers.file_names import restore_braces
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.validation import format_suggestion, validate_value

SOURCE_KEYS = ("input_cfg", "shar_path", "cuts_path", "manifest_filepath")
"""If several are set, the first is used."""
TAR_KEYS = ("tarred_audio_filepaths", "tarred_audio_filepath")

ACCEPTED_UNUSED_KEYS = {
    *("use_lhotse", "num_cuts_for_bins_estimate", "concurrent_bucketing", "max_open_streams", "shard_seed"),
    *("force_finite", "force_map_dataset", "force_iterable_dataset", "indexed", "use_stateful_dataloader"),
    *("skip_missing_manifest_entries", "tarred_random_access", "bucketing_2d_strict_mode", "is_tarred"),
    *("indexes_root", "index_pack", "index_pack_root", "index_pack_max_open_files", "prefetch_factor"),
    *("fault_tolerant_audio_loading", "input_sampling_rate", "blend_windows_per_epoch"),
    *("packing_buffer_size", "packed_batch_balance_window", "audio_locator_tag", "wds_sample_index_version"),
    # These only configure features in UNSUPPORTED_KEYS.
    *("sampler_fusion", "sampler_weights", "speaker_filter_fields", "questions_language"),
    *("excluded_manifest_lines_sha256", "approved_exclusion_audit_sha256"),
    *("pad_direction", "lowpass_frequencies_interval", "lowpass_prob", "compression_prob", "compression_codecs"),
    *("compression_level_interval", "compression_codec_weights", "compression_enable_for_custom_fields"),
    *("clipping_gain_db", "clipping_normalize", "clipping_oversampling", "clipping_prob_hard", "clipping_prob"),
}
_DISABLED_VALUES = (False, "no", "off")
UNSUPPORTED_KEYS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["multi_config", "lowpass_enabled", "compression_enabled", "clipping_enabled"], _DISABLED_VALUES),
    **dict.fromkeys(["prompt_format", "cut_text_into_windows_tokens", "slice_length", "questions_path"], ()),
    **dict.fromkeys(["batch_output_tokens", "audio_path_prefix_map"], ()),
    **dict.fromkeys(["min_tokens", "min_tpt", "pad_min_duration"], (-1, 0)),
    **dict.fromkeys(["max_tpt", "max_cer"], (math.inf, "inf")),
    **dict.fromkeys(["excluded_speaker_ids", "extra_fields", "excluded_manifest_lines"], ([],)),
    "min_context_speaker_similarity": (-1,),
}
"""Keys that change the data, each with the values other than null that disable it."""
_INERT_KEYS = {
    *("labels", "shuffle_n", "bucketing_strategy", "tarred_shard_strategy", "shard_manifests", "defer_setup"),
    *("val_loss_idx", "test_loss_idx", "val_dl_idx", "test_dl_idx", "name", "corpus", "language"),
}
"""Keys that are common in NeMo configs, and that change no sample in any of NeMo's loaders."""
_LEGACY_LOADER_KEYS = {
    *("trim", "trim_silence", "augmentor", "normalize_transcripts", "use_start_end_token", "max_utts", "int_values"),
    *("bucketing_batch_size", "bucketing_weights", "is_concat", "concat_sampling_technique", "concat_shuffle"),
    *("concat_sampling_temperature", "concat_sampling_probabilities", "concat_sampling_scale", "concat_sampling_seed"),
}
"""Keys that change the data in NeMo's older loaders, and have no effect with `use_lhotse`."""
_DATA_KEY_PATTERN = re.compile(
    "filter|exclu|includ|select|skip|drop|keep|subset|limit|min_|max_|threshold|repe[at]|weight|sampl|split|dedup"
    "|augment|perturb|noise|trim|truncat|concat|normaliz|channel|duration|_enabled|_prob|path|manifest|_field"
)
_REMEDIES = {
    "prompt_format": "Set it to null. For a chat template, pass tokenizer=shardio.Chat(...)",
    "repetitions": "Set it on the entries of input_cfg",
}
# Above this similarity, a key is a misspelling, which NeMo ignores too, and not a key of a newer NeMo.
_MISSPELLING_SIMILARITY = 0.92

_MISSING_VALUE = "???"
_MAX_SECTION_DEPTH = 3


@dataclass(frozen=True, kw_only=True)
class NemoSettings:
    input_cfg: Any = None
    manifest_filepath: Any = None
    tarred_audio_filepaths: Any = None
    tarred_audio_filepath: Any = None
    cuts_path: Any = None
    shar_path: Any = None
    reweight_temperature: float | tuple[float, ...] = 1.0
    sampling_mode: Literal["weighted", "finite_epochs"] = "weighted"
    force_finite: bool = False
    text_field: str = "text"
    lang_field: str = "lang"
    metadata_only: bool = False
    sample_rate: int = 16000
    channel_selector: int | str | None = None

    batch_size: int | None = None
    batch_duration: float | None = None
    quadratic_duration: float | None = None
    use_bucketing: bool = False
    num_buckets: int = 30
    bucket_duration_bins: tuple[float, ...] | tuple[tuple[float, ...], ...] | None = None
    bucket_batch_size: tuple[int, ...] | None = None
    use_multimodal_sampling: bool = False
    batch_tokens: int | None = None
    token_equivalent_duration: float | None = None
    quadratic_factor: float | None = None
    measure_total_length: bool = True
    use_packed_sequence_sampling: bool = False
    audio_token_estimator: Any = None
    max_tokens: float = math.inf
    pretokenize: bool = True

    min_duration: float = -1
    max_duration: float = math.inf
    min_tps: float = -1
    max_tps: float | tuple[float, ...] = math.inf
    filter_duration_bins: tuple[tuple[float, float], ...] | None = None
    custom_field_filter: dict[str, Any] | None = None
    keep: str = "pass"

    shuffle: bool = False
    shuffle_buffer_size: int | None = None
    bucket_buffer_size: int | None = None
    drop_last: bool = False
    seed: int | Literal["trng", "randomized"] = 0
    num_workers: int = 0
    pin_memory: bool = False
    cuda_expandable_segments: bool = True

    noise_path: Any = None
    noise_snr: tuple[float, float] | float = (10.0, 20.0)
    noise_mix_prob: float = 0.5
    perturb_speed: bool = False
    truncate_duration: float | None = None
    truncate_offset_type: Literal["random", "start", "end"] = "random"
    cut_into_windows_duration: float | None = None
    cut_into_windows_hop: float | None = None
    keep_excessive_supervisions: bool = True
    concatenate_samples: bool = False
    concatenate_gap_seconds: float = 0.1
    concatenate_duration_factor: float = 1.0
    concatenate_merge_supervisions: bool = True
    db_norm: float | None = -25.0
    rir_enabled: bool = False
    rir_path: Any = None
    rir_prob: float = 0.5


class NemoReader:
    """Reads one NeMo config and the files that it refers to.

    Attributes:
        name: The config's name in error messages.
        ignored_keys: The keys that have no effect, each with its text for a warning.
    """

    def __init__(self, config: Any) -> None:
        self.name = "the NeMo config"
        self.ignored_keys: dict[str, str] = {}
        self._directory = os.getcwd()
        self._uses_lhotse = False
        if isinstance(config, str | os.PathLike):
            path = os.fspath(config)
            self.name = redact_credentials(path)
            self._directory = urls.split(urls.to_absolute(path))[0]
            config = read_document(path)
        self._root = self.enable_interpolation(config)

    def create_error(self, key: str, problem: object) -> SettingsError:
        return SettingsError(f"{self.name}: {key}: {problem}", parameter=key)

    def enable_interpolation(self, document: Any) -> Any:
        """Return a document that has `${...}` as an OmegaConf object, which resolves only the values that are read."""
        if is_omegaconf(document) or "${" not in repr(document):
            return document
        with require_package("omegaconf", f"{self.name}: an interpolation"):
            from omegaconf import OmegaConf
            from omegaconf.errors import OmegaConfBaseException
        try:
            return OmegaConf.create(to_builtin_types(document, self.name))
        except OmegaConfBaseException as error:
            raise self.create_error(str(error.full_key), "the interpolation is invalid") from None

    def read_settings(self, section_name: str | None) -> NemoSettings:
        section = self._find_section(section_name)
        types = get_type_hints(NemoSettings)
        unresolved_section = _to_unresolved(section)
        if "use_lhotse" in unresolved_section:
            self._uses_lhotse = self._read_value(section, "use_lhotse", "") not in (None, *_DISABLED_VALUES)
        unset_keys = [key for key in (*SOURCE_KEYS, *TAR_KEYS) if unresolved_section.get(key) == _MISSING_VALUE]
        values = self.read_values(section, [key for key in types if key not in unset_keys], "", unset_keys)
        if not any(values.get(key) for key in SOURCE_KEYS):
            raise self.create_error(unset_keys[0] if unset_keys else " or ".join(SOURCE_KEYS), "a value is required")
        settings = {}
        for key, value in values.items():
            if value is not None or key == "db_norm":  # A null selects NeMo's default, but disables `db_norm`.
                settings[key] = validate_value(key, value, types[key], prefix=f"{self.name}: ", strict=False)
        if settings.get("sampling_mode") == "finite_epochs":
            settings.setdefault("shuffle", True)
        return NemoSettings(**settings)

    def read_values(
        self, section: Any, known_keys: list[str], prefix: str, unused_keys: Container[str] = ()
    ) -> dict[str, Any]:
        """Return the values of `known_keys`. Raise for any other key that may change the data."""
        values = {}
        for key in map(str, section):
            if key in known_keys:
                values[key] = self._read_value(section, key, prefix)
            elif key in UNSUPPORTED_KEYS:
                if self._read_value(section, key, prefix) not in (None, *UNSUPPORTED_KEYS[key]):
                    remedy = _REMEDIES.get(key, "Set it to null to load the data without it")
                    problem = f"this would change the data, and shardio does not implement it. {remedy}"
                    raise self.create_error(prefix + key, problem)
            elif key not in ACCEPTED_UNUSED_KEYS and key not in unused_keys:
                self._ignore_or_reject_key(section, key, known_keys, prefix)
        return values

    def _ignore_or_reject_key(self, section: Any, key: str, known_keys: list[str], prefix: str) -> None:
        """NeMo ignores an unknown key, but one that is named like a selection may belong to a newer NeMo."""
        value = _to_unresolved(section).get(key)
        if key in _INERT_KEYS or (key in _LEGACY_LOADER_KEYS and self._uses_lhotse):
            self.ignored_keys[key] = key
        elif matches := difflib.get_close_matches(key, known_keys, 1, _MISSPELLING_SIMILARITY):
            self.ignored_keys[key] = f"{key} ({format_suggestion(key, matches)})"
        elif value is None or value is False:
            self.ignored_keys[key] = key
        elif prefix and key in get_type_hints(NemoSettings):
            raise self.create_error(prefix + key, "it has no effect here. Set it for the complete dataset")
        elif key not in _LEGACY_LOADER_KEYS and not _DATA_KEY_PATTERN.search(key):
            self.ignored_keys[key] = key
        else:
            matches = difflib.get_close_matches(key, known_keys, 1)
            remedy = _REMEDIES.get(key, "Remove it or set it to null, to load the data without it")
            suggestion = f". {format_suggestion(key, matches)}" if matches else ""
            problem = f"this may change the data, and shardio does not implement it here. {remedy}{suggestion}"
            raise self.create_error(prefix + key, problem)

    def resolve_path(self, path: str) -> str:
        """A relative path starts at the working directory, as in NeMo, or else at the config's if it exists there."""
        path = restore_braces(path)
        if "://" in path or path.startswith(("/", "~")) or os.path.exists(urls.expand_braces(path)[0]):
            return urls.to_absolute(path)
        sibling_path = urls.join(self._directory, path)
        return sibling_path if os.path.exists(urls.expand_braces(sibling_path)[0]) else urls.to_absolute(path)

    def _read_value(self, section: Any, key: str, prefix: str) -> Any:
        value = resolve_interpolations(section, self.name, key) if is_omegaconf(section) else section[key]
        value = to_builtin_types(value, self.name)
        if value == _MISSING_VALUE:
            raise self.create_error(prefix + key, "a value is required")
        return value

    def _find_section(self, name: str | None) -> Any:
        sections = {".".join(key): key for key in _iterate_section_keys(_to_unresolved(self._root), ())}
        if not sections:
            raise SettingsError(f"{self.name}: none of the keys {', '.join(SOURCE_KEYS)} is set")
        expected_name = name or "train_ds"
        matches = [key for key in sections if re.search(rf"(^|\.){re.escape(expected_name)}$", key)]
        if not matches and not name:
            matches = [""] if "" in sections else list(sections)
        if len(matches) != 1:
            remedy = f"Pass section=, one of: {', '.join(sections)}" if any(sections) else "The config has no sections"
            raise SettingsError(f"{self.name}: expected exactly one section named {expected_name}. {remedy}")
        section = self._root
        for part in sections[matches[0]]:
            section = section[part]
        return section


def _to_unresolved(value: Any) -> Any:
    """Return an OmegaConf object as plain data in which interpolations are still strings."""
    if not is_omegaconf(value):
        return value
    from omegaconf import OmegaConf

    return OmegaConf.to_container(value)


def _iterate_section_keys(value: Any, key: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the key of each mapping in `value` that describes a dataset."""
    if not isinstance(value, Mapping):
        return
    is_section = any(name in value for name in (*SOURCE_KEYS, "multi_config"))
    if is_section:
        yield key
    # A complete config can also have a source key at its top level, for its sections to interpolate.
    if len(key) < _MAX_SECTION_DEPTH and not (is_section and key):
        for name, child in value.items():
            yield from _iterate_section_keys(_to_unresolved(child), (*key, str(name)))
