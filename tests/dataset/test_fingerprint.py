"""A cached token count is reused only while everything that the tokenizer depends on is unchanged."""

import os
import subprocess
import sys
import types

import pytest

from shardio import Buckets, Dataset, Tokens, Writer
from shardio.dataset.tokenizer import Tokenizer

HEADER = "import dataclasses, enum, functools, re, numpy\n"
FUNCTION = "def tokenize(text): return [0] * NUMBER\n"
# Each program defines `tokenize`, whose behavior depends on the text NUMBER.
PROGRAMS = {
    "lru_cache": "@functools.lru_cache(9)\n" + FUNCTION,
    "cached helper": "@functools.cache\ndef count(): return NUMBER\ntokenize = lambda text: [0] * count()",
    "wraps a library": "@functools.wraps(re.findall)\n" + FUNCTION,
    "decorator": "def decorate(inner): return functools.wraps(inner)(lambda text: inner(text))\n@decorate\n" + FUNCTION,
    "partial": "tokenize = functools.partial(lambda text, count: [0] * count, count=NUMBER)",
    "partial of a cache": FUNCTION + "tokenize = functools.partial(functools.cache(tokenize))",
    "default": "def tokenize(text, *, count=NUMBER): return [0] * count",
    "slice": "def tokenize(text): return text.encode()[:NUMBER]",
    "function attribute": "def tokenize(text): return [0] * tokenize.count\ntokenize.count = NUMBER",
    "pattern": "WORD = re.compile('.{NUMBER}')\ndef tokenize(text): return [0 for _ in WORD.findall(text)]",
    "set": "WORDS = {'a', 'b', 'c', 'NUMBER'}\ndef tokenize(text): return [text in WORDS, text in {'x', 'y', 'z'}]",
    "array": "TABLE = numpy.arange(NUMBER)\ndef tokenize(text): return numpy.copy(TABLE)",
    "enum": "class Size(enum.Enum): ONE = NUMBER\ndef tokenize(text): return [0] * Size.ONE.value",
    "method": "class A:\n def encode(self, text): return [0] * NUMBER\ntokenize = A().encode",
    "cached method": "class A:\n @functools.cache\n def __call__(self, text): return [0] * NUMBER\ntokenize = A()",
    "property": "class A:\n size = property(lambda _: NUMBER)\n def f(a, text): return [0] * a.size\ntokenize = A().f",
    "base class": "class A:\n @staticmethod\n def f(text): return [0] * NUMBER\nclass B(A): pass\n"
    "tokenize = lambda text: B.f(text)",
    "constructor": "class A:\n def __init__(self): self.ids = [0] * NUMBER\ntokenize = lambda text: A().ids",
    "dataclass": "@dataclasses.dataclass(frozen=True, slots=True)\nclass A:\n count: int\n"
    " def __call__(self, text): return [0] * self.count\ntokenize = A(NUMBER)",
    "file read once": "class A:\n def __init__(self): self.count = NUMBER or open('count')\n"
    " def __call__(self, text): return [0] * self.count\ntokenize = A()",
}
UNRELIABLE_PROGRAMS = {
    "file": "def tokenize(text): return open('vocabulary').read()",
    "path": "import pathlib\nPATH = pathlib.Path('vocabulary')\ndef tokenize(text): return PATH.read_bytes()",
    "environment": "import os\ndef tokenize(text): return os.environ['COUNT']",
    "environment object": "from os import environ\ndef tokenize(text): return environ['COUNT']",
    "late import": "def tokenize(text):\n import helpers\n return helpers.tokenize(text)",
    "user module": "import types\nhelpers = types.ModuleType('helpers')\ntokenize = lambda text: helpers.encode(text)",
    "lazy model": "from sentencepiece import SentencePieceProcessor\n@functools.cache\n"
    "def get_model(): return SentencePieceProcessor('model')\ntokenize = lambda text: get_model().encode(text)",
    "custom pickling": "class A:\n def __getstate__(self): return {}\n def __call__(self, text): pass\ntokenize = A()",
}


def create_tokenizer(program, number=1):
    module = types.ModuleType("__main__")
    exec(HEADER + program.replace("NUMBER", str(number)), vars(module))
    return module.tokenize


def compute_fingerprint(program, number=1):
    return Tokenizer(create_tokenizer(program, number)).compute_fingerprint([])


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_fingerprint_changes_with_the_behavior_and_not_with_line_numbers(program):
    fingerprint = compute_fingerprint(program)
    assert fingerprint
    assert compute_fingerprint("\n\n" + program) == fingerprint
    assert compute_fingerprint(program, 2) not in (fingerprint, None)


@pytest.mark.parametrize("program", UNRELIABLE_PROGRAMS.values(), ids=UNRELIABLE_PROGRAMS)
def test_tokenizer_with_undetectable_inputs_has_no_fingerprint(program):
    assert compute_fingerprint(program) is None


def test_fingerprints_are_equal_between_processes():
    script = f"""
from shardio.dataset.tokenizer import Tokenizer
for program in {list(PROGRAMS.values())!r}:
    namespace = {{"__name__": "__main__"}}
    exec({HEADER!r} + program.replace("NUMBER", "1"), namespace)
    print(Tokenizer(namespace["tokenize"]).compute_fingerprint([]))
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert output.stdout.split() == list(map(compute_fingerprint, PROGRAMS.values()))


def test_edited_tokenizers_and_filters_select_samples_by_their_new_code(tmp_path):
    with Writer(tmp_path) as writer:
        for index in range(300):
            writer.write(str(index), text="zebra" if index == 299 else "horse")
    program = "@functools.cache\ndef tokenize(text): return [0] * (NUMBER if text == 'zebra' else 1)"
    for token_count, expected_size in [(1, 300), (9, 299), (1, 300)]:
        tokenize = create_tokenizer(program, token_count)
        dataset = Dataset(tmp_path, tokens=Tokens(tokenize, batch_tokens=5), buckets=Buckets(drop_outliers=True))
        assert len(dataset.index) == expected_size
        dataset = Dataset(tmp_path, batch_size=1, filters=[lambda sample, f=tokenize: len(f(sample["text"])) < 5])
        assert len(dataset.index) == expected_size
