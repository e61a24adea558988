import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest

from shardio.dataset.config import DatasetConfig
from shardio.errors import CorruptShardError, MissingFileError, SettingsError
from shardio.packing.pack import PackSettings
from shardio.validation import (
    Bounds,
    Convert,
    PositiveFloat,
    PositiveInt,
    Probability,
    format_suggestion,
    validate_fields,
    validate_value,
)

PathOrPaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (PositiveInt, np.int32(3), 3),
        (PositiveInt, 2**70, 2**70),
        (PositiveFloat, 2, 2.0),
        (PositiveFloat, Fraction(1, 2), 0.5),
        (Probability, np.float32(0.5), 0.5),
        (bool, np.True_, True),
        (bool, 0, False),
        (bool | PositiveFloat, True, True),
        (PositiveFloat | bool, 1, 1.0),
        (PositiveInt | None, None, None),
        (Literal[16, 24], np.int64(24), 24),
        (Sequence[PositiveInt], np.array([1, 2]), (1, 2)),
        (Sequence[str], "text", ("text",)),
        (Sequence[str], None, ()),
        (Sequence[str] | None, None, None),
        (tuple[float, float], [1, 2], (1.0, 2.0)),
        (PositiveInt | Mapping[str, PositiveInt], {"audio": np.int64(8)}, {"audio": 8}),
        (PathOrPaths, Path("a"), Path("a")),
        (PathOrPaths, ["a", Path("b")], ("a", Path("b"))),
        (PathOrPaths, "caf\udce9", "caf\udce9"),
        (Callable[..., int], len, len),
        (Annotated[Literal["a"], Convert(str.lower)], "A", "a"),
    ],
)
def test_valid_values_become_builtin_types(annotation, value, expected):
    assert repr(validate_value("parameter", value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (PositiveInt, 0, "an integer >= 1, got 0"),
        (PositiveInt, True, "an integer >= 1, got True"),
        (PositiveInt, 2.0, "an integer >= 1, got 2.0"),
        (PositiveInt, "8", "an integer >= 1, got '8'"),
        (PositiveFloat, 0, "a number > 0 and <= 1000000000, got 0"),
        (Probability, True, "a number >= 0 and <= 1, got True"),
        (float, float("nan"), "a number, got nan"),
        (bool, "yes", "True or False, got 'yes'"),
        (bool, np.array([1, 2]), "True or False, got array([1, 2])"),
        (Literal["a", "b"] | None, "c", "'a' or 'b', got 'c'"),
        (Sequence[str], {"a": 1}, "a list in which each item is a string, got {'a': 1}"),
        (
            int | Mapping[str, int],
            {"a": "b"},
            "an integer, or a mapping in which each value is an integer, got {'a': 'b'}",
        ),
        (Path, 3, "an instance of Path, got 3"),
    ],
)
def test_errors_name_the_parameter_the_rule_and_the_value(annotation, value, message):
    with pytest.raises(SettingsError) as raised:
        validate_value("size", value, annotation)
    assert str(raised.value) == f"size must be {message}"
    assert raised.value.parameter == "size"


def test_non_strict_mode_parses_strings():
    assert validate_value("size", "1e3", float, strict=False) == 1000
    assert validate_value("shuffle", "no", bool, strict=False) is False


def test_validate_fields_replaces_values_and_names_the_class():
    @dataclass(frozen=True, slots=True)
    class Gain:
        decibels: Annotated[float, Bounds(-60, 60)]

        def __post_init__(self):
            validate_fields(self)

    assert type(Gain(np.int8(3)).decibels) is float
    with pytest.raises(SettingsError, match="Gain: decibels must be a number >= -60 and <= 60, got 61"):
        Gain(61)


def test_suggestions_give_the_closest_name_or_all_names():
    assert format_suggestion("txt", ["text", "speaker"]) == "Did you mean 'text'?"
    assert format_suggestion("wer", ["text", "speaker"]) == "Valid names: text, speaker"


@pytest.mark.parametrize(
    "error",
    [
        SettingsError("message", parameter="seed"),
        MissingFileError("no such file", url="s3://bucket/file"),
        CorruptShardError("message", url="shard-000000.tar", key="utt-1"),
    ],
)
def test_error_attributes_survive_pickling(error):
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("create_settings", [partial(DatasetConfig, "corpus", batch_size=1), PackSettings])
def test_invalid_storage_options_are_not_echoed(create_settings):
    with pytest.raises(SettingsError, match="storage_options must be a mapping, got <class 'str'>"):
        create_settings(storage_options='{"secret": "hunter2"}')
