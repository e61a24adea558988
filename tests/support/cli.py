"""Run the CLI in the test's process, which is faster than `run_cli` and lets exceptions propagate."""

import json

from typer.testing import CliRunner

from shardio.cli import app


def invoke_cli(*arguments, stdin=None, expected_status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == expected_status, f"{arguments}\n{result.output}"
    return result


def get_json_report(*arguments, expected_status=0):
    """Return the parsed output of a subcommand with `--json`."""
    return json.loads(invoke_cli(*arguments, "--json", expected_status=expected_status).stdout)


def list_samples(*arguments):
    """Return the rows that `shardio ls` prints."""
    return [json.loads(line) for line in invoke_cli("ls", *arguments).stdout_bytes.splitlines()]
