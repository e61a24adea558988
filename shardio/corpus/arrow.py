"""Convert metadata to an Arrow column without changing any value.

Types are inferred here because Arrow's own inference is lossy: it turns `[0.5, True]` into `[0.5, 1.0]`.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa

from shardio.format.rows import encode_json
from shardio.format.values import Values

_MAX_STRUCT_FIELDS = 256
"""Dicts with more distinct keys than this are maps keyed by data, not structs."""
_MAX_EXACT_FLOAT_INTEGER = 2**53
_MAX_INT64 = 2**63 - 1
_SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


class TypeInferrer:
    """Infers the Arrow type of a column, of the items of its lists, or of one key of its dicts."""

    def __init__(self) -> None:
        self._python_types: set[type] = set()
        self._children: dict[str | None, TypeInferrer] = defaultdict(TypeInferrer)
        """By dict key. List items are under None."""
        self._max_integer_magnitude = 0
        self._is_representable = True

    def add_values(self, values: list[Any]) -> None:
        """Update the inferred type, so that it also covers `values`."""
        values_by_type: dict[type, list[Any]] = defaultdict(list)
        for value in values:
            if value is not None:
                values_by_type[type(value)].append(value)
        self._python_types.update(values_by_type)
        self._max_integer_magnitude = max([self._max_integer_magnitude, *map(abs, values_by_type[int])])

        dict_keys = dict.fromkeys(chain.from_iterable(values_by_type[dict]))
        has_too_many_keys = len(dict_keys.keys() | self._children.keys()) > _MAX_STRUCT_FIELDS
        if has_too_many_keys or not is_utf8_encodable("".join([*values_by_type[str], *dict_keys])):
            self._is_representable = False
        if self._is_representable:
            for key in dict_keys:
                self._children[key].add_values([value.get(key) for value in values_by_type[dict]])
        if values_by_type[list]:
            self._children[None].add_values(list(chain.from_iterable(values_by_type[list])))

    def infer_type(self) -> Any:
        """Return the Arrow type that represents every added value exactly, or None if there is none."""
        if not self._python_types:
            return pa.null()
        if self._python_types == {int, float} and self._max_integer_magnitude <= _MAX_EXACT_FLOAT_INTEGER:
            return pa.float64()
        if len(self._python_types) > 1 or self._max_integer_magnitude > _MAX_INT64 or not self._is_representable:
            return None
        child_types = {key: child.infer_type() for key, child in self._children.items()}
        if None in child_types.values():
            return None
        [python_type] = self._python_types
        if python_type is list:
            return pa.list_(child_types[None])
        if python_type is dict:
            return pa.struct(child_types) if child_types else None
        return _SCALAR_TYPES[python_type]


def build_column(chunks: Sequence[Values]) -> Any:
    """Return `chunks` as a `pyarrow.ChunkedArray`. If no Arrow type represents all values, they are JSON text."""
    arrays = [chunk.to_uniform_array() for chunk in chunks]
    if all(array is not None for array in arrays):
        types = {array.type for array in arrays} - {pa.null()}
        if types == {pa.int64(), pa.float64()}:
            types = {pa.float64()}
        if len(types) <= 1:
            [arrow_type] = [pa.string()] if pa.large_string() in types else types or [pa.null()]
            with suppress(pa.ArrowInvalid):  # The cast fails for an integer that float64 would round.
                return pa.chunked_array([array.cast(arrow_type) for array in arrays])

    inferrer = TypeInferrer()
    for chunk in chunks:
        inferrer.add_values(chunk.to_list(None))
    arrow_type = inferrer.infer_type()
    return pa.chunked_array([build_array(chunk.to_list(None), arrow_type) for chunk in chunks])


def build_array(values: list[Any], arrow_type: Any) -> Any:
    if arrow_type is not None:
        return pa.array(values, arrow_type)
    json_texts = [None if value is None else encode_json(value).decode() for value in values]
    return pa.array(json_texts, pa.json_())


def is_utf8_encodable(text: str) -> bool:
    """Return False if `text` has a lone surrogate, which an Arrow string cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
