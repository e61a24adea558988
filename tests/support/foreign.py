"""Write the samples of `corpora.generate_keys` in the formats of other tools. Each writer returns a source string."""

import webdataset

from tests.support.corpora import SAMPLE_RATE, encode_audio_file, generate_keys, get_expected_pcm, write_manifest

SAMPLES_PER_SHARD = 10


def write_webdataset(directory, sample_count, start=0, first_shard_id=0):
    """Write WebDataset tars, and return their brace pattern from shard 0."""
    directory.mkdir(parents=True, exist_ok=True)
    name_template = f"{directory}/shard-%06d.tar"
    with webdataset.ShardWriter(name_template, SAMPLES_PER_SHARD, start_shard=first_shard_id, verbose=0) as writer:
        for key in generate_keys(sample_count, start):
            audio = encode_audio_file(get_expected_pcm(key), "FLAC")
            writer.write({"__key__": key, "flac": audio, "json": {"text": f"text of {key}"}})
    last_shard_id = first_shard_id + (sample_count - 1) // SAMPLES_PER_SHARD
    return f"{directory}/shard-{{000000..{last_shard_id:06}}}.tar"


def write_shar(directory, sample_count):
    """Write a Lhotse Shar directory, and return its path."""
    import lhotse

    raw_directory = directory.with_name("raw for shar")
    write_manifest(raw_directory, sample_count)
    cuts = []
    for key in generate_keys(sample_count):
        recording = lhotse.Recording.from_file(raw_directory / f"audio/{key}.flac", key)
        duration = len(get_expected_pcm(key)) / SAMPLE_RATE
        supervision = lhotse.SupervisionSegment(key, key, 0, duration, text=f"text of {key}")
        cuts.append(lhotse.MonoCut(key, 0, recording.duration, 0, [supervision], recording=recording))
    directory.mkdir()
    lhotse.CutSet.from_cuts(cuts).to_shar(directory, {"recording": "original"}, shard_size=SAMPLES_PER_SHARD)
    return str(directory)


def write_nemo_manifest(directory, sample_count):
    """Write a NeMo manifest with one audio file per sample, and return its path."""
    return str(write_manifest(directory, sample_count))


SOURCE_WRITERS = {"webdataset": write_webdataset, "shar": write_shar, "nemo": write_nemo_manifest}
