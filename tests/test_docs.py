"""The code and commands of the README and of docs/ run, and their links resolve.

A page's blocks run in order, in a copy of the directory that `tests/support/workspace.py` writes. If a new block reads
a file, add that file there.
"""

import ast
import doctest
import re
import shlex
import shutil
from contextlib import chdir
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

import shardio
from shardio.importers.registry import IMPORTERS
from tests.support.chats import write_chat_model
from tests.support.cli import invoke_cli
from tests.support.corpora import REPOSITORY_ROOT, generate_tone
from tests.support.workspace import WORKSPACE_KEYS, write_whisper_model, write_workspace

PAGE_PATHS = {
    path.stem: path for path in [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
}
GENERATED_PAGES = ("api", "cli")
# Each block of recipes.md is a separate program, and the examples of api.md are fragments. Both have their own tests.
SEQUENTIAL_PAGES = [name for name in PAGE_PATHS if name not in ("recipes", "api")]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LOCAL_LINK_PATTERN = re.compile(r"\[([^][]*)\]\((?!https?:)([^) ]+)\)")

# These replace resources that a test machine does not have.
SUBSTITUTIONS = {
    r"\bcuda\b(?![._])": "cuda" if torch.cuda.is_available() else "cpu",
    r"s3://": "store/",
    r" /data/": " store/",
    r"\{(0+)\.\.\d+\}": lambda match: f"{{{match[1]}..{1:0{len(match[1])}}}}",  # Limits a brace range to two shards.
    r"\$SLURM_ARRAY_TASK_ID": "0",
    r"shardio bench ": "shardio bench --seconds 0 ",
}
# A Python block or a command line that matches one of these patterns is not run.
SKIP_REASONS = {
    r"save_every": "requires two ranks: tests/trainers/test_recipes.py runs each block of trainers.md",
    r"^torchrun |^python tools/": "starts a script: test_examples.py, test_evaluate.py and test_hubert.py run those",
    r"--scheduler": "requires a Dask cluster",
    r"^(make|pip|uv|apt-get|git|cd|export) ": "configures the machine, or runs the tests",
    r"^python -m benchmarks": "takes many minutes",
}
# For each program of recipes.md, in order: a predicate on its global variables after it has run.
POSTCONDITIONS_BY_RECIPE = {
    "ctc": lambda scope: scope["loader"].epoch == 3 and 0 < scope["loss"] < float("inf"),
    "mix": lambda scope: scope["seen"].keys() == {"en", "de", "fr"},
    "whisper": lambda scope: scope["trainer"].state.global_step and 0 < scope["trainer"].evaluate()["eval_loss"] < 10,
    "crops": lambda scope: scope["audio"].shape == (2, 80_000) and scope["audio"][:, -100:].any(1).all(),
    "hubert": lambda scope: abs(scope["audio"].shape[1] / 320 - scope["labels"].shape[1]) <= 1,
    "tts": lambda scope: scope["mel"].shape == (len(scope["tokens"]), max(scope["frames"]), 80),
    "windows": lambda scope: scope["loader"].stats.samples == 3,
    "validation": lambda scope: scope["count"] == len(WORKSPACE_KEYS),
}


class CodeBlock(NamedTuple):
    path: Path
    line_offset: int
    language: str
    text: str


def read_code_blocks(page_name):
    path = PAGE_PATHS[page_name]
    page = path.read_text()
    return [
        CodeBlock(path, line_offset=page.count("\n", 0, match.start(2)), language=match[1], text=match[2])
        for match in CODE_BLOCK_PATTERN.finditer(page)
    ]


def compile_block(block):
    """Compile a Python block so that tracebacks show its line numbers in the page."""
    return compile("\n" * block.line_offset + block.text, block.path, "exec")


def run_block(block, namespace):
    text = block.text
    for pattern, replacement in SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    if block.language == "python" and is_runnable(text):
        for output_directory in re.findall(r'(?:Writer\(|pack\(\[.*\], )"([^"]+)"', text):
            remove_output_directory(output_directory)
        exec(compile_block(block._replace(text=text)), namespace)
    elif block.language == "yaml":
        Path("block.yaml").write_text(text)
        shardio.load_config("block.yaml")
    elif block.language in ("sh", "console"):
        prompt = r"\$ " if block.language == "console" else ""
        commands = re.findall(rf"^{prompt}([^#\s].*)", text.replace("\\\n", ""), re.MULTILINE)
        for command in filter(is_runnable, commands):
            run_command(command)


def is_runnable(text):
    """Return False if `text` matches a pattern of `SKIP_REASONS`. Fail if it would otherwise access a URL."""
    if any(re.search(pattern, text) for pattern in SKIP_REASONS):
        return False
    assert "://" not in re.sub(r"#.*", "", text), f"this would access the network. Add it to SUBSTITUTIONS:\n{text}"
    return True


def run_command(command):
    program, *arguments = shlex.split(command, comments=True)
    assert program == "shardio", f"only shardio commands are run. Add this one to SKIP_REASONS: {command}"
    stdout_path = None
    if ">" in arguments:
        *arguments, _, stdout_path = arguments
    subcommand, *paths = takewhile(lambda argument: not argument.startswith("--"), arguments)
    if subcommand in ("pack", "index") and len(paths) > 1 and "--append" not in arguments:
        remove_output_directory(paths[-1])
    result = invoke_cli(*arguments)
    if stdout_path:
        Path(stdout_path).write_text(result.stdout)


def remove_output_directory(directory):
    """Several examples write to the same directory, and none of them overwrites a corpus."""
    assert Path(directory).resolve().is_relative_to(Path.cwd()), f"{directory} is outside the test's directory"
    shutil.rmtree(directory, ignore_errors=True)


def train_step(batch, *arguments):
    """Simulate a low memory limit, so that `find_batch_sizes` ends quickly."""
    if isinstance(batch, dict) and batch["audio"].numel() > 1_000_000:
        raise torch.OutOfMemoryError


def read_prose(path):
    return CODE_BLOCK_PATTERN.sub("", path.read_text())


def list_anchors(path):
    """Return the anchor that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_valid_link(page_path, label, target):
    relative_path, _, anchor = target.partition("#")
    target_path = page_path.parent / relative_path if relative_path else page_path
    if not target_path.exists():
        return False
    if anchor:
        return anchor in list_anchors(target_path)
    is_symbol_link = target_path.suffix == ".py" and re.fullmatch(r"`[\w.]+(?<!\.py)`", label)
    if is_symbol_link:
        defined_names = {getattr(node, "name", None) for node in ast.walk(ast.parse(target_path.read_text()))}
        return defined_names.issuperset(label.strip("`").split("."))
    return True


@pytest.fixture(scope="module")
def workspace_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace")
    with chdir(directory):
        write_workspace()
    return directory


@pytest.fixture
def workspace(workspace_template, tmp_path, monkeypatch):
    """Make a copy of the workspace the working directory, and restore the global state that examples change."""
    monkeypatch.chdir(shutil.copytree(workspace_template, tmp_path / "workspace", symlinks=True))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with patch.dict(IMPORTERS):
        yield


@pytest.fixture
def namespace(workspace):
    """The global variables that examples use without defining them."""
    return {
        "__name__": "__main__",
        "shardio": shardio,
        "torch": torch,
        "train_step": train_step,
        "tokenizer": str.encode,
        "array": generate_tone(1),
    }


@pytest.mark.parametrize("page_name", SEQUENTIAL_PAGES)
def test_code_blocks_run(page_name, namespace):
    if page_name == "speech-llms":
        write_chat_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for block in read_code_blocks(page_name):
        run_block(block, namespace)


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("recipe", POSTCONDITIONS_BY_RECIPE)
def test_recipe_is_a_standalone_program(recipe):
    programs = [block for block in read_code_blocks("recipes") if block.language == "python"]
    programs_by_recipe = dict(zip(POSTCONDITIONS_BY_RECIPE, programs, strict=True))
    if recipe == "whisper":
        write_whisper_model("openai/whisper-tiny")  # transformers prefers a local directory to the Hub's repository.
    namespace = {"__name__": "__main__"}
    run_block(programs_by_recipe[recipe], namespace)
    assert POSTCONDITIONS_BY_RECIPE[recipe](namespace)


def test_api_reference_examples_compile(subtests):
    examples = [block for block in read_code_blocks("api") if block.language in ("python", "pycon")]
    assert examples
    for block in examples:
        if block.language == "pycon":
            statements = doctest.DocTestParser().get_examples(block.text)
            block = block._replace(text="".join(statement.source for statement in statements))
        with subtests.test(line=block.line_offset + 1):
            compile_block(block)


def test_example_importer_packs_its_segments(namespace):
    [block] = [block for block in read_code_blocks("importing") if "interview.labels" in block.text]
    run_block(block, namespace)
    samples = [(sample["key"], sample["text"], len(sample["audio"])) for sample in shardio.Corpus("corpus")]
    assert samples == [("interview@0.5", "hello", 8000), ("interview@1.25", "again", 28000)]


def test_every_format_and_import_option_is_documented():
    page = PAGE_PATHS["importing"].read_text()
    flags = [f"--{field.name.replace('_', '-').removesuffix('s')}" for field in fields(shardio.ImportOptions)]
    assert [name for name in [*IMPORTERS, *flags] if f"`{name}" not in page] == []


def test_links_resolve():
    assert PAGE_PATHS.keys() >= set(GENERATED_PAGES), "run `make docs`"
    links = [
        (path, label, target)
        for path in PAGE_PATHS.values()
        for label, target in LOCAL_LINK_PATTERN.findall(read_prose(path))
    ]
    assert links
    assert [(path.name, label, target) for path, label, target in links if not is_valid_link(path, label, target)] == []
