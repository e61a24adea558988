"""`Chat`: conversations to token ids and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from string import Formatter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.dataset.chat_template import ChatTemplate, RenderedChat, find_token_span
from shardio.dataset.fingerprint import fingerprint_value
from shardio.errors import BadSampleError, SettingsError
from shardio.format.messages import MESSAGES_FIELD, Part, Turn, format_clip_name, validate_messages
from shardio.validation import PositiveFloat, raise_invalid_value, validate_fields

LABELS_FIELD = "labels"
IGNORED_LABEL = -100
"""The label of a token that has no loss. It is the default `ignore_index` of torch's cross entropy."""

_SYSTEM_PROMPT_FIELD = "system_prompt"
_DEFAULT_RESPONSE_FIELDS = ("target_text", "text")


class EncodedConversation(NamedTuple):
    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]
    """Equal to `tokens` in the assistant's turns, and otherwise `IGNORED_LABEL`. They are not shifted."""
    clip_starts: NDArray[np.int64]
    """The index in `tokens` of each clip's first audio token."""


@dataclass(frozen=True, eq=False)
class Chat:
    """Tokenizes conversations with a Hugging Face chat template. Pass it to `Tokens` in place of a tokenizer.

    Each clip becomes as many copies of `audio_token` as `Tokens` counts for its length. The loss covers the text of
    the assistant's turns and their end-of-turn tokens. A special token or role marker inside a message is tokenized
    as ordinary text. Everything else is tokenized as by `tokenizer.apply_chat_template`.

    Attributes:
        tokenizer: A transformers tokenizer.
        audio_token: The placeholder for audio: an added token of `tokenizer`. Text-only conversations need none.
        template: A Jinja chat template, such as a processor's `chat_template`. The default is the tokenizer's.
        template_variables: Additional variables for the template, such as `{"enable_thinking": False}`.
        system_prompt: The system turn of each conversation that has none. A sample's own field overrides it.
        instruction: Makes a conversation of each sample that has no `messages`. The user's turn is this text, with
            each `{field}` replaced by the sample's value; a `{field?}` may be absent. The audio replaces `audio_token`
            in it, or else follows it.
        response_field: The field that holds the assistant's turn for `instruction`. The default is `target_text` if
            the sample has it, and otherwise `text`.
        max_clip_duration: Drop the samples with a clip that is longer than this many seconds at the slowest `Speed`.

    Raises:
        SettingsError: If the tokenizer has no chat template, or does not have `audio_token`.

    Example:
        chat = shardio.Chat(tokenizer, audio_token="<|AUDIO|>", instruction="Transcribe this {lang} recording.")
        tokens = shardio.Tokens(chat, batch_tokens=8192, packed=True, token_equivalent_duration=0.08)
    """

    tokenizer: Any = field(repr=False)
    _: KW_ONLY
    audio_token: str | None = None
    template: str | None = field(default=None, repr=False)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    instruction: str | None = None
    response_field: str | None = None
    max_clip_duration: PositiveFloat | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            expected = "a transformers tokenizer with a `tokenizers` backend, as AutoTokenizer returns"
            raise_invalid_value("tokenizer", type(self.tokenizer), expected, prefix="Chat: ")
        if not self.template and not self.tokenizer.chat_template:
            raise SettingsError("Chat: the tokenizer has no chat template. Pass template=", parameter="template")
        if self.audio_token is not None and self.audio_token not in self.tokenizer.get_added_vocab():
            raise SettingsError(
                f"Chat: the tokenizer does not have audio_token={self.audio_token!r}. Add it with "
                f"tokenizer.add_tokens([{self.audio_token!r}], special_tokens=True), and resize the model's embeddings",
                parameter="audio_token",
            )
        if self.response_field and self.instruction is None:
            raise SettingsError("Chat: response_field requires instruction", parameter="response_field")
        if self.audio_token and (self.instruction or "").count(self.audio_token) > 1:
            raise_invalid_value("instruction", self.instruction, "a text with at most one audio_token", prefix="Chat: ")
        _ = self._instruction_fields, self._template  # Both validate their settings.

    @cached_property
    def audio_token_id(self) -> int | None:
        """The id of `audio_token`."""
        return self._template.backend.token_to_id(self.audio_token) if self.audio_token else None

    @property
    def input_fields(self) -> list[str]:
        """The metadata fields that tokenization reads."""
        if self.instruction is None:
            return [MESSAGES_FIELD, _SYSTEM_PROMPT_FIELD]
        instruction_fields = [name.removesuffix("?") for name in self._instruction_fields]
        return list(dict.fromkeys([MESSAGES_FIELD, _SYSTEM_PROMPT_FIELD, *self._response_fields, *instruction_fields]))

    def compute_fingerprint(self) -> str:
        """Return a hash of everything that determines the tokens of a sample."""
        template = self.tokenizer.get_chat_template(self.template)
        settings = [self.audio_token, self.system_prompt, self.instruction, self.response_field]
        variables = repr([self.tokenizer.special_tokens_map, self.template_variables])
        return fingerprint_value(
            [self._template.backend.to_str(), self._template.probe_output, template, variables, *settings]
        )

    def count_text_tokens(self, samples: Sequence[Mapping[str, Any]], clip_counts: Sequence[int]) -> list[int]:
        """Return the number of tokens of each sample, without its audio tokens.

        Args:
            samples: The `key` and the `input_fields` of each sample.
            clip_counts: The number of audio clips that each sample has.

        Raises:
            BadSampleError: If a sample is not a valid conversation, or the template rejects it.
        """
        texts = [chat.text for chat in self._render_samples(samples, clip_counts)]
        encodings = self._template.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [len(encoding) - clip_count for encoding, clip_count in zip(encodings, clip_counts, strict=True)]

    def encode_samples(
        self, samples: Sequence[Mapping[str, Any]], clip_token_counts: Sequence[Sequence[int]]
    ) -> list[EncodedConversation]:
        """Return the tokens and labels of each sample.

        Args:
            samples: The `key` and the `input_fields` of each sample.
            clip_token_counts: For each sample, the number of audio tokens of each of its clips.

        Raises:
            BadSampleError: If a sample is not a valid conversation, or the template rejects it.
        """
        chats = self._render_samples(samples, list(map(len, clip_token_counts)))
        encodings = self._template.backend.encode_batch([chat.text for chat in chats], add_special_tokens=False)
        return list(map(self._expand_encoding, encodings, chats, clip_token_counts, strict=True))

    @cached_property
    def _template(self) -> ChatTemplate:
        template = self.tokenizer.get_chat_template(self.template)
        return ChatTemplate(self.tokenizer, template, self.template_variables, self.audio_token)

    @cached_property
    def _instruction_fields(self) -> list[str]:
        try:
            names = [name for _, name, _, _ in Formatter().parse(self.instruction or "") if name is not None]
        except ValueError:
            names = [""]
        if not all(name.removesuffix("?").isidentifier() for name in names):
            expected = "a text in which braces enclose a field name or are doubled"
            raise_invalid_value("instruction", self.instruction, expected, prefix="Chat: ")
        return names

    @property
    def _response_fields(self) -> Sequence[str]:
        return [self.response_field] if self.response_field else _DEFAULT_RESPONSE_FIELDS

    def _render_samples(self, samples: Sequence[Mapping[str, Any]], clip_counts: Sequence[int]) -> list[RenderedChat]:
        if not samples:
            return []
        try:
            conversations = list(map(self._build_messages, samples, clip_counts, strict=True))
            chats = self._template.render_conversations(conversations)
            for chat, clip_count in zip(chats, clip_counts, strict=True):
                if self.audio_token and chat.text.count(self.audio_token) != clip_count:
                    raise BadSampleError(
                        f"the chat template does not write one {self.audio_token} for each of its {clip_count} clips. "
                        "Pass another template="
                    )
        except BadSampleError as error:
            if len(samples) == 1:
                raise BadSampleError(f"sample {samples[0]['key']!r}: {error}") from error.__cause__
            for sample, clip_count in zip(samples, clip_counts, strict=True):  # Find the sample that caused it.
                self._render_samples([sample], [clip_count])
            raise
        return chats

    def _build_messages(self, sample: Mapping[str, Any], clip_count: int) -> list[Turn]:
        if clip_count and not self.audio_token:
            raise BadSampleError("it has audio, but Chat has no audio_token. Pass audio_token=")
        messages = sample.get(MESSAGES_FIELD)
        if messages is None:
            messages = self._build_instruction_messages(sample, has_audio=clip_count > 0)
        validate_messages(messages, list(map(format_clip_name, range(clip_count))))
        system_prompt = sample.get(_SYSTEM_PROMPT_FIELD) or self.system_prompt
        if system_prompt is None or messages[0]["role"] == "system":
            return list(messages)
        return [{"role": "system", "content": str(system_prompt)}, *messages]

    def _build_instruction_messages(self, sample: Mapping[str, Any], has_audio: bool) -> list[Turn]:
        if self.instruction is None:
            raise BadSampleError("it has no `messages`. Pass Chat(instruction=) to make a conversation of it")
        response = next((sample[name] for name in self._response_fields if sample.get(name) is not None), None)
        if not isinstance(response, str):
            raise BadSampleError(
                f"{' or '.join(self._response_fields)} must be the text of the assistant's turn, got {response!r:.40}. "
                "Set Chat(response_field=), or filter the sample out"
            )
        values = {}
        for name in self._instruction_fields:
            value = sample.get(name.removesuffix("?"))
            if value is None and not name.endswith("?"):
                raise BadSampleError(f"it has no field {name!r} for the instruction. Add it with Source(tags=)")
            values[name] = "" if value is None else value

        pieces = self.instruction.split(self.audio_token) if self.audio_token else [self.instruction]
        prefix, *suffixes = (piece.format_map(values) for piece in pieces)
        if prefix and has_audio and not suffixes:
            prefix += "\n"
        parts: list[Part] = [{"type": "text", "text": prefix}] if prefix else []
        if has_audio:
            parts.append({"type": "audio", "audio": format_clip_name(0)})
        parts += [{"type": "text", "text": suffix} for suffix in suffixes if suffix]
        return [{"role": "user", "content": parts}, {"role": "assistant", "content": response}]

    def _expand_encoding(self, encoding: Any, chat: RenderedChat, token_counts: Sequence[int]) -> EncodedConversation:
        tokens = np.array(encoding.ids, np.int64)
        labels = np.full_like(tokens, IGNORED_LABEL)
        offsets = encoding.offsets
        for span in chat.assistant_spans:
            trained = find_token_span(offsets, span)
            labels[trained] = tokens[trained]
        placeholders = np.flatnonzero(tokens == self.audio_token_id) if token_counts else np.zeros(0, np.int64)
        labels[placeholders] = IGNORED_LABEL
        repeats = np.ones_like(tokens)
        repeats[placeholders] = token_counts
        starts = repeats.cumsum() - repeats
        return EncodedConversation(tokens.repeat(repeats), labels.repeat(repeats), starts[placeholders])
