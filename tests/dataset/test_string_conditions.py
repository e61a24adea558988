"""`startswith`, `endswith` and `matches` in conditions, per row and vectorized."""

import random
from functools import partial

import pytest

from shardio import SettingsError
from shardio.corpus.expressions import Expression
from shardio.format.values import Values
from tests.dataset.test_column_scan import create_batch, generate_condition, generate_samples, get_outcome
from tests.support.cli import list_samples

TEXTS = ["", "a.c", "abc", "Élan 7", "語\n", "a" * 5000 + "!"]
METHOD_CALLS = [
    *("startswith('e')", "startswith('')", "startswith(('d', 'é'))", "startswith(())", "startswith('\\udcff')"),
    *("endswith('en')", "endswith(('語', '\\udcff'))", "matches('^.$')", "matches(r'\\pL\\pL')", "matches('')"),
]


@pytest.mark.parametrize(
    ("condition", "expected_indices"),
    [
        ("text.startswith('a.')", [1]),
        ("text.endswith(('.c', '7'))", [1, 3]),
        ("text.matches('a.c')", [1, 2]),
        (r"text.matches(r'(?i)^é\pL+ \d$')", [3]),
        ("text.matches('^$')", [0]),
        ("text.matches('^(a+)+$')", []),  # A backtracking engine would not finish.
    ],
)
def test_methods_select_the_same_samples_on_both_paths(condition, expected_indices):
    samples = [{"text": text} for text in TEXTS]
    expected = [index in expected_indices for index in range(len(TEXTS))]
    assert list(map(Expression(condition), samples)) == expected
    assert Expression(condition).evaluate_batch(create_batch(samples)).tolist() == expected


def test_random_conditions_match_per_row_evaluation():
    rng = random.Random(18)
    for _ in range(400):
        samples = generate_samples(rng)
        guard = rng.choice(["", "not ", "a and ", "a is None or ", f"{generate_condition(rng, 1)} and "])
        condition = Expression(f"{guard}a.{rng.choice(METHOD_CALLS)}")
        expected = get_outcome(partial(map, condition, samples))
        assert get_outcome(partial(condition.evaluate_batch, create_batch(samples))) == expected, condition.text


def test_guarded_method_stays_vectorized(monkeypatch):
    monkeypatch.setattr(Values, "to_list", pytest.fail)
    batch = create_batch([{"a": "en"}, {}, {"a": None}, {"a": "de"}])
    assert Expression("a and a.matches('^e')").evaluate_batch(batch).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("a.matches('(')", r"missing \).*RE2"),
        ("a.matches('(?=x)')", "without lookaround"),
        (r"a.matches(r'(x)\1')", "backreferences"),
        ("a.matches(b)", "one string literal"),
        ("a.startswith(1)", "one string literal"),
        ("a.endswith(['x'])", "or a tuple"),
        ("a.endswith('x', 1)", "one string literal"),
        ("re.search('x', a)", r"x\.matches"),
        ("a.lower()", "is not a field"),
    ],
)
def test_invalid_call_is_rejected_when_it_is_parsed(condition, message):
    with pytest.raises(SettingsError, match=message):
        Expression(condition)


@pytest.mark.parametrize(("fields", "message"), [({}, "is missing. Use `x and"), ({"a": 7}, "a string, got 7")])
def test_value_that_is_not_a_string_names_the_sample(fields, message):
    batch = create_batch([{"key": "first", "a": "x"}, {"key": "second", **fields}])
    with pytest.raises(SettingsError, match=f"'second'.*{message}"):
        Expression("not a.startswith('x')").evaluate_batch(batch)


def test_ls_selects_by_pattern(corpus):
    expected = [row for row in list_samples(corpus) if row["key"].endswith("7")]
    assert expected
    assert list_samples(corpus, "--where", "key.matches('7$')") == expected
