"""MP3 that is resampled by the device stages, compared with the host's result."""

import io

import numpy as np
import pytest
import soundfile
import torch

from shardio import Dataset, Loader, Writer
from shardio.loading import loader
from shardio.loading.transfer import Transfer
from shardio.transforms import Speed, Truncate
from tests.support.corpora import SAMPLE_RATE

MIN_SNR_DB = 55


class CpuAsDevice(Transfer):
    """Divides the stages as a CUDA device does."""

    is_async = True
    transforms_on_device = True


@pytest.fixture(scope="module")
def mixed_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    rng = np.random.default_rng(0)
    encodings = [("MP3", 48000, 1), ("MP3", 44100, 2), ("MP3", 16000, 1), ("MP3", 8000, 1), ("FLAC", 48000, 1)]
    with Writer(directory) as writer:
        for index, (container, rate, channel_count) in enumerate(encodings * 3):
            file = io.BytesIO()
            noise = rng.normal(0, 0.1, (int(rate * rng.uniform(0.2, 1)), channel_count))
            soundfile.write(file, noise, rate, format=container)
            writer.write(f"{container}-{rate}-{index}", file.getvalue())
    return directory


@pytest.mark.parametrize("transforms", [[], [Truncate(0.6), Speed()]])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_device_result_is_close_to_that_of_the_host(mixed_corpus, monkeypatch, device, transforms):
    dataset = Dataset(mixed_corpus, batch_size=15, sample_rate=SAMPLE_RATE, transforms=transforms)
    [expected] = Loader(dataset)
    if device == "cpu":
        monkeypatch.setattr(loader, "create_transfer", lambda *_: CpuAsDevice())
    [actual] = Loader(dataset, device=device)

    assert actual["audio_lens"].cpu().equal(expected["audio_lens"])
    for key, row, expected_row, length in zip(
        actual["key"], actual["audio"].cpu(), expected["audio"], expected["audio_lens"], strict=True
    ):
        assert not row[length:].any()
        assert (row - expected_row).norm() <= expected_row.norm() * 10 ** (-MIN_SNR_DB / 20)
        if not transforms:
            assert row.equal(expected_row) == key.startswith(("FLAC", "MP3-16000"))
