"""The entry point: error reporting, lazy imports and the version."""

import subprocess
import sys

import pytest

import shardio
from shardio.cli import main
from tests.support.corpora import run_cli


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "absent"], "there is no corpus here"),
        (["verify", "absent"], "there is no corpus here"),
        (["index", "absent"], "the directory contains no shards"),
        (["info", "nonsense://a"], "Protocol not known"),
        (["info", "absent", "--storage-options", "{secret"], "is not JSON"),
        (["pack", "absent.jsonl", "out"], "absent.jsonl: no such file"),
        pytest.param(["index", __file__], "also pass DEST", id="index of a file without DEST"),
        (["pack", "a", "out", "--shard-size", "big"], "a size such as '256MB'"),
        (["pack", "a", "out", "--part", "3/3"], "must be < the part count"),
        (["pack", "-", "out", "--part", "0/2"], "read only once"),
        (["index", "a.tar", "--overwrite"], "only one path"),
        (["index", "a.tar", "."], "separate output directory"),
        (["index", "data", "data/index"], "separate output directory"),
        (["pack", "a", "out", "--append", "--overwrite"], "overwrite and append are mutually exclusive"),
    ],
)
def test_user_error_prints_one_line_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["shardio", *arguments])
    with pytest.raises(SystemExit, match="1"):
        main()
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_help_does_not_import_numpy_and_corpus_operations_do_not_import_torch():
    script = """
        import sys
        import shardio.cli
        print({"numpy", "pyarrow"} & set(sys.modules))
        import shardio.cli.annotation_files, shardio.cli.html_samples, shardio.corpus.expressions, shardio.packing.pack
        from shardio.corpus import corpus, metadata, writer
        from shardio.corpus.operations import annotate, describe, extract, rebuild, verify
        print("torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\nFalse\n"


def test_public_names_are_defined_in_the_package_and_errors_share_a_base_class():
    for name in shardio.__all__:
        value = getattr(shardio, name)
        module_name = getattr(value, "__module__", value.__name__)  # A subpackage has no `__module__`.
        assert module_name.startswith("shardio.")
        if name.endswith("Error"):
            assert issubclass(value, shardio.ShardioError)


def test_version_option_prints_the_version():
    assert run_cli("--version").stdout.strip() == shardio.__version__
