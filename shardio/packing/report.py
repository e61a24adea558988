"""Report bad rows, in `bad-samples.jsonl` and in error messages."""

from collections.abc import Sequence

from shardio.format.layout import BAD_SAMPLES_FILE
from shardio.format.rows import encode_json
from shardio.importers.record import ErrorCode, Problem
from shardio.storage.store import Store

_MAX_LISTED_PROBLEMS = 5


def write_report(store: Store, problems: Sequence[Problem]) -> None:
    """Write one JSON line per problem. If there are none, remove the report of an earlier run."""
    if not problems:
        store.remove_files([BAD_SAMPLES_FILE])
        return
    lines = (encode_json(_to_report_row(problem)) + b"\n" for problem in problems)
    store.write_file(BAD_SAMPLES_FILE, b"".join(lines))


def format_problems(problems: Sequence[Problem], report_url: str) -> str:
    """Return the number of `problems` and the location of their report, followed by the first few, one per line."""
    noun = "row" if len(problems) == 1 else "rows"
    lines = [f"{len(problems):,} bad {noun}, listed in {report_url}:"]
    lines += [f"  {problem}" for problem in problems[:_MAX_LISTED_PROBLEMS]]
    return "\n".join(lines)


def format_missing_file_hint(problems: Sequence[Problem], option: str) -> str:
    """Return advice to set the audio root with `option`, ending in a space, or "" if no file is missing."""
    paths = [problem.path for problem in problems if problem.code == ErrorCode.MISSING_FILE and problem.path]
    if not paths:
        return ""
    if len(paths) == 1:
        summary = f"1 row references a missing file, {paths[0]}"
    else:
        summary = f"{len(paths):,} rows reference missing files, such as {paths[0]}"
    return f"{summary}. If the paths are relative to another directory, pass {option}. "


def format_remedy(problems: Sequence[Problem], key_option: str, skip_option: str, prefix_option: str = "") -> str:
    """Return how to resolve `problems`. Skipping is not advised for duplicate keys, whose rows are valid.

    The options are the caller's spellings of `key_field`, `skip_bad` and, if the sources have corpora, `prefix_keys`.
    """
    has_duplicates = any(problem.code == ErrorCode.DUPLICATE_KEY for problem in problems)
    if has_duplicates and prefix_option:
        return (
            f"Keys must be unique. Pass {prefix_option} to prefix each key with the name of its corpus or, if these "
            f"are the same samples, {skip_option} to keep the first of each"
        )
    if has_duplicates:
        return (
            f"Keys must be unique. Remove any repeated source, or set {key_option} to a field with unique values, "
            "or to '' to append the row number to each key"
        )
    return f"Fix the rows or pass {skip_option}"


def _to_report_row(problem: Problem) -> dict[str, object]:
    return {"source": problem.source, "line": problem.line, "path": problem.path, "cause": problem.cause}
