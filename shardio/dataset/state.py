"""Serialize a sampler state as JSON, with enough about its dataset to detect a resume on a different one.

Every key in this module is part of the stored format, and is independent of the Python names that it maps to.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic_core import SchemaValidator
from pydantic_core.core_schema import list_schema, nullable_schema, str_schema, tuple_schema

from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.tokenizer import TOKEN_FIELDS
from shardio.errors import CorruptDataError, ResumeError
from shardio.format.schema import build_integer_schema, build_object_schema, validate_document
from shardio.sampling.constraints import BatchConstraints, LengthBudget, TokenRate, format_audio_token_key
from shardio.sampling.sampler import ConsumedSteps, SamplerState
from shardio.storage.ranges import compute_checksum

STATE_VERSION = 2
"""Only a run that has changed its dataset saves this version. All others save version 1."""

State = dict[str, Any]

_CHECKSUMMED_KEYS = ("epoch", "step", "block_size", "window_start", "legs")
_FINGERPRINT_DESCRIPTIONS = {
    "corpus": "the corpus has different samples",
    "filters": "the filters (or drop_outliers with a budget) select different samples",
    "mix": "the mix has different sources or proportions",
    "edits": "the settings of Speed, Truncate, Windows or Concatenate are different",
    "alt_text": "the samples have different alt_text",
    "category": "the samples have different categories",
    "tokens": "the tokenizer or the text is different",
    "target_tokens": "the tokenizer or the target text is different",
    "audio_tokens": "audio_token_count is different",
}
# A state omits the constraints that have these values.
_CONSTRAINT_DEFAULTS: State = {
    "axes": ("audio",),
    "token_frames": None,
    "limits": (),
    "batch_size": None,
    "bins": (),
    "bin_sizes": (),
    "pad_to_bin": False,
    "multiples": (),
    "drop_last": False,
    "token_rates": (),
    "input_only": False,
    "bins_in_tokens": False,
    "packed": (),
    "sequence_multiple": None,
}
_TOKEN_COUNT_KEYS = ("token_rates", "input_only", "bins_in_tokens", "packed", "sequence_multiple")
_CHUNK_SIZE = 2**16

_CONSTRAINTS_SCHEMA = build_object_schema(
    {"world_size": build_integer_schema(1, 2**20)},
    axes=list_schema(str_schema(), min_length=1),
    token_frames=build_integer_schema(),
    limits=list_schema(tuple_schema([str_schema(), build_integer_schema(1), nullable_schema(build_integer_schema(1))])),
    batch_size=build_integer_schema(1),
    bins=list_schema(list_schema(build_integer_schema(), min_length=1, max_length=2)),
    bin_sizes=list_schema(build_integer_schema()),
    multiples=list_schema(tuple_schema([str_schema(), build_integer_schema(1)])),
    packed=list_schema(str_schema()),
    sequence_multiple=build_integer_schema(1),
    token_rates=list_schema(tuple_schema([str_schema(), build_integer_schema(1), build_integer_schema(1)])),
)
_STATE_VALIDATOR = SchemaValidator(
    build_object_schema(
        {
            "epoch": build_integer_schema(),
            "step": build_integer_schema(),
            "block_size": build_integer_schema(0, 2**23),
            "window_start": build_integer_schema(),
            "legs": list_schema(tuple_schema([_CONSTRAINTS_SCHEMA, build_integer_schema(), build_integer_schema()])),
        }
    )
)


def serialize_state(index: SampleIndex, sampler_state: SamplerState, progress: str | None = None) -> State:
    """Without `progress`, only the same dataset can resume from the result."""
    state = {
        "version": STATE_VERSION if index.origin else 1,
        "dataset": _get_dataset_identity(index) | index.fingerprints,
        "epoch": sampler_state.epoch,
        "step": sampler_state.step,
        "block_size": sampler_state.block_size,
        "window_start": sampler_state.buffer_start,
        "legs": [
            [_serialize_constraints(consumed.constraints), consumed.buffer_stop, consumed.step_count]
            for consumed in sampler_state.resume_history
        ],
        **({"progress": progress} if progress else {}),
    }
    return state | {"xxh3": compute_state_checksum(state)}


def parse_state(state: Mapping[str, Any]) -> SamplerState:
    """Return the sampler state in `state`. Call it within `translate_state_errors`."""
    if state["version"] > STATE_VERSION:
        raise ResumeError(
            f"the state has version {state['version']}, but this release reads versions up to {STATE_VERSION}. "
            "Upgrade shardio"
        )
    if state["xxh3"] != compute_state_checksum(state):
        raise ValueError("its position does not match its checksum")
    validate_document(state, _STATE_VALIDATOR)
    history = tuple(
        ConsumedSteps(_deserialize_constraints(constraints), stop, step_count)
        for constraints, stop, step_count in state["legs"]
    )
    return SamplerState(state["epoch"], state["step"], state["window_start"], history, state["block_size"])


@contextmanager
def translate_state_errors() -> Iterator[None]:
    """Re-raise the errors that a malformed state causes as `ResumeError`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, CorruptDataError) as error:
        raise ResumeError(f"the state is corrupt, or was not saved by shardio: {error!r}") from None


def compute_state_checksum(state: Mapping[str, Any]) -> str:
    """Most corrupt positions are still plausible, and would silently drop or repeat samples."""
    keys = _CHECKSUMMED_KEYS if state["version"] == 1 else (*_CHECKSUMMED_KEYS, "progress")
    return compute_checksum(json.dumps([state[key] for key in keys], sort_keys=True).encode())


def describe_batches(index: SampleIndex) -> State:
    """Return JSON values that are equal for two datasets only if they have the same samples in the same batches."""
    return {
        **_get_dataset_identity(index),
        # Annotated rows are named by their checksum. `revision` also depends on where a node mounts external files.
        "annotations": compute_checksum(b"".join(corpus.shards["rows"].tobytes() for corpus in index.corpus.corpora)),
        **index.fingerprints,
        "batching": _serialize_constraints(index.constraints),
    }


def format_constraints(constraints: BatchConstraints) -> str:
    """Return the text under the key "batching" in the state of a `StatefulDataLoader` worker."""
    values = {
        key: repr(_convert_sequences(value, tuple))
        for key, value in _get_constraint_values(constraints).items()
        if value or key not in _TOKEN_COUNT_KEYS
    }
    budgets = [
        f"Limit(name={name!r}, budget={budget}, quadratic={quadratic})"
        for name, budget, quadratic in constraints.budgets
    ]
    values["limits"] = f"({budgets[0]},)" if len(budgets) == 1 else f"({', '.join(budgets)})"
    return f"Batching({', '.join(f'{key}={value}' for key, value in values.items())})"


def _get_constraint_values(constraints: BatchConstraints) -> State:
    return {
        "world_size": constraints.world_size,
        "axes": constraints.bucket_fields,
        "token_frames": constraints.frames_per_token,
        "limits": constraints.budgets,
        "batch_size": constraints.batch_size,
        "bins": constraints.bucket_boundaries,
        "bin_sizes": constraints.bucket_batch_sizes,
        "pad_to_bin": constraints.pad_to_bucket,
        "multiples": constraints.pad_multiples,
        "drop_last": constraints.drop_last,
        "token_rates": constraints.token_rates,
        "input_only": constraints.counts_input_only,
        "bins_in_tokens": constraints.buckets_in_tokens,
        "packed": constraints.packed_fields,
        "sequence_multiple": constraints.sequence_multiple,
    }


def _serialize_constraints(constraints: BatchConstraints) -> State:
    return {
        key: _convert_sequences(value, list)
        for key, value in _get_constraint_values(constraints).items()
        if (key, value) not in _CONSTRAINT_DEFAULTS.items()
    }


def _deserialize_constraints(saved: State) -> BatchConstraints:
    values = _CONSTRAINT_DEFAULTS | {key: _convert_sequences(value, tuple) for key, value in saved.items()}
    if unknown_keys := values.keys() - {"world_size", *_CONSTRAINT_DEFAULTS}:
        raise ValueError(f"its constraints have the unknown key {min(unknown_keys)!r}")
    return BatchConstraints(
        world_size=values["world_size"],
        bucket_fields=values["axes"],
        frames_per_token=values["token_frames"],
        budgets=tuple(LengthBudget(*budget) for budget in values["limits"]),
        batch_size=values["batch_size"],
        bucket_boundaries=values["bins"],
        bucket_batch_sizes=values["bin_sizes"],
        pad_to_bucket=values["pad_to_bin"],
        pad_multiples=values["multiples"],
        drop_last=values["drop_last"],
        token_rates=tuple(TokenRate(*rate) for rate in values["token_rates"]),
        counts_input_only=values["input_only"],
        buckets_in_tokens=values["bins_in_tokens"],
        packed_fields=values["packed"],
        sequence_multiple=values["sequence_multiple"],
    )


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    """Convert nested lists and tuples to `sequence_type`."""
    if isinstance(value, list | tuple):
        return sequence_type(_convert_sequences(item, sequence_type) for item in value)
    return value


def _get_dataset_identity(index: SampleIndex) -> State:
    """Return the settings that determine the order and the lengths of an epoch."""
    config = index.config
    return {
        "corpus": index.corpus.id,
        "seed": config.seed,
        "shuffle": config.shuffle,
        "shuffle_buffer_size": config.shuffle_buffer_size,
        "min_duration": config.min_duration or None,
        "max_duration": config.max_duration,
        "sample_rate": dict(sorted(index.schema.sample_rates.items())),
    }


def list_setting_changes(index: SampleIndex, saved: Mapping[str, Any], state: SamplerState) -> dict[str, str]:
    """Return a sentence, by key, for each difference between the `saved` dataset and `index` that affects `state`."""
    identity = _get_dataset_identity(index)
    # Audio that `annotate` has added or removed since the state was saved does not change the order of the others.
    media = index.corpus.media
    for name in identity["sample_rate"].keys() - saved["sample_rate"].keys():
        if "sidecars" in media.get(name, ()):
            del identity["sample_rate"][name]
    removed_rates = {name: rate for name, rate in saved["sample_rate"].items() if name not in media}
    identity["sample_rate"] = removed_rates | identity["sample_rate"]
    changes = {
        key: _FINGERPRINT_DESCRIPTIONS.get(key) or f"{key}={saved[key]} is now {key}={value}"
        for key, value in identity.items()
        if saved[key] != value
    }
    # Replaying the history requires the lengths that its constraints used.
    replayed_fields = {name for consumed in state.resume_history for name in consumed.constraints.constrained_fields}
    unused_keys = {"corpus", *TOKEN_FIELDS.keys() - replayed_fields}
    if missing_fields := replayed_fields - index.lengths.field_names:
        changes["budget"] = f"the budget or bins for {min(missing_fields)!r} were removed in the middle of an epoch"
        unused_keys |= missing_fields
    if not state.resume_history:
        unused_keys.add("category")
    if replayed_fields.isdisjoint(map(format_audio_token_key, index.lengths.encoded_fields)):
        unused_keys.add("audio_tokens")
    for key, description in _FINGERPRINT_DESCRIPTIONS.items():
        if key not in unused_keys and saved.get(key) != index.fingerprints.get(key):
            changes[key] = description
    return changes


def validate_position(index: SampleIndex, state: SamplerState) -> None:
    """Raise `ValueError` if the sampler of `index` cannot have reached `state`."""
    _validate_within_epoch(state, len(index.shuffle.get_epoch_range(state.epoch)))
    _validate_history_budgets(index, state)


def _validate_within_epoch(state: SamplerState, epoch_size: int) -> None:
    stops = [consumed.buffer_stop for consumed in state.resume_history]
    positions = [state.buffer_start, *stops, epoch_size]
    if positions != sorted(positions) or state.buffer_start in stops:
        raise ValueError(f"its shuffle buffer is outside the epoch's {epoch_size:,} samples")
    if (state.buffer_start or stops) and not state.block_size:
        raise ValueError("it is mid-epoch, but its block_size is 0")


def _validate_history_budgets(index: SampleIndex, state: SamplerState) -> None:
    """The sampler assumes that every sample fits in a batch. The dataset has checked that only for its own budget."""
    for constraints, stop, _ in state.resume_history:
        if constraints == replace(index.constraints, world_size=constraints.world_size):
            continue
        sample_ids = index.shuffle.get_sample_ids(state.epoch, state.block_size, state.buffer_start, stop)
        for start in range(0, len(sample_ids), _CHUNK_SIZE):
            lengths = index.lengths.compute_lengths(state.epoch, sample_ids[start : start + _CHUNK_SIZE])
            if not constraints.compute_capacities(lengths).all():
                raise ValueError("its shuffle buffer has samples that exceed its budget")
