"""A NeMo manifest. It is plain JSON Lines, for which NeMo has no writer beyond `json.dumps`."""

from collections.abc import Iterable
from typing import IO

from shardio.corpus.operations.extract import rename_conflicting_fields
from shardio.exporters.base import ManifestExporter, MediaEntries, Sample
from shardio.format.rows import Row, encode_json
from shardio.storage.store import Store

_PATH_FIELDS = ("audio_filename", "text_filepath")
"""NeMo would open the file that such a field names."""


class NemoExporter(ManifestExporter):
    """Paths are relative to the manifest, where NeMo looks for them, so the directory can be moved."""

    manifest_name = "manifest.jsonl"

    def __init__(self, store: Store, media_kinds: dict[str, bool]) -> None:
        super().__init__(store, media_kinds)
        self._used_media_names: set[str] = set()

    def inspect_sample(self, row: Row, entries: MediaEntries) -> None:
        super().inspect_sample(row, entries)
        self._used_media_names.update(entries)

    def write_samples(self, file: IO[bytes], samples: Iterable[Sample[str]]) -> None:
        for sample in samples:
            file.write(encode_json(self._build_row(sample)) + b"\n")

    def get_pack_options(self) -> list[str]:
        options = ["--format", "nemo"]
        for name in sorted(self._used_media_names - {"audio"}):
            options += ["--extra-audio-field" if self._media_kinds[name] else "--array-field", name]
        return options

    def _build_row(self, sample: Sample[str]) -> Row:
        entry = sample.entries["audio"]
        added_fields: Row = {"audio_filepath" if name == "audio" else name: path for name, path in sample.media.items()}
        # NeMo computes a sample's length from these fields, so they must describe the file exactly.
        added_fields["duration"] = entry["frames"] / entry["sample_rate"]
        for name in sample.row.keys() & {"sample_rate", "sampling_rate"}:
            added_fields[name] = entry["sample_rate"]
        replaced_names = [name for name, value in added_fields.items() if sample.row.get(name) != value]
        fields = rename_conflicting_fields(sample.row, [*replaced_names, *_PATH_FIELDS], sample.media)
        return {"key": sample.row["key"], **added_fields, **fields}
