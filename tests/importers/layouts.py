"""Generated miniatures of public corpora, with the paths and columns of their official releases."""

import gzip
import json

from tests.support.corpora import encode_audio_file, generate_tone
from tests.support.files import build_tar

AUDIO = encode_audio_file(generate_tone(1))
"""One second at 16 kHz. Files have the extensions of their corpus, because the content determines the format."""
TEXT = "the kettle is warm"


def build_gzip_tar(files):
    return gzip.compress(build_tar(files))


def _create_segment_document(training_subset, test_subset, **fields):
    segments = [
        {"sid": f"S{index}", "begin_time": index / 2, "end_time": index / 2 + 0.25, "subsets": [subset], **fields}
        for index, subset in enumerate([training_subset, test_subset])
    ]
    return json.dumps({"audios": [{"aid": "A", "path": "audio/A.opus", "segments": segments}]}, indent=1)


def _create_peoples_speech_row(name):
    return json.dumps({"identifier": "x", "training_data": {"duration_ms": [1000], "label": [TEXT], "name": [name]}})


def _merge(file_sets):
    return {name: content for files in file_sets for name, content in files.items()}


_SPLITS = [(1, "train"), (2, "test")]

# The files of each corpus, and the text, speaker and frame count of its one training sample. Each has a test split.
LAYOUTS = {
    "librispeech": (
        _merge(
            {f"{split}-clean/{n}/5/{n}-5.trans.txt": f"{n}-5-0 {TEXT}", f"{split}-clean/{n}/5/{n}-5-0.flac": AUDIO}
            for n, split in _SPLITS
        ),
        (TEXT, "1", 16000),
    ),
    "libritts": (
        _merge(
            {
                f"{split}-clean/{n}/5/{n}_5.trans.tsv": f"{n}_5_00_00\tThe kettle\t{TEXT}\n{n}_5_00_01\tgap\tgap",
                f"{split}-clean/{n}/5/{n}_5.book.tsv": f"{n}_5_00_00\tThe kettle\t{TEXT}\tTrue\t1.0\t2.0\t9.5",
                f"{split}-clean/{n}/5/{n}_5_00_00.wav": AUDIO,
                f"{split}-clean/{n}/5/{n}_5_00_00.normalized.txt": TEXT,
                "speakers.tsv": "READER\tGENDER\tSUBSET\tNAME",
            }
            for n, split in _SPLITS
        ),
        (TEXT, "1", 16000),
    ),
    "commonvoice": (
        _merge(
            {f"{split}.tsv": f"client_id\tpath\tsentence\n{n}\t{n}.mp3\t{TEXT}\n", f"clips/{n}.mp3": AUDIO}
            for n, split in [*_SPLITS, (3, "validated")]
        ),
        (TEXT, "1", 16000),
    ),
    "fleurs": (
        _merge(
            {
                f"{split}.tsv": f'7\t90{n}.wav\t"The kettle\t{TEXT}\tt h e |\t16000\tMALE\n',
                f"audio/{split}.tar.gz": build_gzip_tar({f"{split}/90{n}.wav": AUDIO}),
            }
            for n, split in _SPLITS
        ),
        (TEXT, None, 16000),
    ),
    "mls": (
        _merge(
            {f"{split}/transcripts.txt": f"{n}_5_000\t{TEXT}\n", f"{split}/audio/{n}/5/{n}_5_000.flac": AUDIO}
            for n, split in _SPLITS
        ),
        (TEXT, "1", 16000),
    ),
    "tedlium": (
        {
            "data/stm/A.stm": f"A 1 A_spk 0.25 0.5 <NA> {TEXT}\nA 1 gap 0.5 1 ignore_time_segment_in_scoring",
            "data/sph/A.sph": AUDIO,
            "legacy/train/stm/A.stm": f"A 1 A_spk 0.25 0.5 <NA> {TEXT}",
            "legacy/test/stm/B.stm": f"B 1 B_spk 0.25 0.5 <o,f0,male> {TEXT}",
            "legacy/test/sph/B.sph": AUDIO,
        },
        (TEXT, "A_spk", 4000),
    ),
    "aishell1": (
        {"transcript/aishell_transcript_v0.8.txt": "BAC009S0001W01 水 开\nBAC009S0002W01 船"}
        | {
            f"wav/S000{n}.tar.gz": build_gzip_tar(
                {f"{split}/S000{n}/BAC009S000{n}W0{index}.wav": AUDIO for index in (1, 2)}
            )
            for n, split in _SPLITS
        },
        ("水 开", "S0001", 16000),
    ),
    "aishell3": (
        _merge(
            {
                f"{split}/content.txt": f"SSB000{n}0001.wav\t水 shui3 开 kai1",
                f"{split}/wav/SSB000{n}/SSB000{n}0001.wav": AUDIO,
            }
            for n, split in _SPLITS
        ),
        ("水开", "SSB0001", 16000),
    ),
    "gigaspeech": (
        {
            "GigaSpeech.json": _create_segment_document("{XL}", "{TEST}", text_tn=TEXT, speaker="N/A"),
            "audio/A.opus": AUDIO,
        },
        (TEXT, None, 4000),
    ),
    "wenetspeech": (
        {"WenetSpeech.json": _create_segment_document("L", "TEST_NET", text=TEXT), "audio/A.opus": AUDIO},
        (TEXT, None, 4000),
    ),
    "voxpopuli": (
        {
            "annotations/asr_en.tsv.gz": gzip.compress(
                b"id_|session_id|speaker_id|original_text|normed_text|start_time|end_time|split\n"
                + "".join(
                    f"u{n}|2020-P|{n}|The kettle|{TEXT}|{n / 4}|{n / 4 + 0.25}|{s}\n" for n, s in _SPLITS
                ).encode()
            ),
            "raw_audios/original/2020/2020-P_original.ogg": AUDIO,
        },
        (TEXT, "1", 4000),
    ),
    "peoples_speech": (
        {
            "train/clean.json": _create_peoples_speech_row("x/a.flac"),
            "train/clean/clean_000000.tar": build_tar({"x/a.flac": AUDIO}),
            "test/test.json": _create_peoples_speech_row("y/b.flac"),
            "test/test/test_000000.tar": build_tar({"y/b.flac": AUDIO}),
        },
        (TEXT, None, 16000),
    ),
    "spgispeech": (
        _merge(
            {f"{split}.csv": f"wav_filename|wav_filesize|transcript\nab/{n}.wav|9|{TEXT}", f"{split}/ab/{n}.wav": AUDIO}
            for n, split in [(1, "train"), (2, "val")]
        ),
        (TEXT, None, 16000),
    ),
    "timit": (
        _merge(
            {
                f"{split.upper()}/DR1/FAB{n}/SA1.WAV": AUDIO,
                f"{split.upper()}/DR1/FAB{n}/SA1.TXT": f"0 16000 {TEXT}\n",
                f"{split.upper()}/DR1/FAB{n}/SA1.PHN": "0 16000 h#\n",
            }
            for n, split in _SPLITS
        ),
        (TEXT, "FAB1", 16000),
    ),
    "speech_commands": (
        {
            "yes/0a_nohash_0.wav": AUDIO,
            "no/0b_nohash_0.wav": AUDIO,
            "_background_noise_/white_noise.wav": AUDIO,
            "testing_list.txt": "no/0b_nohash_0.wav\n",
        },
        ("yes", "0a", 16000),
    ),
    "voxceleb": (
        {
            "vox1_meta.csv": "VoxCeleb1 ID\tVGGFace1 ID\tGender\tNationality\tSet\n"
            "id10001\tA\tm\tIreland\tdev\nid10002\tB\tf\tUSA\ttest\n",
            "wav/id10001/1zcIwhmdeo4/00001.wav": AUDIO,
            "wav/id10002/1zcIwhmdeo5/00001.wav": AUDIO,
        },
        (None, "id10001", 16000),
    ),
    "hifitts": (
        _merge(
            {
                f"92_manifest_clean_{split}.json": [
                    {"audio_filepath": f"audio/92_clean/5/{n}.flac", "duration": 1.0, "text": TEXT},
                    {"audio_filepath": "unused.flac", "_skipme": True},
                ],
                f"audio/92_clean/5/{n}.flac": AUDIO,
            }
            for n, split in _SPLITS
        ),
        (TEXT, None, 16000),
    ),
}
