"""Lossless type inference for `Corpus.to_arrow`."""

import json
import math
from itertools import batched

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardio.corpus import arrow
from shardio.format.values import Values

JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=2)
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda children: st.lists(children) | st.dictionaries(st.sampled_from("ab"), children), max_leaves=4
)


def build_column(values):
    """Convert `values` in chunks of two, so that inference has to combine chunks."""
    return arrow.build_column([Values.from_list(chunk) for chunk in batched(values, 2, strict=False)])


def read_column(column):
    if column.type != pa.json_():
        return column.to_pylist()
    return [None if text is None else json.loads(text) for text in column.to_pylist()]


def to_comparable(value):
    """Distinguish True from 1, but not 1 from 1.0, nor a null struct field from a missing one."""
    if isinstance(value, dict):
        return {name: to_comparable(child) for name, child in value.items() if child is not None}
    if isinstance(value, list):
        return list(map(to_comparable, value))
    return value, isinstance(value, bool)


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        ([1, None, 2**62], pa.int64()),
        ([None, None, 1, 2, 0.5, math.inf], pa.float64()),
        ([[], [1], [0.5, None]], pa.list_(pa.float64())),
        ([{"a": 1, "b": "x"}, None, {"a": 0.5, "b": None}], pa.struct({"a": pa.float64(), "b": pa.string()})),
        ([0.5, True], pa.json_()),
        ([7, 7, "7"], pa.json_()),
        ([2**53 + 1, 0, 0.5], pa.json_()),
        ([2**64], pa.json_()),
        (["\udcff"], pa.json_()),
        ([{str(index): 1} for index in range(300)], pa.json_()),
    ],
)
def test_inferred_column_type(values, expected_type):
    column = build_column(values)
    assert column.type == expected_type
    assert read_column(column) == values


@given(st.lists(JSON_VALUES, min_size=1, max_size=4))
def test_conversion_preserves_every_value(values):
    assert to_comparable(read_column(build_column(values))) == to_comparable(values)
