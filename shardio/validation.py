"""Validate settings against their type annotations.

A settings class is a frozen dataclass that declares its constraints in its annotations and calls `validate_fields`:

    @dataclass(frozen=True)
    class Gain:
        decibels: Annotated[float, Bounds(-60, 60)]
        probability: Probability = 1.0

        def __post_init__(self) -> None:
            validate_fields(self)

Annotations are compiled to pydantic-core schemas. pydantic's own schema generator is not used, because its first call
takes longer than a loader's first batch.
"""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin, get_type_hints

from pydantic_core import SchemaValidator, ValidationError, core_schema

from shardio.errors import SettingsError
from shardio.redaction import redact_setting

_MAX_SUGGESTIONS = 30


@dataclass(frozen=True, slots=True)
class Bounds:
    """The range of an `Annotated` int or float. Both ends are inclusive, unless `exclude_minimum` is set."""

    minimum: float = -math.inf
    maximum: float = math.inf
    exclude_minimum: bool = False

    def __str__(self) -> str:
        limits = []
        if self.minimum > -math.inf:
            limits.append(f" {'>' if self.exclude_minimum else '>='} {self.minimum:.12g}")
        if self.maximum < math.inf:
            limits.append(f" <= {self.maximum:.12g}")
        return " and".join(limits)


@dataclass(frozen=True, slots=True)
class Convert:
    """A function that is applied to an `Annotated` value before it is validated."""

    function: Callable[[Any], Any]


PositiveInt = Annotated[int, Bounds(1)]
NonNegativeInt = Annotated[int, Bounds(0)]
# The maximum keeps a duration times a sample rate within int64.
PositiveFloat = Annotated[float, Bounds(0, 1e9, exclude_minimum=True)]
NonNegativeFloat = Annotated[float, Bounds(0, 1e9)]
Probability = Annotated[float, Bounds(0, 1)]


def validate_fields(settings: Any, *, prefix: str | None = None) -> None:
    """Validate each field of the frozen dataclass `settings`, and replace it with the result of `validate_value`.

    Error messages start with `prefix`, which defaults to the class name. They omit the value of a field that has
    `repr=False`, because it can hold credentials. A default must already be in its validated form.
    """
    if prefix is None:
        prefix = f"{type(settings).__name__}: "
    annotations = _get_annotations(settings.__class__)
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value is not field.default:  # Compiling a validator for each default would delay the first batch.
            value = validate_value(field.name, value, annotations[field.name], prefix=prefix, is_secret=not field.repr)
            object.__setattr__(settings, field.name, value)


def validate_value(
    parameter: str, value: Any, annotation: Any, *, prefix: str = "", strict: bool = True, is_secret: bool = False
) -> Any:
    """Return `value` as the type `annotation`, or raise a `SettingsError` that names `parameter`.

    NumPy and torch scalars become built-in numbers, because settings are stored in JSON states. A collection becomes a
    tuple; a single item is accepted as a collection of one, and None as an empty one. A union takes its first matching
    member. With `strict=False`, strings such as "1e3" and "no" are also parsed, and a float can be infinite.
    """
    validator, description = _create_validator(annotation, repr(annotation), allow_infinity=not strict)
    try:
        return validator.validate_python(value, strict=strict)
    except ValidationError:
        raise_invalid_value(parameter, type(value) if is_secret else value, description, prefix=prefix)


def raise_invalid_value(parameter: str, value: Any, expected: str, *, prefix: str = "") -> NoReturn:
    """Raise the `SettingsError` "`parameter` must be `expected`, got `value`"."""
    message = f"{prefix}{parameter} must be {expected}, got {redact_setting(value)!r:.200}"
    raise SettingsError(message, parameter=parameter) from None


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the closest match for an unknown `name`, or with a list of `valid_names`."""
    valid_names = list(valid_names)
    if matches := difflib.get_close_matches(name, valid_names, 1):
        return f"Did you mean {matches[0]!r}?"
    return f"Valid names: {', '.join(valid_names[:_MAX_SUGGESTIONS]) or 'none'}"


def to_tuple(value: Any) -> Any:
    """Return an iterable as a tuple, None as `()` and a single item as `(item,)`. A mapping is returned unchanged."""
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return value
    is_single_item = isinstance(value, str | bytes) or not isinstance(value, Iterable) or _is_scalar_array(value)
    return (value,) if is_single_item else tuple(value)


class _Rule(NamedTuple):
    schema: core_schema.CoreSchema
    description: str
    """Completes the sentence "the parameter must be ..."."""


@cache
def _get_annotations(settings_class: Any) -> dict[str, Any]:
    return get_type_hints(settings_class, include_extras=True)


@cache
def _create_validator(annotation: Any, cache_key: str, allow_infinity: bool) -> tuple[SchemaValidator, str]:
    """`cache_key` distinguishes unions that compare equal but list their members in a different order."""
    schema, description = _build_rule(annotation)
    return SchemaValidator(schema, core_schema.CoreConfig(allow_inf_nan=allow_infinity)), description


def _build_rule(annotation: Any) -> _Rule:
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin is Annotated:
        return _build_annotated_rule(*arguments)
    if origin in (Union, UnionType):
        rules = [_build_rule(member) for member in arguments if member is not NoneType]
        schema: Any = core_schema.union_schema([rule.schema for rule in rules], mode="left_to_right")
        if NoneType in arguments:
            schema = core_schema.nullable_schema(schema)
        return _Rule(schema, ", or ".join(dict.fromkeys(rule.description for rule in rules)))
    if origin is Literal:
        description = " or ".join(map(repr, arguments))
        return _apply_before(_to_builtin, core_schema.literal_schema(list(arguments)), description)
    if origin is Any:
        return _Rule(core_schema.any_schema(), "any value")
    if origin in (int, float):
        return _build_number_rule(origin, Bounds())
    if origin is bool:
        return _apply_before(_to_bool, core_schema.bool_schema(), "True or False")
    if origin is str:
        return _Rule(core_schema.is_instance_schema(str), "a string")
    if origin is Callable:
        return _Rule(core_schema.callable_schema(), "a callable")
    if origin in (Mapping, dict):
        keys, values = map(_build_rule, arguments)
        description = "a mapping" if arguments[1] is Any else f"a mapping in which each value is {values.description}"
        return _apply_before(_to_dict, core_schema.dict_schema(keys.schema, values.schema), description)
    if origin is tuple and ... not in arguments:
        items = [_build_rule(argument) for argument in arguments]
        description = f"a list of {len(items)} items, each {items[0].description}"
        return _apply_before(to_tuple, core_schema.tuple_schema([item.schema for item in items]), description)
    if arguments and issubclass(origin, Collection):
        item = _build_rule(arguments[0])
        description = "a list" if arguments[0] is Any else f"a list in which each item is {item.description}"
        return _apply_before(to_tuple, core_schema.tuple_schema([item.schema], variadic_item_index=0), description)
    return _Rule(core_schema.is_instance_schema(origin), f"an instance of {origin.__name__}")


def _build_annotated_rule(base_type: Any, marker: Bounds | Convert, *outer_markers: Convert) -> _Rule:
    if isinstance(marker, Bounds):
        rule = _build_number_rule(base_type, marker)
    else:
        rule = _apply_before(marker.function, *_build_rule(base_type))
    for outer_marker in outer_markers:
        rule = _apply_before(outer_marker.function, *rule)
    return rule


def _build_number_rule(number_type: type, bounds: Bounds) -> _Rule:
    limits = {"gt" if bounds.exclude_minimum else "ge": bounds.minimum, "le": bounds.maximum}
    finite_limits: dict[str, Any] = {name: number_type(limit) for name, limit in limits.items() if math.isfinite(limit)}
    if number_type is int:
        return _apply_before(_to_builtin, core_schema.int_schema(**finite_limits), f"an integer{bounds}")
    schema = core_schema.float_schema(**finite_limits)
    return _apply_before(_to_builtin, schema, f"a number{bounds}")


def _apply_before(function: Callable[[Any], Any], schema: core_schema.CoreSchema, description: str) -> _Rule:
    return _Rule(core_schema.no_info_before_validator_function(function, schema), description)


def _is_scalar_array(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0


def _to_builtin(value: Any) -> Any:
    if _is_scalar_array(value):
        return value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _to_bool(value: Any) -> Any:
    value = _to_builtin(value)
    return bool(value) if isinstance(value, int) and value in (0, 1) else value


def _to_dict(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value
