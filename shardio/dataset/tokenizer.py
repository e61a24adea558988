"""A tokenizer adapter, and the fingerprint that keys the token-count cache."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from shardio.dataset.chat import Chat
from shardio.dataset.fingerprint import fingerprint_value
from shardio.errors import SettingsError


class _TokenSource(NamedTuple):
    text_field: str
    language_field: str


TOKEN_FIELDS = {"tokens": _TokenSource("text", "lang"), "target_tokens": _TokenSource("target_text", "target_lang")}
"""The metadata fields that each token field is computed from."""

_LANGUAGE_PARAMETERS = ("lang", "language", "lang_id")

_logger = logging.getLogger("shardio")


class Tokenizer:
    """Calls a plain function, or a SentencePiece, NeMo or Hugging Face tokenizer, through one interface."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._language_parameter = _find_language_parameter(function)

    @property
    def is_parallel(self) -> bool:
        """Whether `count_tokens` uses all cores by itself. Otherwise it is called in several processes."""
        return _find_batch_counter(self._function) is not None

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash of the tokenizer's code and data, or None if a change of them is undetectable."""
        try:
            return fingerprint_value(self._function)
        except Exception as error:  # The `__reduce_ex__` of an object can raise any exception.
            _logger.info("Token counts are not cached, because a change of the tokenizer is undetectable: %s", error)
            return None

    def list_input_fields(self, token_field: str) -> list[str]:
        """Return the metadata fields that `token_field` depends on. A sample without the first has no tokens."""
        text_field, language_field = TOKEN_FIELDS[token_field]
        return [text_field, language_field] if self._language_parameter else [text_field]

    def count_tokens(self, samples: Sequence[Mapping[str, Any]], token_field: str) -> list[int]:
        """Return the length of `tokenize_sample` for each of `samples`, which need only `key` and the input fields."""
        texts: list[Any] = [sample.get(TOKEN_FIELDS[token_field].text_field) for sample in samples]
        count_batch = _find_batch_counter(self._function)
        if count_batch and set(map(type, texts)) - {type(None)} == {str}:
            counts = iter(count_batch([text for text in texts if text is not None]))
            return [0 if text is None else next(counts) for text in texts]
        return [len(self.tokenize_sample(sample, token_field)) for sample in samples]

    def tokenize_sample(self, sample: Mapping[str, Any], token_field: str) -> Any:
        """Return the token ids of `token_field`. They are empty if the sample has no such text."""
        text_field, language_field = TOKEN_FIELDS[token_field]
        text = sample.get(text_field)
        if text is None:
            return ()
        if not isinstance(text, str):
            raise SettingsError(f"sample {sample['key']!r}: {text_field} must be a string, got {text!r:.40}")
        keywords = {self._language_parameter: sample.get(language_field)} if self._language_parameter else {}
        output = self._function(text, **keywords)
        # transformers returns a mapping, and tokenizers an `Encoding`.
        token_ids = output["input_ids"] if isinstance(output, Mapping) else getattr(output, "ids", output)
        if isinstance(token_ids, bytes):
            return list(token_ids)
        if not hasattr(token_ids, "__len__") or (len(token_ids) and _is_sequence(token_ids[0])):
            raise SettingsError(
                f"sample {sample['key']!r}: the tokenizer must return a list of ids, got {token_ids!r:.60}"
            )
        return token_ids

    def compute_fingerprint(self, samples: Iterable[Mapping[str, Any]]) -> str | None:
        """Return a hash of the tokenizer's code, its data and its output for `samples`, or None if it has none."""
        samples = list(samples)

        def tokenize_all() -> list[list[int]]:
            return [list(map(int, self.tokenize_sample(sample, name))) for sample in samples for name in TOKEN_FIELDS]

        token_ids = tokenize_all()
        if token_ids != tokenize_all():
            raise SettingsError("the tokenizer is not deterministic, so token counts cannot be computed in advance")
        return self.fingerprint and fingerprint_value([self.fingerprint, repr(token_ids)])


class ChatTokenizer:
    """Counts the text tokens of conversations, with the interface of `Tokenizer`."""

    is_parallel = False  # Rendering the template holds the GIL.

    def __init__(self, chat: Chat, clip_fields: Sequence[str]) -> None:
        self._chat = chat
        self._length_fields = [f"{name}_lens" for name in clip_fields]
        self.fingerprint = chat.compute_fingerprint()

    def list_input_fields(self, token_field: str) -> list[str]:
        return [*self._chat.input_fields, *self._length_fields]

    def count_tokens(self, samples: Sequence[Mapping[str, Any]], token_field: str) -> list[int]:
        clip_counts = [sum(map(bool, map(sample.get, self._length_fields))) for sample in samples]
        return self._chat.count_text_tokens(samples, clip_counts)

    def compute_fingerprint(self, samples: Iterable[Mapping[str, Any]]) -> str:
        return self.fingerprint


def create_tokenizer(tokenizer: Any, clip_fields: Sequence[str]) -> Tokenizer | ChatTokenizer:
    """Return the adapter for a value of `Tokens.tokenizer`."""
    return ChatTokenizer(tokenizer, clip_fields) if isinstance(tokenizer, Chat) else Tokenizer(tokenizer)


def _find_batch_counter(function: Any) -> Callable[[list[str]], Iterable[int]] | None:
    """Return a function that counts the tokens of many texts in one multithreaded call, if the library has one."""
    is_encode_method = getattr(function, "__name__", "") in ("encode", "Encode")
    owner: Any = getattr(function, "__self__", None) if is_encode_method else function
    package = type(owner).__module__.partition(".")[0]  # A user's subclass may override only the single-text call.
    if package == "transformers" and getattr(owner, "is_fast", False):
        return lambda texts: map(len, owner(texts, return_attention_mask=False)["input_ids"])
    if package == "tokenizers" and hasattr(owner, "encode_batch_fast") and owner.padding is None:
        return lambda texts: map(len, owner.encode_batch_fast(texts))
    if package == "sentencepiece" and is_encode_method:
        return lambda texts: map(len, function(texts))
    return None


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__iter__") and getattr(value, "ndim", 1) > 0


def _find_language_parameter(function: Callable[..., Any]) -> str | None:
    """A second parameter with a default counts only by its name: in Hugging Face tokenizers it is a second text."""
    with suppress(TypeError, ValueError):
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        for parameter in parameters[1:]:
            is_required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if is_required or parameter.name in _LANGUAGE_PARAMETERS:
                return parameter.name
    return None
