"""Parsing of the `.npy` tables."""

import io

import numpy as np
import pytest

from shardio.errors import CorruptDataError
from shardio.format.manifest import Manifest
from shardio.format.tables import parse_table
from shardio.storage import open_store


def encode_table(table, npy_version):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, table, npy_version)
    return buffer.getvalue()


@pytest.mark.parametrize("unsupported_version", [(2, 0), (3, 0)])
def test_parse_table_accepts_only_npy_version_1_0(corpus, unsupported_version):
    manifest = Manifest.read(open_store(corpus))
    frame_counts = np.arange(120, dtype="<u4")

    table = parse_table("frames/audio", encode_table(frame_counts, (1, 0)), manifest)
    assert np.array_equal(table, frame_counts)
    with pytest.raises(CorruptDataError, match=r"not a \.npy file of version 1\.0"):
        parse_table("frames/audio", encode_table(frame_counts, unsupported_version), manifest)
