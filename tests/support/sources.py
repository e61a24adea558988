"""A minimal valid source in each import format, as the seed for corruption tests."""

import gzip
import lzma
import struct
import tarfile

import lilcom
import numpy as np
import pyarrow

from tests.support.corpora import SAMPLE_RATE, encode_audio_file, generate_tone
from tests.support.files import build_parquet, build_tar, build_zip, encode_content, encode_npy
from tests.support.media import ENCODERS


def create_ark_files(entry):
    return {"feats.scp": "u a.ark:2[0:1]\n", "a.ark": b"u " + entry}


WAV = encode_audio_file(generate_tone(0.25))
TINY_WAV = encode_audio_file(generate_tone(0.002))
MATRIX = np.ones((25, 2), np.float32)
LILCOM_BYTES = lilcom.compress(MATRIX.copy())
COMPANION_FILES = {
    "a.wav": WAV,
    "b.wav": encode_audio_file(np.stack([generate_tone(0.25)] * 2, 1)),
    "clips/a.wav": WAV,
    "wavs/a.wav": WAV,
    "a.npy": encode_npy(MATRIX),
    "a.llc": LILCOM_BYTES,
}
"""The audio and array files that the manifests of `SOURCES` refer to."""
ARCHIVE_MEMBERS = {
    "a.wav": TINY_WAV,
    "a.json": [{"text": "hello"}],
    "b" * 120 + ".wav": TINY_WAV,
    "b" * 120 + ".txt": "again",
}

SEGMENT_TIMES = {"start": 0.05, "duration": 0.1}
RECORDING_SOURCE = {"type": "file", "channels": [0, 1], "source": "b.wav"}
RECORDING = {
    "id": "r",
    "sources": [RECORDING_SOURCE],
    "sampling_rate": SAMPLE_RATE,
    "num_samples": 4000,
    "duration": 0.25,
}
SUPERVISION = {
    "id": "s",
    "recording_id": "r",
    **SEGMENT_TIMES,
    "text": "hi",
    "alignment": {"word": [["hi", 0.1, 0.05]]},
}
STORED_ARRAY = {"storage_type": "numpy_files", "storage_path": "", "storage_key": "a.npy", "shape": [25, 2]}
FEATURES = {
    "storage_type": "lilcom_chunky",
    "storage_path": "a.llc",
    "storage_key": f"0,{len(LILCOM_BYTES)}",
    "start": 0,
    "duration": 0.25,
    "sampling_rate": SAMPLE_RATE,
    "frame_shift": 0.01,
    "num_frames": 25,
    "recording_id": "r",
}
CUT = {
    "id": "c",
    "type": "MonoCut",
    **SEGMENT_TIMES,
    "channel": 1,
    "supervisions": [SUPERVISION],
    "recording": RECORDING,
}
CUSTOM_FIELDS = {
    "clean": RECORDING,
    "codes": {"array": STORED_ARRAY, "temporal_dim": 0, "frame_shift": 0.01, "start": 0},
}
TRANSFORMS = [{"name": "Speed", "kwargs": {"factor": 1.1}}, {"name": "Volume", "kwargs": {"factor": 0.5}}]
TRACKS = [{"cut": CUT}, {"cut": CUT | {"recording": RECORDING | {"transforms": TRANSFORMS}}, "offset": 0.1, "snr": 10}]
NEMO_ROW = {"audio_filepath": "a.wav", "offset": 0.1, "duration": 0.1, "text": "hello", "key": "k"}
EXTRA_FIELDS = {
    "clean": "b.wav",
    "units": "a.npy",
    "codes": [1, 2],
    "segments": [{"start": 0, "end": 0.1, "text": "hello"}],
}
KALDI_FILES = {"wav.scp": "r a.wav\nq a.ark:2\n", "segments": "u r 0 0.1\nv q 0 -1 0\n", "text": "u hello\nv again\n"}
SHAR_MEMBERS = {"c.npy": encode_npy(MATRIX), "c.json": [CUSTOM_FIELDS["codes"]]}

SOURCES = {
    "nemo": (
        {"m.jsonl": [NEMO_ROW | EXTRA_FIELDS]},
        {"extra_audio_fields": "clean", "array_fields": ["units", "codes"]},
    ),
    "nemo tarred": (
        {"tarred_audio_manifest.json": [NEMO_ROW | {"shard_id": 0}], "audio_0.tar": build_tar({"a.wav": WAV})},
        {},
    ),
    "wenet": ({"data.list": [{"key": "k", "wav": "a.wav", "txt": "hello", "start": 0.1, "end": 0.2}]}, {}),
    "shard list": ({"shards.list": "s.tar\n", "s.tar": build_tar(ARCHIVE_MEMBERS, tarfile.GNU_FORMAT)}, {}),
    "kaldi": (KALDI_FILES | {"utt2spk": "u s\n", "utt2dur": "u 0.1\n", "a.ark": b"q " + TINY_WAV}, {}),
    "ark": (create_ark_files(b"\0BFM " + struct.pack("<bibi", 4, 25, 4, 2) + MATRIX.tobytes()), {}),
    "ark of integers": (create_ark_files(b"\0B" + struct.pack("<bibibi", 4, 2, 4, 7, 4, 8)), {}),
    "compressed ark": (create_ark_files(b"\0BCM " + struct.pack("<ffii", 0, 1, 3, 2) + bytes(range(22))), {}),
    "text ark": (create_ark_files(b" [\n 1 2\n 3 4 ]\n"), {}),
    "npy ark": (create_ark_files(b"NPY\2" + struct.pack("<H", len(encode_npy(MATRIX))) + encode_npy(MATRIX)), {}),
    "lhotse": ({"cuts.jsonl": [CUT | {"features": FEATURES, "custom": CUSTOM_FIELDS}]}, {"media": "both"}),
    "lhotse mix": ({"cuts.jsonl": [{"id": "m", "type": "MixedCut", "tracks": TRACKS}]}, {}),
    "lhotse arrays": (
        {"cuts.jsonl": [CUT | {"features": FEATURES, "custom": CUSTOM_FIELDS}], "a.npy": encode_npy(MATRIX)},
        {},
    ),
    "lilcom": ({"features.jsonl": [FEATURES], "a.llc": LILCOM_BYTES}, {}),
    "lhotse parts": (
        {"recordings.jsonl": [RECORDING], "supervisions.jsonl": [SUPERVISION], "features.jsonl": [FEATURES]},
        {},
    ),
    "shar": (
        {"cuts.0.jsonl": [CUT], "codes.0.tar": build_tar(SHAR_MEMBERS), "x.0.jsonl": [{"cut_id": "c", "x": 1}]},
        {},
    ),
    "speechbrain csv": ({"m.csv": "ID, duration, wav, start, stop\nu, 0.1, {root}a.wav, 10, 1610\n"}, {}),
    "speechbrain json": ({"m.json": [{"u": {"wav": {"files": ["a.wav", "b.wav"], "start": 10, "stop": 99}}}]}, {}),
    "commonvoice": ({"m.tsv": 'client_id\tpath\tsentence\nx\ta.wav\tsay "hello\n'}, {}),
    "librispeech": ({"1-2.trans.txt": "a HELLO\n"}, {}),
    "ljspeech": ({"metadata.csv": '"a"|"1 a"|"one a"\n'}, {}),
    "audiofolder": ({"metadata.jsonl": [{"file_name": "a.wav", "clean_file_name": "b.wav"}]}, {}),
    "fairseq": ({"m.tsv": ".\na.wav\t4000\n", "m.ltr": "H I |\n"}, {}),
    "csv": ({"m.csv": 'A title\npath;offset;duration;text\na.wav;0,1;0,1;"a; b"\n'}, {}),
    "espnet": ({"w,audio,sound": "u a.wav\n", "i,units,text_int": "u 1 2\n", "f,pitch,csv_float": "u 1.5,2\n"}, {}),
    "parquet": (
        {
            "m.parquet": build_parquet(
                {"audio": [{"bytes": TINY_WAV, "path": "x"}], "text": ["hello"], "day": [np.datetime64(5, "us")]}
            )
        },
        {},
    ),
    "decoded parquet": (
        {"m.parquet": build_parquet({"audio": [{"array": [0.5] * 9, "sampling_rate": SAMPLE_RATE}]})},
        {},
    ),
    "gzipped manifest": ({"m.jsonl.gz": gzip.compress(encode_content([NEMO_ROW]), mtime=0)}, {}),
    "tar": ({"s.tar": build_tar(ARCHIVE_MEMBERS)}, {}),
    "tar of a corpus": ({"s.tar": build_tar({"m.jsonl": [NEMO_ROW | {"offset": 0}], "a.wav": TINY_WAV})}, {}),
    "tar.xz": ({"s.tar.xz": lzma.compress(build_tar(ARCHIVE_MEMBERS))}, {}),
    "tar.zst": ({"s.tar.zst": pyarrow.compress(build_tar(ARCHIVE_MEMBERS), "zstd", asbytes=True)}, {}),
    "zip": ({"s.zip": build_zip(ARCHIVE_MEMBERS)}, {}),
    "npy": ({"s.tar": build_tar({"a.npy": encode_npy(MATRIX)})}, {}),
    **{name: ({"x.wav": ENCODERS[name](generate_tone(0.1))}, {}) for name in ("wav", "flac", "mp3", "opus")},
}
"""Pairs of the files to corrupt, of which the first is passed as the source, and the import options."""
