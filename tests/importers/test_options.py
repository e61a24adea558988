"""`ImportOptions`: validation, normalization and command-line options."""

import dataclasses
import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from shardio import SettingsError
from shardio.cli.source_options import Sources, add_source_options
from shardio.importers.options import ImportOptions


def test_cli_exposes_every_option():
    app = typer.Typer()
    calls = []

    @app.command()
    @add_source_options
    def run_subcommand(sources: Sources, jobs: int = 1, *, import_options: ImportOptions):
        calls.append((sources, jobs, import_options))

    for arguments in ("a", "a b --jobs 2 --format csv --include x --include y --allow-commands --extra-audio-field t"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    expected_options = ImportOptions(format="csv", include=["x", "y"], allow_commands=True, extra_audio_fields="t")
    assert calls == [(["a"], 1, ImportOptions()), (["a", "b"], 2, expected_options)]
    parameter_names = {parameter.name for parameter in typer.main.get_command(app).params}
    assert parameter_names >= {field.name for field in dataclasses.fields(ImportOptions)}


def test_options_are_normalized_to_json_values():
    options = ImportOptions(audio_root=Path("/a"), include="*.wav")
    assert ImportOptions(**json.loads(json.dumps(dataclasses.asdict(options)))) == options
    assert options.include == ("*.wav",)


@pytest.mark.parametrize(
    ("parameter", "value", "expected_message"),
    [
        ("media", "Audio", "media must be 'audio' or 'features' or 'both', got 'Audio'"),
        ("audio_root", 5, "audio_root must be a string, got 5"),
        ("include", ["*.wav", None], "include must be a list in which each item is a string"),
        ("allow_commands", "no", "allow_commands must be True or False, got 'no'"),
    ],
)
def test_invalid_option_raises_with_its_parameter(parameter, value, expected_message):
    with pytest.raises(SettingsError, match=expected_message) as exception_info:
        ImportOptions(**{parameter: value})
    assert exception_info.value.parameter == parameter
