"""Random mutations of files and JSON documents, for fuzz tests."""

import copy
import json
import re
import struct
import tarfile

from tests.support.files import encode_content

EDGE_CASE_BYTES = [
    *(b"", b"-1", b"0", b"1e400", b"nan", b"1e-9", b"9" * 5, b"9" * 10, b"9" * 20, b"9" * 5000, "²٣".encode()),
    *(b"\0", b"\xff", b"\r", b"\n", b"\t", b" ", b'"', b",", b"|", b":", b"[" * 3000, b"x" * 200_000),
    *(struct.pack("<i", value) for value in (0, 1, -1, 2**31 - 1, 2**29, -(2**31))),
]
EDGE_CASE_VALUES = [
    *(None, True, 0, -1, 1, 1e-9, 99999, 2**31, 10**30, 1e308, float("nan"), float("inf"), "", "x", "\0", "\ud800"),
    *([], {}, [[]], [None], [-1], ["x"], [{}], {"x": 1}, json.loads("[" * 150 + "]" * 150)),
]

_TAR_MAGIC = slice(257, 262)
_TAR_CHECKSUM = slice(148, 156)
_PATH_TRAVERSAL_TOKENS = (b"/", b"~", b"..")


def mutate_bytes(rng, data):
    """Apply one bit flip, overwrite, deletion, insertion or token replacement. Offsets are biased towards headers."""
    max_offset = min(len(data), rng.choice([64, 512, len(data), len(data)]))
    offset = rng.randrange(max_offset + 1)
    replacement = rng.choice(EDGE_CASE_BYTES)
    prefix = data[:offset]
    suffix = data[offset:]
    match rng.randrange(7):
        case 0:
            return prefix + bytes(byte ^ (1 << rng.randrange(8)) for byte in suffix[:1]) + suffix[1:]
        case 1:
            replacement = replacement[:8]
            return prefix + replacement + suffix[len(replacement) :]
        case 2:
            return prefix + suffix[rng.choice([1, 8, 512, len(data)]) :]
        case 3:
            return prefix + rng.choice([replacement, suffix[:512]]) + suffix
        case _:
            return _replace_token(rng, data, replacement)


def mutate_json(rng, document):
    """Return a copy of `document` in which one value, at any depth, is replaced or removed."""
    document = copy.deepcopy(document)
    locations = _list_json_locations(document)
    container, key = rng.choice(locations)
    other_container, other_key = rng.choice(locations)
    off_by_one = container[key] + 1 if type(container[key]) is int else 0
    candidates = [*EDGE_CASE_VALUES, *[other_container[other_key]] * 5, off_by_one]
    container[key] = copy.deepcopy(rng.choice(candidates))
    if rng.random() < 0.2:
        del container[key]
    return document


def update_tar_checksums(data):
    """Recompute the checksum of each tar header, so that `tarfile` does not reject a mutated header outright."""
    data = bytearray(data)
    for offset in range(0, len(data) - tarfile.BLOCKSIZE + 1, tarfile.BLOCKSIZE):
        header = data[offset : offset + tarfile.BLOCKSIZE]
        if header[_TAR_MAGIC] == b"ustar":
            header[_TAR_CHECKSUM] = b" " * 8
            header[_TAR_CHECKSUM] = b"%06o\0 " % sum(header)
            data[offset : offset + tarfile.BLOCKSIZE] = header
    return bytes(data)


def mutate_content(rng, content):
    """Return `content`, encoded and mutated.

    The result never has more path traversal tokens than `content`, whose paths all stay inside their directory.
    """
    original = encode_content(content)
    while True:
        if isinstance(content, list) and rng.random() < 0.7:
            data = encode_content(mutate_json(rng, content))
        else:
            data = mutate_bytes(rng, original)
            if rng.random() < 0.3:
                data = mutate_bytes(rng, data)
            if rng.random() < 0.7:
                data = update_tar_checksums(data)
        if all(data.count(token) <= original.count(token) for token in _PATH_TRAVERSAL_TOKENS):
            return data


def mutate_one_file(rng, files):
    """Return `{name: mutated content}` for a random one of `files`."""
    name = rng.choice(sorted(files))
    return {name: mutate_content(rng, files[name])}


def _replace_token(rng, data, replacement):
    pattern = rng.choice([rb"\d+", rb"\w+"])
    spans = [match.span() for match in re.finditer(pattern, data)]
    start, end = rng.choice(spans or [(0, 0)])
    if rng.random() < 0.5:  # A replacement of equal length keeps later offsets valid, so a parser reads further.
        first_byte = rng.choice([b"", b"-", b"1", b"\xff", b"\x80"])
        replacement = first_byte.ljust(end - start, rng.choice([b"7", b"0", b"\xff"]))
    return data[:start] + replacement + data[end:]


def _list_json_locations(document):
    """Return `(container, key or index)` for every value in `document`, breadth first."""
    locations = []
    containers = [document]
    for container in containers:
        keys = container if isinstance(container, dict) else range(len(container))
        for key in keys:
            locations.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    return locations
