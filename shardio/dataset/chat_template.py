"""Render a Hugging Face chat template, find the assistant's turns in its output, and tokenize it.

A template is an arbitrary Jinja program, so its conventions are inferred by rendering a few probe conversations. Two
strings of Unicode noncharacters then track the messages through it. A *marker* follows the text of each turn, and is
removed before tokenization. An *escape* splits each control token in that text, and the pre-tokenizer removes it.
"""

import copy
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from shardio.errors import BadSampleError, SettingsError
from shardio.format.messages import Part, Turn

_ESCAPE = "\ufdd0\ufdd1\ufdd2"
_ASSISTANT_MARKER = "\ufdd3\ufdd4\ufdd5"
_OTHER_MARKER = "\ufdd6\ufdd7\ufdd8"
_MARKER_PATTERN = re.compile(f"({_ASSISTANT_MARKER}|{_OTHER_MARKER})")
_PROBE_TEXT = "PROBE"

type Span = tuple[int, int]


class RenderedChat(NamedTuple):
    text: str
    assistant_spans: list[Span]
    """The characters of each assistant turn, from the end of its header through its end-of-turn token."""


class ChatTemplate:
    """A chat template and a private copy of its tokenizer's backend, which threads can share.

    Attributes:
        probe_output: A rendered conversation. It differs between days if the template prints the date.
    """

    def __init__(self, tokenizer: Any, template: str, variables: Mapping[str, Any], audio_token: str | None) -> None:
        from tokenizers import pre_tokenizers

        self._tokenizer = tokenizer
        self._template = template
        self._variables = variables
        self._audio_token = audio_token or ""

        self.backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = False
        steps = [pre_tokenizers.Split(_ESCAPE, "removed"), self.backend.pre_tokenizer]
        self.backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])

        self._accepts_strings = self._accepts_content(_PROBE_TEXT)
        parts = [{"type": "audio", "audio": "clip.0"}, {"type": "text", "text": _PROBE_TEXT}]
        self._accepts_audio_parts = bool(audio_token) and self._accepts_content(parts, self._audio_token)
        try:
            self._infer_turn_delimiters()
        except Exception as error:  # A template can raise any exception.
            raise SettingsError(
                f"Chat: the chat template cannot render a user turn and an assistant turn: {error}",
                parameter="template",
            ) from error

    def render_conversations(self, conversations: Sequence[list[Turn]]) -> list[RenderedChat]:
        """Render valid conversations, with one audio token for each clip.

        Raises:
            BadSampleError: The template rejects a conversation, or omits one of its assistant turns.
        """
        prepared = [[self._prepare_turn(turn) for turn in messages] for messages in conversations]
        try:
            outputs = self._apply_template(prepared)
        except Exception as error:
            raise BadSampleError(f"the chat template rejects the conversation: {error}") from error
        chats = list(map(self._locate_assistant_turns, outputs))
        for messages, chat in zip(conversations, chats, strict=True):
            if len(chat.assistant_spans) != sum(turn["role"] == "assistant" for turn in messages):
                raise BadSampleError(
                    "an assistant turn cannot be located in the output of the chat template. "
                    "Alternate user and assistant turns, or pass another template="
                )
        return chats

    def _apply_template(self, conversations: Any, add_generation_prompt: bool = False) -> Any:
        return self._tokenizer.apply_chat_template(
            conversations,
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self._variables,
        )

    def _accepts_content(self, content: str | list[Part], expected_text: str = "") -> bool:
        try:
            output = self._apply_template([{"role": "user", "content": content}])
        except Exception:
            return False
        is_printed_list = isinstance(content, list) and repr(content) in output
        return _PROBE_TEXT in output and expected_text in output and not is_printed_list

    def _infer_turn_delimiters(self) -> None:
        """Find the header of an assistant turn, the tokens that end one, and all tokens that text must not produce."""

        def render_probe(*roles: str, add_generation_prompt: bool = False) -> str:
            messages = [{"role": role, "content": self._format_content(_PROBE_TEXT)} for role in roles]
            return str(self._apply_template(messages, add_generation_prompt))

        self.probe_output = render_probe("user", "assistant")
        _, separator, final_closing = self.probe_output.rsplit(_PROBE_TEXT, 2)
        user_closing = render_probe("user").rpartition(_PROBE_TEXT)[2]
        prompt = render_probe("user", add_generation_prompt=True).rpartition(_PROBE_TEXT)[2]
        # A generation prompt can continue past the header, as with `<think>`. Llama 2 and Mistral have none.
        header = _get_common_prefix(prompt, separator)
        self._assistant_header = header.removeprefix(_get_common_prefix(user_closing, header)) or header

        # Role markers need not be special tokens. This probe omits what a final turn adds, such as `<think>`.
        history = render_probe("user", "assistant", "user")
        declared_tokens = {self._audio_token, *(self._tokenizer.chat_control_tokens or ())}
        control_tokens = [
            token.content
            for token in self.backend.get_added_tokens_decoder().values()
            if token.special or token.content in declared_tokens or (token.content.strip() and token.content in history)
        ]
        self._control_pattern = _compile_alternatives([*control_tokens, _ESCAPE, _ASSISTANT_MARKER, _OTHER_MARKER])
        closings = [final_closing, history.rsplit(_PROBE_TEXT, 2)[1]]
        end_tokens = [match[0] for match in map(self._control_pattern.search, closings) if match]
        self._end_of_turn_pattern = _compile_alternatives(end_tokens or [final_closing])

    def _format_content(self, text: str) -> str | list[Part]:
        return text if self._accepts_strings else [{"type": "text", "text": text}]

    def _prepare_turn(self, turn: Turn) -> Turn:
        """Return `turn` with its text escaped and marked, and with content of a type that the template accepts."""
        content = turn["content"]
        marker = _ASSISTANT_MARKER if turn["role"] == "assistant" else _OTHER_MARKER
        if isinstance(content, str):
            text = _append_marker(self._escape_text(content), marker)
        elif not self._accepts_audio_parts:
            parts = self._escape_parts(content)
            text = "".join(part["text"] if part["type"] == "text" else self._audio_token for part in parts)
            text = _append_marker(text, marker)
        else:
            parts = self._escape_parts(content)
            text_parts = [part for part in parts if part["type"] == "text"]
            if text_parts:
                text_parts[-1]["text"] = _append_marker(text_parts[-1]["text"], marker)
            elif turn["role"] == "assistant":
                parts.append({"type": "text", "text": marker})
            return {"role": turn["role"], "content": parts}
        return {"role": turn["role"], "content": self._format_content(text)}

    def _escape_parts(self, parts: list[Part]) -> list[Part]:
        """Return new parts. Adjacent texts are merged if they contain a control token, because it can span them."""
        escaped_parts = []
        for part_type, group in groupby(parts, itemgetter("type")):
            if part_type == "audio":
                escaped_parts += [{"type": "audio", "audio": part["audio"]} for part in group]
                continue
            texts = [part["text"] for part in group]
            if self._control_pattern.search("".join(texts)):
                texts = [self._escape_text("".join(texts))]
            escaped_parts += [{"type": "text", "text": text} for text in texts]
        return escaped_parts

    def _escape_text(self, text: str) -> str:
        """Insert the escape after the first character of each control token. Tokens can overlap."""
        pieces = []
        position = 0
        while match := self._control_pattern.search(text, position):
            pieces += [text[position : match.start() + 1], _ESCAPE]
            position = match.start() + 1
        return "".join(pieces) + text[position:]

    def _locate_assistant_turns(self, output: str) -> RenderedChat:
        """A search for a delimiter starts at a marker, so that it never reads the text of a message before it."""
        pieces = _MARKER_PATTERN.split(output)
        text = "".join(pieces[::2])
        positions = [0, *accumulate(map(len, pieces[::2]))]
        spans = []
        for index, marker in enumerate(pieces[1::2]):
            if marker != _ASSISTANT_MARKER:
                continue
            previous_position, position, next_position = positions[index : index + 3]
            header_start = text.find(self._assistant_header, previous_position, position)
            end_of_turn = self._end_of_turn_pattern.search(text, position, next_position)
            if header_start >= 0:
                spans.append(
                    (header_start + len(self._assistant_header), end_of_turn.end() if end_of_turn else position)
                )
        return RenderedChat(text, spans)


def find_token_span(offsets: Sequence[Span], span: Span) -> slice:
    """Return the tokens that overlap the characters `span`, given the character `offsets` of all tokens."""
    start, stop = span
    return slice(bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, stop, key=itemgetter(0)))


def _append_marker(text: str, marker: str) -> str:
    """The marker precedes trailing whitespace, so that a template can still trim it."""
    stripped_text = text.rstrip()
    return stripped_text + marker + text[len(stripped_text) :]


def _get_common_prefix(first: str, second: str) -> str:
    while not second.startswith(first):
        first = first[:-1]
    return first


def _compile_alternatives(strings: Sequence[str]) -> re.Pattern[str]:
    """Longer strings take precedence over their prefixes."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))))
