"""Ways of passing a config that are easy to get wrong."""

import json

import pytest
from typer.testing import CliRunner

from shardio import Loader, SettingsError, load_config
from shardio.cli import app


def get_command_output(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_loader_over_a_config_dataset_has_all_its_settings(project):
    config = load_config(project / "evaluation.yaml", {"loader": {"device": "meta", "prefetch": 7, "num_threads": 5}})
    loader = Loader(config.dataset())
    assert "device='meta', num_threads=5, prefetch=7" in repr(loader)
    assert "device='cpu', num_threads=5, prefetch=0" in repr(Loader(config.dataset(), device="cpu", prefetch=0))
    assert "device='cpu', num_threads=5, prefetch=7" in repr(config.loader(device=None))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["loader:\n\tprefetch: 1", "seed: 1\n\tshuffle: no", "filters:\n  \t- wer < 1"])
def test_tab_in_indentation_is_named(tmp_path, text, encoding):
    (tmp_path / "config.yaml").write_text(text, encoding)
    with pytest.raises(SettingsError, match=r"config\.yaml, line 2: the indentation has a tab.*Replace it with spaces"):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize("file_name", ["config.yaml", "config.json"])
@pytest.mark.parametrize("command", ["plan", "bins"])
def test_config_is_accepted_as_a_positional_argument(project, tmp_path, command, file_name):
    path = tmp_path / file_name
    path.write_text(json.dumps({"corpus": str(project / "data/no"), "batch_size": 3}))
    for corpora in ([], [project / "data/de"]):
        assert get_command_output(command, path, *corpora) == get_command_output(command, "-c", path, *corpora)
