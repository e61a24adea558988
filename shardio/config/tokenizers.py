"""Load a tokenizer by name, without running code that ships with it and without unpickling."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardio.dataset.chat import Chat
from shardio.errors import MissingPackageError, SettingsError, StorageError, require_package
from shardio.redaction import format_redacted_repr, redact_credentials
from shardio.storage import StorageOptions, open_parent_store, urls


@dataclass(frozen=True, slots=True)
class TokenizerName:
    """A placeholder for a tokenizer, which is loaded only when the dataset is built."""

    name: str | None
    chat_settings: Mapping[str, Any] | None = None
    """The keyword arguments of the `Chat` that wraps it, if there is one."""

    __repr__ = format_redacted_repr

    def __call__(self, text: str) -> Any:
        raise SettingsError(f"the tokenizer {self.name!r} has not been loaded")


def is_path_like(name: str) -> bool:
    """Return whether `name` cannot be a repository on the Hugging Face Hub."""
    return name.endswith((".model", ".json", "/")) or name.startswith((".", "/", "~")) or name.count("/") > 1


def resolve_tokenizer(
    tokenizer: Any, storage_options: StorageOptions | None, chat_settings: Mapping[str, Any] | None = None
) -> Chat | Callable[..., Any]:
    """Return the encoding function of a name, a path, or a NeMo, SentencePiece or Hugging Face tokenizer.

    With `chat_settings`, return a `Chat` over it instead.
    """
    if isinstance(tokenizer, Chat):
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_tokenizer(os.path.expanduser(tokenizer), storage_options)
    is_nemo_tokenizer = hasattr(tokenizer, "text_to_ids")
    if chat_settings is not None:
        return Chat(getattr(tokenizer, "tokenizer", tokenizer) if is_nemo_tokenizer else tokenizer, **chat_settings)
    if is_nemo_tokenizer:
        tokenizer = tokenizer.text_to_ids
    function: Callable[..., Any] = tokenizer if callable(tokenizer) else getattr(tokenizer, "encode", tokenizer)
    return function


def _load_tokenizer(name: str, storage_options: StorageOptions | None) -> Any:
    try:
        if os.path.isfile(name) or name.endswith((".model", ".json")) or urls.get_scheme(name):
            return _load_tokenizer_file(name, storage_options)
        if is_path_like(name) and not os.path.isdir(name):
            raise FileNotFoundError("no such file or directory")
        with require_package("transformers", "a tokenizer from a directory or the Hub"):
            from transformers import AutoTokenizer
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except MissingPackageError:
        raise
    except StorageError as error:
        raise SettingsError(f"cannot read the tokenizer: {error}") from None
    except Exception as error:  # Each library has its own exception types, and `tokenizers` raises the base class.
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(redact_credentials(f"cannot load the tokenizer {name}: {cause}")) from None


def _load_tokenizer_file(url: str, storage_options: StorageOptions | None) -> Any:
    store, file_name = open_parent_store(url, storage_options)
    if file_name.endswith(".json"):
        with require_package("tokenizers", "a .json tokenizer"):
            from tokenizers import Tokenizer
        return Tokenizer.from_buffer(store.read_file(file_name))
    with require_package("sentencepiece", "a SentencePiece tokenizer"):
        from sentencepiece import SentencePieceProcessor
    processor = SentencePieceProcessor()
    processor.load_from_serialized_proto(store.read_file(file_name))
    return processor
