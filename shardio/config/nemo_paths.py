"""Translate the paths of one NeMo data source, in each of their forms, to the config form of `Source`."""

import re
from typing import Any

from shardio.config.nemo_keys import TAR_KEYS, NemoReader
from shardio.storage import urls

Entry = dict[str, Any]

KEYS_BY_TYPE = {
    "group": ["input_cfg", "reweight_temperature"],
    "nemo": ["manifest_filepath", *TAR_KEYS],
    "nemo_tarred": ["manifest_filepath", *TAR_KEYS],
    "lhotse": ["cuts_path", "shar_path"],
    "lhotse_shar": ["shar_path", "cuts_path"],
    "parquet": ["manifest_filepath", "audio_field"],
    "txt": ["paths", "language"],
    "txt_pair": ["source_paths", "target_paths", "source_language", "target_language"],
    "multimodal_conversation": ["manifest_filepath", *TAR_KEYS],
    "share_gpt": ["manifest_filepath", *TAR_KEYS, "audio_root", "audio_placeholders"],
    "share_gpt_webdataset": ["data_dir", "audio_placeholders"],
}
"""The keys that each type of `input_cfg` entry has. The first holds its paths."""
CONVERSATION_TYPES = ("multimodal_conversation", "share_gpt", "share_gpt_webdataset")
_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{]*})")


class PathTranslator:
    """In its methods, `prefix` and `key` are dotted keys, for error messages."""

    def __init__(self, reader: NemoReader) -> None:
        self._reader = reader

    def translate_paths(self, entry: Entry, prefix: str) -> list[Entry]:
        """Return one source for each separately weighted path of `entry`."""
        default_key = KEYS_BY_TYPE[entry["type"]][0]
        match entry["type"]:
            case "txt_pair":
                return [{"corpus": self._interleave_text_pairs(entry, prefix)}]
            case "txt" | "parquet" | "share_gpt_webdataset":
                return [{"corpus": _unwrap_single(self._resolve_paths(entry.get(default_key), prefix + default_key))}]
            case "lhotse" | "lhotse_shar":
                name = next((name for name in ("shar_path", "cuts_path") if entry.get(name)), default_key)
                if name == "shar_path" and isinstance(entry.get(name), dict):
                    return [self._translate_shar_fields(entry[name], prefix + name)]
                return self._translate_weighted_paths(entry.get(name), prefix + name)
        return self._translate_manifests(entry, prefix)

    def _translate_shar_fields(self, paths_by_field: Entry, key: str) -> Entry:
        """Translate `{cuts: paths, FIELD: paths, ...}`, in which each field has one file per shard."""
        cuts_paths = self._resolve_paths(paths_by_field.get("cuts"), f"{key}.cuts")
        options: Entry = {"format": "lhotse_shar", "shar_fields": [], "shar_files": []}
        for name, value in paths_by_field.items():
            if name != "cuts":
                paths = self._resolve_paths(value, f"{key}.{name}")
                options["shar_fields"] += [name] * len(paths)
                options["shar_files"] += paths
        return {"corpus": _unwrap_single(cuts_paths), "options": options}

    def _interleave_text_pairs(self, entry: Entry, prefix: str) -> list[str]:
        source_urls, target_urls = (
            [url for path in self._resolve_paths(entry.get(name), prefix + name) for url in urls.expand_braces(path)]
            for name in ("source_paths", "target_paths")
        )
        if len(source_urls) != len(target_urls):
            problem = f"expected one file for each of the {len(source_urls)} source_paths, got {len(target_urls)}"
            raise self._reader.create_error(f"{prefix}target_paths", problem)
        return [url for pair in zip(source_urls, target_urls, strict=True) for url in pair]

    def _translate_manifests(self, entry: Entry, prefix: str) -> list[Entry]:
        manifests = entry.get("manifest_filepath")
        if isinstance(manifests, str):
            manifests = _COMMA_OUTSIDE_BRACES.split(manifests)
        sources = self._translate_weighted_paths(manifests, f"{prefix}manifest_filepath")
        tar_key = next((name for name in TAR_KEYS if entry.get(name)), None)
        if tar_key is None:
            return sources
        tars_by_manifest = entry[tar_key]
        if not isinstance(tars_by_manifest, list) or len(sources) == 1:
            tars_by_manifest = [tars_by_manifest] * len(sources)
        if len(tars_by_manifest) != len(sources):
            problem = f"expected one for each of the {len(sources)} manifests, got {len(tars_by_manifest)}"
            raise self._reader.create_error(prefix + tar_key, problem)
        for source, tars in zip(sources, tars_by_manifest, strict=True):
            source["options"] = {"tarred_audio_filepaths": self._resolve_paths(tars, prefix + tar_key)}
        return sources

    def _translate_weighted_paths(self, value: Any, key: str) -> list[Entry]:
        """Translate `a`, `[a, b]`, `[[a], [b]]` or `[[a, weight], ...]`."""
        sources = []
        for item in value if value and isinstance(value, list) else [value]:
            match item:
                case [path, int() | float() as weight]:
                    sources.append({"corpus": _unwrap_single(self._resolve_paths(path, key)), "weight": weight})
                case _:
                    sources.append({"corpus": _unwrap_single(self._resolve_paths(item, key))})
        return sources

    def _resolve_paths(self, value: Any, key: str) -> list[str]:
        if value and isinstance(value, list):
            return [path for item in value for path in self._resolve_paths(item, key)]
        if not isinstance(value, str) or value.strip() in ("", "???"):
            raise self._reader.create_error(key, "a path or a list of paths is required")
        return [self._reader.resolve_path(value.strip())]


def _unwrap_single(paths: list[str]) -> str | list[str]:
    return paths[0] if len(paths) == 1 else paths
