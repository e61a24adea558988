"""Text output. Results go to stdout; progress and messages go to stderr."""

import sys

from shardio.redaction import escape_control_characters

_SIZE_UNITS = ("B", "kB", "MB", "GB", "TB")


def print_stdout(message: object) -> None:
    print(escape_control_characters(str(message)))


def print_stderr(message: object) -> None:
    print(escape_control_characters(str(message)), file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(byte_count: int) -> str:
    exponent = min(len(_SIZE_UNITS) - 1, (len(str(byte_count)) - 1) // 3)
    return f"{byte_count / 1000**exponent:.1f} {_SIZE_UNITS[exponent]}"


def format_table(rows: dict[str, str]) -> list[str]:
    return [f"{name:<14}{value}" for name, value in rows.items()]
