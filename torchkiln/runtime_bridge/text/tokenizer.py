"""The tokenizer in an artifact: from text or messages to tokens, and from tokens to text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.text.libraries import library
from torchkiln.runtime_bridge.text.templates import ChatTemplate, with_each_string

KEY = "tokenizer"  # among the metadata's extras
_VERSION = 1
_SHORT_TEXT = 1 << 16  # characters, which are encoded at once
_LONG_TEXT, _LONGEST_TOKEN = 1 << 19, 256  # characters; a text past both is no language, and is refused
_UNSETTLED = 64  # tokens at the cut of a text, which what follows could change
# In a rendered chat, these enclose a control token that came from a message. Unicode keeps them for such inner uses.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """What an artifact keeps of a tokenizer from transformers."""
    templates = tokenizer.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    controls = getattr(tokenizer, "chat_control_tokens", None)
    return {
        "version": _VERSION,
        "json": tokenizer.backend_tokenizer.to_str(),
        "chat_template": templates.get("default"),
        "tool_template": templates.get("tool_use"),
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "sanitize_control_tokens": bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        "control_tokens": None if controls is None else sorted(controls),
    }


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"{name} must be a string, not a {type(text).__name__}")
    try:
        text.encode()
    except UnicodeError:
        raise ArgumentError(f"{name} is not UTF-8 text") from None
    return text


class Text:
    def __init__(self, artifact: Artifact) -> None:
        stored = artifact.metadata.extras.get(KEY)
        if stored is None:
            raise ArtifactError(
                f"{artifact.name} holds no tokenizer. Make it with `torchkiln compile`, from a model's name or from a "
                "folder that has its tokenizer, or give aot.export_generator a tokenizer"
            )
        if stored["version"] > _VERSION:
            raise ArtifactError(f"{artifact.name} has a tokenizer from a newer torchkiln; upgrade, or compile it again")
        self._stored, self._name = stored, artifact.name
        self.tokenizer = self.new_tokenizer()
        self.has_chat_template = stored["chat_template"] is not None

    def new_tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that neither pads nor truncates."""
        tokenizer = library("tokenizers").Tokenizer.from_str(self._stored["json"])
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = self._stored.get("split_special_tokens", False)
        return tokenizer

    @property
    def stop_token(self) -> int | None:
        name = self._stored["special_tokens"].get("eos_token")
        return name and self.tokenizer.token_to_id(name)

    def part_beyond(self, text: str, count: int, from_end: bool = False) -> str | None:
        """One end of a long text that alone has more than `count` tokens. The rest is never encoded."""
        size = _SHORT_TEXT
        while size < len(text):
            part = text[-size:] if from_end else text[:size]
            if len(self.tokenizer.encode(part, add_special_tokens=False)) > count + _UNSETTLED:
                return part
            if size > max(_LONGEST_TOKEN * count, _LONG_TEXT):
                raise ArgumentError(f"a text has {len(text):,} characters, and {size:,} of them make hardly any tokens")
            size *= 2
        return None

    def _require_room(self, text: str, max_length: int | None) -> None:
        if max_length is not None and self.part_beyond(text, max_length):
            raise ArgumentError(
                f"the prompt has {len(text):,} characters, which are far more than {max_length} tokens: "
                f"the generator was exported with max_length={max_length}"
            )

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        self._require_room(checked_text("the prompt", text), max_length)
        return list(self.tokenizer.encode(text).ids)

    @functools.cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        sources = {name: self._stored.get(name) for name in ("chat_template", "tool_template")}
        return {name: ChatTemplate(source) for name, source in sources.items() if source is not None}

    def template(self, has_tools: bool = False) -> ChatTemplate:
        found = (has_tools and self._templates.get("tool_template")) or self._templates.get("chat_template")
        if not found:
            raise ArgumentError(f"the tokenizer of {self._name} has no chat template; continue a plain text instead")
        return found

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], max_length: int | None = None, **options: Any
    ) -> list[int]:
        """The template writes the special tokens itself. `options` are those of transformers' `apply_chat_template`."""
        template = self.template(options.get("tools") is not None)
        sanitizes = options.pop("sanitize_control_tokens", None)
        if sanitizes := self._stored.get("sanitize_control_tokens") if sanitizes is None else sanitizes:
            messages, options = with_each_string([messages, options], self._enclosing_controls(template))
        chat = checked_text("a message", template.render(messages, self._stored["special_tokens"] | options))
        self._require_room(chat, max_length)
        if not sanitizes:
            return self._bare(chat)
        first, *parts = re.split(f"{_OPEN}([^{_OPEN}{_CLOSE}]+){_CLOSE}|[{_OPEN}{_CLOSE}]", chat)
        tokens = self._bare(first)
        for control, following in zip(parts[::2], parts[1::2], strict=True):
            spelled = self._within_a_text(self._spelled, control or "")
            if control and self.tokenizer.token_to_id(control) in spelled:
                raise ArgumentError(f"a message holds the control token {control!r}, which cannot be encoded as text")
            tokens += spelled + self._within_a_text(self._bare, following)
        return tokens

    def _enclosing_controls(self, template: ChatTemplate) -> Callable[[str], str]:
        listed = self._stored["control_tokens"]

        def is_control(token: Any) -> bool:
            is_written = not token.content.isspace() and template.writes(token.content)
            return bool(token.special or (is_written if listed is None else token.content in listed))

        controls = [token.content for token in self.tokenizer.get_added_tokens_decoder().values() if is_control(token)]
        pattern = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        return lambda text: pattern.sub(f"{_OPEN}\\g<0>{_CLOSE}", text.replace(_OPEN, "").replace(_CLOSE, ""))

    def _bare(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def _spelled(self, text: str) -> list[int]:
        """The tokens of `text` if the tokenizer had no added ones."""
        tokenizer = self.tokenizer
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        words = tokenizer.pre_tokenizer.pre_tokenize_str(text) if tokenizer.pre_tokenizer else [(text, None)]
        return [token.id for word, _ in words for token in tokenizer.model.tokenize(word)]

    def _within_a_text(self, encode: Callable[[str], list[int]], part: str) -> list[int]:
        """Some tokenizers put a space before a text. After a line break, which is then dropped, they do not."""
        if not part:
            return []
        lead, tokens = self._bare("\n"), encode(f"\n{part}")
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else encode(part)

    def decode(self, tokens: Iterable[int], before: list[int], skip_special_tokens: bool = True) -> Iterator[str]:
        """Yields text as soon as its characters are whole. `before` decides whether the first word has a space."""
        decoder = Decoder(self.tokenizer, before, skip_special_tokens)
        yield from map(decoder.add, tokens)
        yield decoder.rest()


class Decoder:
    """Turns tokens into text one at a time."""

    def __init__(self, tokenizer: Any, before: list[int], skip_special_tokens: bool = True) -> None:
        self._tokenizer, self._skips = tokenizer, skip_special_tokens
        self._start(before)

    def _start(self, before: list[int]) -> None:
        if self._tokenizer.decode(before, self._skips).endswith("\ufffd"):  # A stream would take it as unfinished.
            before = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._stream = library("tokenizers.decoders").DecodeStream(before, skip_special_tokens=self._skips)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # It has no class. Bytes that are no character have changed the text that was given out.
            piece = self.rest()
            self._start(self._held)
        if piece is not None:
            self._held = []
        return piece or ""

    def rest(self) -> str:
        """The text of the tokens that have not completed a character."""
        return str(self._tokenizer.decode(self._held, self._skips))
