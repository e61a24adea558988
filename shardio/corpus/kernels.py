"""The operators of `expressions` on Arrow arrays. Importing this module imports pyarrow.

An operand is an array or a scalar of booleans, float64 or strings, in which null is None. A kernel raises
`NoKernelError` unless its result equals Python's for every sample. The caller then evaluates the distinct values.
"""

import ast
import re
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardio.format.values import Values

_BOOLEAN = pa.bool_()
_NUMBER = pa.float64()
_STRING = pa.large_string()
_MAX_EXACT_INTEGER = 2**53
_SCALAR_TYPES = (str, int, float, type(None))
_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")


class NoKernelError(Exception):
    """The operands have types or values for which Arrow's result could differ from Python's."""


def convert_values(values: Values) -> Any:
    """Return `values` as an operand."""
    array = values.to_uniform_array()
    if array is None:
        raise NoKernelError
    try:
        return array.cast(_NUMBER) if array.type == pa.int64() else array
    except pa.ArrowInvalid:  # An integer is too large for float64.
        raise NoKernelError from None


def convert_constant(value: Any) -> Any:
    """Return `value` as an operand. A set, for `in`, and a tuple, for a method, are returned unchanged."""
    if isinstance(value, set | tuple):
        return value
    if not isinstance(value, _SCALAR_TYPES):
        raise NoKernelError
    return convert_values(Values.from_list([value]))[0]


def to_mask(operand: Any, length: int) -> NDArray[np.bool_]:
    """Return `bool` of each value."""
    truth = _compute_truth(operand)
    if isinstance(truth, pa.Scalar):
        return np.full(length, truth.as_py())
    return np.asarray(truth.to_numpy(zero_copy_only=False))


def matches_pattern(text: str, pattern: str) -> bool:
    """Return whether the RE2 `pattern` matches anywhere in `text`, in which a lone surrogate counts as U+FFFD.

    Raises:
        ValueError: `pattern` is invalid.
    """
    texts = pa.array([_SURROGATE_PATTERN.sub("\ufffd", text)], _STRING)
    try:
        return bool(pc.match_substring_regex(texts, pattern)[0].as_py())
    except pa.ArrowInvalid as error:
        raise ValueError(f"{error}. Patterns have RE2 syntax, without lookaround or backreferences") from None


def _get_common_type(*operands: Any) -> Any:
    types = {getattr(operand, "type", None) for operand in operands}
    if len(types) > 1 or None in types or pa.null() in types:
        raise NoKernelError
    return types.pop()


def _require_type(expected_type: Any, *operands: Any) -> None:
    if _get_common_type(*operands) != expected_type:
        raise NoKernelError


def _fill_false(operand: Any) -> Any:
    return pc.and_kleene(operand, pc.is_valid(operand))


def _compute_truth(operand: Any) -> Any:
    if getattr(operand, "type", None) == pa.null():
        return pc.is_valid(operand)
    operand_type = _get_common_type(operand)
    if operand_type != _BOOLEAN:
        operand = pc.not_equal(operand, "" if operand_type == _STRING else 0.0)
    return _fill_false(operand)


def _compute_equal(left: Any, right: Any) -> Any:
    if isinstance(left, set | tuple) or isinstance(right, set | tuple):
        raise NoKernelError
    are_both_none = pc.and_(pc.is_null(left), pc.is_null(right))
    if pa.null() in (left.type, right.type):
        return are_both_none
    _get_common_type(left, right)
    return pc.or_(_fill_false(pc.equal(left, right)), are_both_none)


def _compare_order(function: Callable[..., Any], left: Any, right: Any) -> Any:
    _get_common_type(left, right)
    return function(left, right)


def _compute_membership(item: Any, container: Any) -> Any:
    if not isinstance(container, set):
        _require_type(_STRING, item, container)
        if not isinstance(item, pa.Scalar):
            raise NoKernelError
        return _fill_false(pc.match_substring(container, item.as_py()))
    if not container or not all(isinstance(choice, _SCALAR_TYPES) for choice in container):
        raise NoKernelError
    choices = convert_values(Values.from_list(list(container)))
    if _get_common_type(item, choices) == _NUMBER:  # `is_in` compares bits, and adding 0 turns -0.0 into 0.0.
        return pc.is_in(pc.add(item, 0.0), pc.add(choices, 0.0))
    return pc.is_in(item, choices)


def _compute_arithmetic(function: Callable[..., Any], *operands: Any) -> Any:
    _require_type(_NUMBER, *operands)
    result = function(*operands)
    if (pc.max(pc.abs(result)).as_py() or 0) >= _MAX_EXACT_INTEGER:  # Python's integers are not rounded.
        raise NoKernelError
    return result


def _divide_numbers(dividend: Any, divisor: Any) -> Any:
    return pc.divide(dividend, pc.if_else(pc.equal(divisor, 0.0), None, divisor))


def _compute_length(operand: Any) -> Any:
    _require_type(_STRING, operand)
    return pc.utf8_length(operand).cast(_NUMBER)


def _match_strings(function: Callable[..., Any], operand: Any, argument: Any) -> Any:
    """Return whether `function(operand, pattern)` is true for `argument`, or for any item if that is a tuple."""
    _require_type(_STRING, operand)
    if operand.null_count:
        raise TypeError("a value is missing")  # The caller finds the sample, unless `and` or `or` skips it.
    patterns = argument if isinstance(argument, tuple) else (argument.as_py(),)
    if not patterns or any(map(_SURROGATE_PATTERN.search, patterns)):
        raise NoKernelError
    return reduce(pc.or_, (function(operand, pattern) for pattern in patterns))


KERNELS: dict[type | str, Callable[..., Any]] = {
    ast.And: lambda *operands: reduce(pc.and_, map(_compute_truth, operands)),
    ast.Or: lambda *operands: reduce(pc.or_, map(_compute_truth, operands)),
    ast.Not: lambda operand: pc.invert(_compute_truth(operand)),
    ast.Eq: _compute_equal,
    ast.NotEq: lambda left, right: pc.invert(_compute_equal(left, right)),
    # The right operand of `is` is None or a boolean, and operands of different types have no kernel.
    ast.Is: _compute_equal,
    ast.IsNot: lambda left, right: pc.invert(_compute_equal(left, right)),
    ast.Lt: partial(_compare_order, pc.less),
    ast.LtE: partial(_compare_order, pc.less_equal),
    ast.Gt: partial(_compare_order, pc.greater),
    ast.GtE: partial(_compare_order, pc.greater_equal),
    ast.In: _compute_membership,
    ast.NotIn: lambda item, container: pc.invert(_compute_membership(item, container)),
    ast.Add: partial(_compute_arithmetic, pc.add),
    ast.Sub: partial(_compute_arithmetic, pc.subtract),
    ast.Mult: partial(_compute_arithmetic, pc.multiply),
    ast.Div: partial(_compute_arithmetic, _divide_numbers),
    ast.USub: partial(_compute_arithmetic, pc.negate),
    ast.Call: _compute_length,
    "startswith": partial(_match_strings, pc.starts_with),
    "endswith": partial(_match_strings, pc.ends_with),
    "matches": partial(_match_strings, pc.match_substring_regex),
}
