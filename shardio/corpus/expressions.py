"""Conditions on a sample's fields in Python syntax, such as `lang in ["en", "de"] and wer < 0.2`.

A condition is parsed into a tree over a fixed set of operators. It is never passed to `eval`. The functions here define
the operators. A scan uses their equivalents in `kernels` if it can, and otherwise calls them once per distinct value.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.errors import SettingsError

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

Evaluator = Callable[[Mapping[str, Any]], Any]

_MAX_CHARACTERS = 100_000
_SINGLETONS = ("None", "True", "False")
_EXAMPLE = 'lang == "en" and duration < 20'


def _propagate_none(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to return None, which is false, if any operand is None. SQL treats NULL in the same way."""
    return lambda *operands: None if None in operands else function(*operands)


def _require_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute_result(*operands: Any) -> Any:
        if not all(isinstance(operand, int | float) for operand in operands):
            raise TypeError(f"arithmetic requires numbers, got {operands!r:.60}")
        if function is operator.truediv and not operands[1]:
            return None
        return function(*operands)

    return _propagate_none(compute_result)


def _is_member(item: Any, container: Any) -> bool:
    """A missing container has no members, and a missing item is a member only of a list that contains None."""
    if container is None or (item is None and isinstance(container, str)):
        return False
    return item in container


def _require_string(method: str, function: Callable[[str, Any], bool]) -> Callable[[Any, Any], bool]:
    """A missing value is an error: if it were false, `not text.startswith(...)` would select it unnoticed."""

    def compute_result(value: Any, argument: Any) -> bool:
        if value is None:
            raise TypeError(f"{method}() requires a string, but the value is missing. Use `x and x.{method}(...)`")
        if not isinstance(value, str):
            raise TypeError(f"{method}() requires a string, got {value!r:.60}")
        return function(value, argument)

    return compute_result


def _matches_pattern(text: str, pattern: str) -> bool:
    from shardio.corpus import kernels

    return kernels.matches_pattern(text, pattern)


_OPERATORS: dict[type | str, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Not: operator.not_,
    ast.Lt: _propagate_none(operator.lt),
    ast.LtE: _propagate_none(operator.le),
    ast.Gt: _propagate_none(operator.gt),
    ast.GtE: _propagate_none(operator.ge),
    ast.In: _is_member,
    ast.NotIn: lambda item, container: not _is_member(item, container),
    ast.Add: _require_numbers(operator.add),
    ast.Sub: _require_numbers(operator.sub),
    ast.Mult: _require_numbers(operator.mul),
    ast.Div: _require_numbers(operator.truediv),
    ast.USub: _require_numbers(operator.neg),
    ast.Call: _propagate_none(len),
    ast.Subscript: _propagate_none(
        lambda container, key: container.get(key) if isinstance(container, dict) else container[key]
    ),
    "startswith": _require_string("startswith", str.startswith),
    "endswith": _require_string("endswith", str.endswith),
    "matches": _require_string("matches", _matches_pattern),
}
_EVALUATION_ERRORS = (TypeError, ValueError, IndexError, OverflowError)


class _Node(NamedTuple):
    """A subexpression, with the fields that it reads. `kind` is its operator's `ast` class, or a method name."""

    kind: type | str
    evaluate: Evaluator
    names: frozenset[str] = frozenset()
    operands: tuple[_Node, ...] = ()


class Expression:
    """A predicate on a sample.

    Attributes:
        text: The source text.
        names: The fields that it reads.
        has_pattern: Whether it uses `matches`, which is slow per row, because each call compiles the pattern.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > _MAX_CHARACTERS:
            raise SettingsError(f"a condition must have at most {_MAX_CHARACTERS:,} characters, got {len(text):,}")
        try:
            self._root = _compile_node(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
            cause = error.msg if isinstance(error, SyntaxError) else error
            raise SettingsError(f"cannot parse the condition {text!r:.200}: {cause}. Example: {_EXAMPLE}") from None
        self.names = set(self._root.names)
        self.has_pattern = _has_pattern(self._root)

    def __call__(self, sample: Mapping[str, Any]) -> bool:
        try:
            return bool(self._root.evaluate(sample))
        except _EVALUATION_ERRORS as error:
            raise SettingsError(f"the condition {self.text!r} fails on sample {sample.get('key')!r}: {error}") from None

    def evaluate_batch(self, batch: MetadataBatch) -> NDArray[np.bool_]:
        """Return the result for each sample of `batch`, or raise the error of the first one that fails."""
        from shardio.corpus import kernels

        # Only the complete condition decides whether an error in an operand counts, and for which sample first.
        with suppress(kernels.NoKernelError, *_EVALUATION_ERRORS):
            return _evaluate_mask(self._root, batch)
        return batch.map_distinct(self, sorted(self.names), bool)


def _has_pattern(node: _Node) -> bool:
    return node.kind == "matches" or any(map(_has_pattern, node.operands))


def _evaluate_mask(node: _Node, batch: MetadataBatch) -> NDArray[np.bool_]:
    """Return the truth of `node` for each sample. If an operand of `and` or `or` fails, short-circuit as in Python."""
    from shardio.corpus import kernels

    try:
        return kernels.to_mask(_evaluate_operand(node, batch), batch.length)
    except _EVALUATION_ERRORS:
        if node.kind not in (ast.And, ast.Or):
            raise
    is_conjunction = node.kind is ast.And
    mask = np.full(batch.length, is_conjunction)
    for operand in node.operands:
        undecided_indices = np.flatnonzero(mask == is_conjunction)
        if len(undecided_indices):
            mask[undecided_indices] = _evaluate_mask(operand, batch.take(undecided_indices))
    return mask


def _evaluate_operand(node: _Node, batch: MetadataBatch) -> Any:
    """Return the value of `node` for each sample of `batch`, as an operand of `kernels`."""
    from shardio.corpus import kernels
    from shardio.format.values import Values

    if not node.names:
        return kernels.convert_constant(node.evaluate({}))
    if node.kind is ast.Name:
        return kernels.convert_values(batch.get_values(*node.names))
    if kernel := kernels.KERNELS.get(node.kind):
        with suppress(kernels.NoKernelError):
            return kernel(*[_evaluate_operand(operand, batch) for operand in node.operands])
    group_ids, first_indices = batch.group_samples(node.names)
    results = list(map(node.evaluate, batch.take(first_indices).to_rows(node.names)))
    return kernels.convert_values(Values.from_list(results)).take(group_ids)


def _compile_node(node: ast.expr) -> _Node:
    match node:
        case ast.Name(name):
            return _Node(ast.Name, lambda sample: sample.get(name), frozenset([name]))
        case ast.Constant() | ast.List() | ast.Tuple() | ast.Set():
            value = ast.literal_eval(node)
            return _Node(ast.Constant, lambda sample: value)
        case ast.BoolOp(boolean_operator, operands):
            return _compile_operator(type(boolean_operator), *operands)
        case ast.Compare(left, comparisons, [middle, *rest]) if rest:  # `a < b < c` is `a < b and b < c`.
            first = ast.Compare(left, comparisons[:1], [middle])
            return _compile_operator(ast.And, first, ast.Compare(middle, comparisons[1:], rest))
        case ast.Compare(_, [ast.Is() | ast.IsNot()], [right]) if ast.unparse(right) not in _SINGLETONS:
            raise ValueError("`is` is only for None, True and False. Use == or !=")
        case ast.Compare(left, [ast.In() | ast.NotIn() as membership], [ast.List(items) | ast.Tuple(items)]) if all(
            isinstance(item, ast.Constant) for item in items
        ):  # A set avoids a linear search per sample.
            return _compile_operator(type(membership), left, ast.Set(items))
        case ast.Compare(left, [binary], [right]) | ast.BinOp(left, binary, right) if type(binary) in _OPERATORS:
            return _compile_operator(type(binary), left, right)
        case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
            return _compile_operator(type(unary), operand)
        case ast.Subscript(container, key):
            return _compile_operator(ast.Subscript, container, key)
        case ast.Call(ast.Name("len"), [operand], []):
            return _compile_operator(ast.Call, operand)
        case ast.Call(ast.Attribute(operand, method), arguments, []) if method in _OPERATORS:
            _validate_method_arguments(method, arguments)
            return _compile_operator(method, operand, *arguments)
    raise ValueError(
        f"`{ast.unparse(node)}` is not a field, a value, a comparison, arithmetic, len(x), x.startswith('a'), "
        "x.endswith('a') or x.matches(r'pattern')"
    )


def _validate_method_arguments(method: str, arguments: list[ast.expr]) -> None:
    match method, arguments:
        case "matches", [ast.Constant(str(pattern))]:
            _matches_pattern("", pattern)  # Raises if the pattern is invalid.
        case "matches", _:
            raise ValueError("matches() takes one string literal, the pattern")
        case _, [ast.Constant(str())]:
            pass
        case _, [ast.Tuple(items)] if all(isinstance(getattr(item, "value", None), str) for item in items):
            pass
        case _:
            raise ValueError(f"{method}() takes one string literal, or a tuple of them")


def _compile_operator(kind: type | str, *operand_nodes: ast.expr) -> _Node:
    operands = tuple(map(_compile_node, operand_nodes))
    names = frozenset[str]().union(*(operand.names for operand in operands))
    evaluators = [operand.evaluate for operand in operands]
    if kind in (ast.And, ast.Or):
        combine = all if kind is ast.And else any
        return _Node(kind, lambda sample: combine(evaluate(sample) for evaluate in evaluators), names, operands)
    function = _OPERATORS[kind]
    return _Node(kind, lambda sample: function(*[evaluate(sample) for evaluate in evaluators]), names, operands)
