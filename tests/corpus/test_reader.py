"""The rows that `SampleReader.prefetch` parses."""

import numpy as np
import pytest

from shardio import RemoteOptions
from shardio.corpus import reader as reader_module
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.reader import SampleReader
from shardio.format.schema import parse_row_lines


@pytest.mark.parametrize(("keep_prefetched_rows", "expected_parse_count"), [(True, 11), (False, 14)])
def test_prefetched_rows_are_kept_only_on_request(http_server, monkeypatch, keep_prefetched_rows, expected_parse_count):
    index = ConcatIndex(http_server.url, None, RemoteOptions())
    row_ids = np.array([7, 2, 7, 5], np.uint32)
    with SampleReader(index) as reader:
        expected = reader.read_rows(row_ids)
    parsed_lines = []

    def record_lines(lines):
        parsed_lines.extend(lines)
        return parse_row_lines(lines)

    monkeypatch.setattr(reader_module, "parse_row_lines", record_lines)
    with SampleReader(index, keep_prefetched_rows=keep_prefetched_rows) as reader:
        reader._prefetch_rows(np.arange(10, dtype=np.uint32))
        assert reader.read_rows(row_ids) == expected
    assert len(parsed_lines) == expected_parse_count
