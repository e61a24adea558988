"""The conditions of the config key `custom_field_filter`, with the semantics that they have in NeMo."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardio.errors import SettingsError
from shardio.validation import format_suggestion, raise_invalid_value, validate_value

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

_ORDER_OPERATORS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}
_CONDITION_KEYS = ("eq", "neq", "in", *_ORDER_OPERATORS, "keep_if_missing")
# NeMo's YAML parser reads these as booleans, and shardio's as strings. They match both.
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


class FieldCondition:
    """A filter on one metadata field. A field that is null is not missing.

    Args:
        field: The field's name.
        condition: The value to keep, or a mapping from `eq`, `neq`, `in`, `gt`, `ge`, `lt` and `le` to operands.
            A sample without the field passes, unless the mapping sets `keep_if_missing` to False.
    """

    def __init__(self, field: str, condition: Any) -> None:
        self.field = field
        self.description = f"custom_field_filter {field}: {condition!r}"
        if field == "keep_if_missing":
            raise SettingsError("keep_if_missing belongs inside the condition of a field, beside its operators")
        operands = dict(condition) if isinstance(condition, Mapping) and condition else {"eq": condition}
        keep_if_missing = operands.pop("keep_if_missing", True)
        self._keep_if_missing: bool = validate_value("keep_if_missing", keep_if_missing, bool, strict=False)
        self._predicates = [_build_predicate(name, operand) for name, operand in operands.items()]
        self._operands = operands

    def __call__(self, sample: Mapping[str, Any]) -> bool:
        if self.field not in sample:
            return self._keep_if_missing
        value = sample[self.field]
        return all(predicate(value) for predicate in self._predicates)

    def evaluate_batch(self, batch: MetadataBatch) -> NDArray[np.bool_]:
        """Return the result for each sample of `batch`."""
        values = batch.get_values(self.field)
        array = values.to_uniform_array() if "float" in values.parts else None
        is_range = self._operands and all(
            name in _ORDER_OPERATORS and abs(operand) < 2**53 for name, operand in self._operands.items()
        )
        if not (is_range and array is not None and array.type == "float64"):
            return batch.map_distinct(self, [self.field], bool)
        numbers = array.to_numpy(zero_copy_only=False)  # A null becomes NaN, which fails every comparison.
        passes = np.all([_ORDER_OPERATORS[name](numbers, operand) for name, operand in self._operands.items()], axis=0)
        return np.asarray(np.where(values.compute_presence_mask(), passes, self._keep_if_missing))


def _build_predicate(operator_name: str, operand: Any) -> Callable[[Any], bool]:
    """A value of a type that the operator does not apply to fails, instead of raising."""
    if operator_name not in _CONDITION_KEYS:
        raise SettingsError(f"unknown operator {operator_name!r}. {format_suggestion(operator_name, _CONDITION_KEYS)}")
    if compare := _ORDER_OPERATORS.get(operator_name):
        if isinstance(operand, bool | str) or not _is_scalar(operand):
            raise_invalid_value(operator_name, operand, "a number")
        return lambda value: isinstance(value, int | float) and compare(value, operand)

    items = operand if operator_name == "in" else [operand]
    if not (isinstance(items, list | tuple) and items and all(map(_is_scalar, items))):
        expected = "a non-empty list of scalars" if operator_name == "in" else "a boolean, a number or a string"
        raise_invalid_value(operator_name, operand, expected)
    choices = {*items, *(_YAML_BOOLEANS[item] for item in items if item in _YAML_BOOLEANS)}
    is_negated = operator_name == "neq"
    return lambda value: not isinstance(value, list | dict) and (value in choices) != is_negated


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and not math.isnan(value))
