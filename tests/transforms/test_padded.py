"""The functions of `shardio.transforms.padded`, with absolute and with relative lengths."""

import pytest
import torch

from shardio.transforms import padded
from tests.support.signals import generate_noise

ROWS = [torch.from_numpy(generate_noise(length, 3, seed=length)) - 1 for length in (4, 7, 2)]


@pytest.fixture(params=["frames", "relative"])
def batch(request):
    values, lengths = padded.pad_right(ROWS, value=torch.nan)
    return values, lengths if request.param == "frames" else padded.relative_lengths(lengths, 7)


def assert_rows_equal(batch, rows):
    torch.testing.assert_close(padded.unpad(*batch), rows)


def test_pad_right_pads_every_axis():
    values, lengths = padded.pad_right([torch.tensor([[1, 2]]), torch.tensor([[3], [4]])], value=-1)
    assert values.tolist() == [[[1, 2], [-1, -1]], [[3, -1], [4, -1]]]
    assert lengths.tolist() == [1, 2]
    assert padded.trim_to_shape(values, (2, 1, 1)).tolist() == [[[1]], [[3]]]


@pytest.mark.parametrize(("multiple", "width"), [(1, 7), (7, 7), (5, 10)])
def test_pad_to_multiple_rescales_relative_lengths(batch, multiple, width):
    values, lengths = padded.pad_to_multiple(*batch, multiple)
    assert (values.shape, lengths.dtype) == ((3, width, 3), batch[1].dtype)
    assert_rows_equal((values, lengths), ROWS)


def test_concatenate_removes_padding_between_segments(batch):
    values, lengths = batch
    concatenated = padded.concatenate([values, values.flip(0)], [lengths, lengths.flip(0)])
    assert concatenated[1].dtype == lengths.dtype
    assert_rows_equal(concatenated, [torch.cat(pair) for pair in zip(ROWS, ROWS[::-1], strict=True)])
    sliced = padded.concatenate(
        [values, values], [torch.tensor([3, 6, 1]), lengths], [lengths * 0, torch.tensor([1] * 3)]
    )
    assert_rows_equal(sliced, [torch.cat([row[:-1], row[1:]]) for row in ROWS])


@pytest.mark.parametrize(
    ("masked_reduce", "reduce"),
    [
        (padded.masked_mean, torch.mean),
        (padded.masked_std, torch.std),
        (padded.masked_min, torch.amin),
        (padded.masked_max, torch.amax),
    ],
)
def test_masked_statistics_ignore_padding(batch, masked_reduce, reduce):
    torch.testing.assert_close(masked_reduce(*batch), torch.stack([reduce(row, 0) for row in ROWS]))
    torch.testing.assert_close(masked_reduce(*batch, (1, -1)), torch.stack([reduce(row) for row in ROWS]))
    torch.testing.assert_close(masked_reduce(*batch, (0, 1), keepdim=True), reduce(torch.cat(ROWS), 0)[None, None])
    torch.testing.assert_close(masked_reduce(*batch, None), reduce(torch.cat(ROWS)))


def test_relative_lengths_are_exact_up_to_four_million_frames():
    lengths = torch.arange(3_900_000, 4_000_001)
    assert padded.in_frames(padded.relative_lengths(lengths, 4_000_000), 4_000_000).equal(lengths)
