"""The options that describe a dataset, for the subcommands that build one."""

import functools
import inspect
import os
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shardio.cli.options import StorageJson, parse_storage_options
from shardio.cli.terminal import print_stderr
from shardio.errors import SettingsError, ShardioError

if TYPE_CHECKING:
    from shardio.config import Config
    from shardio.config.layers import Layer

Command = Callable[..., None]

_BUDGET_KEYS = ("batch_duration", "batch_size", "batch_frames", "buckets.batch_sizes", "tokens.batch_tokens")
_DEFAULT_BATCH_DURATION = 360
_MAX_PROBED_BYTES = 2**16


def _create_option(metavar: str, help_text: str, *flags: str) -> Any:
    return Option(*flags, metavar=metavar, help=help_text)


def _read_layers(
    corpora: Annotated[
        list[str] | None,
        Argument(metavar="CORPUS", help="Directories, URLs or manifests, which override the config's; or configs."),
    ] = None,
    files: Annotated[
        list[str] | None, _create_option("FILE", "A YAML config. Repeatable; later files override.", "--config", "-c")
    ] = None,
    nemo_file: Annotated[
        str | None, _create_option("FILE", "A NeMo config, which all other options override.", "--nemo-config")
    ] = None,
    overrides: Annotated[
        list[str] | None, _create_option("KEY=VALUE", "Override any config key. Repeatable.", "--set")
    ] = None,
    batch_duration: Annotated[float | None, _create_option("SECONDS", "The audio per batch, padding included.")] = None,
    batch_size: Annotated[int | None, _create_option("N", "The maximum number of samples in a batch.")] = None,
    min_duration: Annotated[float | None, _create_option("SECONDS", "Drop shorter samples.")] = None,
    max_duration: Annotated[float | None, _create_option("SECONDS", "Drop longer samples.")] = None,
    sample_rate: Annotated[int | None, _create_option("HZ", "Resample to this rate.")] = None,
    tokenizer: Annotated[
        str | None, _create_option("NAME", "A SentencePiece model or a Hugging Face tokenizer.")
    ] = None,
    storage_options: StorageJson = "{}",
) -> list[Layer]:
    if not (corpora or files or nemo_file or overrides):
        raise SettingsError("pass a CORPUS or --config")
    from shardio.config.layers import OVERRIDE_PATTERN, read_layer
    from shardio.config.nemo import translate_nemo_layer

    # The message omits the value, which can hold a credential.
    if not all(map(OVERRIDE_PATTERN.fullmatch, overrides or [])):
        raise SettingsError("--set must have the form KEY=VALUE, such as buckets.pad_to_bin=true")
    positional_files = list(filter(_is_config_file, corpora or []))
    files = [*positional_files, *(files or [])]
    options = {
        "corpus": [path for path in corpora or [] if path not in positional_files] or None,
        "batch_duration": batch_duration,
        "batch_size": batch_size,
        "min_duration": min_duration,
        "max_duration": max_duration,
        "sample_rate": sample_rate,
        "tokens": tokenizer,
        "storage_options": parse_storage_options(storage_options) or None,
    }
    layers = [translate_nemo_layer(nemo_file)] if nemo_file else []
    layers += [read_layer(file if "://" in file else PurePath(file)) for file in files]
    layers.append(read_layer({key: value for key, value in options.items() if value is not None}))
    layers += map(read_layer, overrides or [])
    return layers


def _is_config_file(path: str) -> bool:
    """Return whether `path` has a YAML extension, or is a small local file that has only the keys of a config."""
    from shardio.config.documents import read_document
    from shardio.config.schema import get_setting_types
    from shardio.dataset.config import DatasetConfig

    if path.partition("?")[0].lower().endswith((".yaml", ".yml")):
        return not os.path.isdir(path)
    if os.path.isfile(path) and os.path.getsize(path) <= _MAX_PROBED_BYTES:
        with suppress(ShardioError):
            document = read_document(path)
            return isinstance(document, dict) and document.keys() <= get_setting_types(DatasetConfig).keys()
    return False


def add_config_options(*, sampling_only: bool) -> Callable[[Command], Command]:
    """Give a subcommand the options of `_read_layers`, and pass it the resulting `Config` as its first argument."""

    def decorate_command(command: Command) -> Command:
        # The annotations name classes that are not imported, so that `--help` stays fast.
        get_signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
        shared_parameters = get_signature(_read_layers).parameters
        parameters = [*shared_parameters.values(), *list(get_signature(command).parameters.values())[1:]]

        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            layers = _read_layers(**{name: arguments.pop(name) for name in shared_parameters})
            from shardio.config import Config

            command(Config(layers, sampling_only=sampling_only), **arguments)

        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command


def get_default_budget(config: Config) -> dict[str, float]:
    """Return a `batch_duration` keyword if `config` has no budget, so that a corpus alone is enough input."""
    if any(map(config.get, _BUDGET_KEYS)):
        return {}
    print_stderr(f"No budget is set. Using --batch-duration {_DEFAULT_BATCH_DURATION}.")
    return {"batch_duration": _DEFAULT_BATCH_DURATION}
