"""Builders of test files and archives. A *content* is bytes, text, or a list of rows to encode as JSON Lines."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import pyarrow.parquet

_COMPRESSOR_BY_TAR_MODE = {
    "w": bytes,
    "w:": bytes,
    "w:gz": gzip.compress,
    "w:bz2": bz2.compress,
    "w:xz": lzma.compress,
}
_TAR_END_MARKER = bytes(2 * tarfile.BLOCKSIZE)
_ZIP_METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def encode_npy(array):
    """Return `array` as the bytes of a `.npy` file."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def encode_content(content):
    """Return a content as bytes."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    return content.encode() if isinstance(content, str) else content


def write_files(directory, contents):
    """Write `contents`, a dict of relative path to content, under `directory`. Return the first file's path."""
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_content(content))
    return directory / next(iter(contents))


def build_tar(members, format=tarfile.PAX_FORMAT):
    """Return a tar archive that is not padded to a full record.

    `members` is a dict of name to content, or a list of such pairs if names repeat.
    """
    pairs = members.items() if isinstance(members, dict) else members
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, content in pairs:
            data = encode_content(content)
            info = tarfile.TarInfo(name)
            info.size = len(data)
            info.mtime = 0.5  # A fractional mtime forces a PAX header.
            archive.addfile(info, io.BytesIO(data))
        return buffer.getvalue() + _TAR_END_MARKER


def write_tar(path, members, mode="w"):
    """Write `build_tar(members)` to `path`, compressed as the `tarfile.open` `mode` specifies. Return `path`."""
    compress = _COMPRESSOR_BY_TAR_MODE[mode]
    path.write_bytes(compress(build_tar(members)))
    return path


def build_zip(members):
    """Return a zip archive of exactly four `members`, each with a different compression method."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for (name, content), method in zip(members.items(), _ZIP_METHODS, strict=True):
            archive.writestr(zipfile.ZipInfo(name), encode_content(content), method)
    return buffer.getvalue()


def build_parquet(columns):
    """Return an uncompressed Parquet file of `columns`, a dict of name to values."""
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, compression="none")
    return buffer.getvalue()
