"""Range coalescing. Each item here is its own `(file, offset, size)` extent."""

from itertools import count

import pytest

from shardio.storage.ranges import CoalescedRead, coalesce_ranges


def iterate_reads(extents, **options):
    return coalesce_ranges(extents, lambda extent: extent, max_read_bytes=100, max_gap_bytes=5, **options)


@pytest.mark.parametrize(
    ("second_extent", "max_gap_fraction", "expected_bounds"),
    [
        (("a", 15, 10), 0, [(0, 25)]),
        (("a", 16, 10), 0, [(0, 10), (16, 26)]),
        (("a", 20, 10), 0.5, [(0, 30)]),
        (("a", 21, 10), 0.5, [(0, 10), (21, 31)]),
        (("a", 10, 90), 0, [(0, 100)]),
        (("a", 10, 91), 0, [(0, 10), (10, 101)]),
        (("a", 9, 10), 0, [(0, 10), (9, 19)]),
        (("b", 10, 10), 0, [(0, 10), (10, 20)]),
    ],
)
def test_read_is_extended_forwards_in_one_file_within_the_limits(second_extent, max_gap_fraction, expected_bounds):
    reads = iterate_reads([("a", 0, 10), second_extent], max_gap_fraction=max_gap_fraction)
    assert [(read.start, read.end) for read in reads] == expected_bounds


def test_alternating_files_are_coalesced_only_if_interleaved():
    extents = [("a", 0, 10), ("b", 0, 10), ("a", 10, 10)]
    assert [read.items for read in iterate_reads(extents)] == [[extent] for extent in extents]
    assert [read.items for read in iterate_reads(extents, interleaved=True)] == [extents[::2], [extents[1]]]


def test_item_without_an_extent_gets_its_own_read():
    assert list(iterate_reads([None, None], interleaved=True)) == [CoalescedRead([None]), CoalescedRead([None])]


def test_reads_are_yielded_lazily():
    reads = iterate_reads(("a", offset, 10) for offset in count(0, 10))
    assert len(next(reads).items) == 10
