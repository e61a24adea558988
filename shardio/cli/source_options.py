"""The options that control how sources are imported, for `pack` and `index`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from shardio.importers.options import ImportOptions, MediaSelection

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE...",
        help="Corpora, manifests, directories, archives or ESPnet triples, by path, URL or glob. - is standard input.",
    ),
]
PrefixKeys = Annotated[
    bool, Option("--prefix-keys", help="Prefix the keys of each source corpus with its directory name.")
]

_String = str | None
_Strings = list[str] | None
# For each field of `ImportOptions`: its type, its metavar, its help text, and its flag if that is not its name.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "format": (_String, "NAME", "The input format, such as nemo, kaldi, lhotse, csv or folder.  [default: detect]"),
    "audio_root": (_String, "DIRECTORY", "The base of relative paths.  [default: the manifest's directory]"),
    "key_field": (_String, "NAME", "The field or column with the key."),
    "audio_field": (_String, "NAME", "The field with the audio."),
    "extra_audio_fields": (_Strings, "NAME", "A field with additional audio. Repeatable.", "--extra-audio-field"),
    "array_fields": (_Strings, "NAME", "A field with a .npy path or a list of numbers. Repeatable.", "--array-field"),
    "text_field": (_String, "NAME", "The field with the transcript."),
    "lang_field": (_String, "NAME", "The field with the language."),
    "speaker_field": (_String, "NAME", "The field with the speaker."),
    "start_field": (_String, "NAME", "The field with a segment's start, in seconds or the unit in its name."),
    "end_field": (_String, "NAME", "The field with a segment's end, in seconds or the unit in its name."),
    "splits": (_Strings, "NAME", "A split to import, such as train, or all. Repeatable.", "--split"),
    "include": (_Strings, "PATTERN", "Import only the matching paths of a directory or archive. Repeatable."),
    "exclude": (_Strings, "PATTERN", "Skip the matching paths of a directory or archive. Repeatable."),
    "key_file": (_String, "FILE", "Select and order Kaldi or ESPnet samples by the first column of FILE."),
    "label_dir": (_String, "DIRECTORY", "The directory of fairseq labels.  [default: the TSV's directory]"),
    "tarred_audio_filepaths": (_Strings, "PATTERN", "The tars of a NeMo manifest.  [default: in its directory]"),
    "shar_files": (_Strings, "PATTERN", "The files of a Shar field.  [default: beside the cuts]", "--shar-file"),
    "shar_fields": (_Strings, "NAME", "The field of each --shar-file. Repeatable.", "--shar-field"),
    "media": (MediaSelection | None, None, "What to import from Kaldi and Lhotse.  [default: audio, else features]"),
    "allow_commands": (bool | None, None, "Run the shell commands in a manifest.", "--allow-commands"),
}


def add_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a subcommand one option per field of `ImportOptions`, and pass it the result as `import_options`."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in _OPTIONS}
        import_options = ImportOptions(**{name: value for name, value in values.items() if value is not None})
        command(**arguments, import_options=import_options)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "import_options"]
    for name, (value_type, metavar, help_text, *flags) in _OPTIONS.items():
        annotation = Annotated[value_type, Option(*flags, metavar=metavar, help=help_text)]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command
