"""A generator's tokenizer and chat template, kept in its artifact and used without transformers."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torchkiln.errors import ArgumentError, ArtifactError
from torchkiln.runtime_bridge.artifact import Artifact

KEY = "tokenizer"  # among the metadata's extras
_VERSION = 1


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Of one from transformers."""
    template = tokenizer.chat_template
    return {
        "version": _VERSION,
        "json": tokenizer.backend_tokenizer.to_str(),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": tokenizer.special_tokens_map,
    }


class Text:
    def __init__(self, artifact: Artifact) -> None:
        stored = artifact.metadata.extras.get(KEY)
        if stored is None:
            raise ArtifactError(
                f"{artifact.name} holds no tokenizer. Make it with `torchkiln compile`, from a generative model's "
                "name or from a folder that has its tokenizer"
            )
        if stored["version"] > _VERSION:
            raise ArtifactError(f"{artifact.name} has a tokenizer from a newer torchkiln; upgrade, or compile it again")
        try:
            import jinja2.sandbox
            import tokenizers
        except ImportError as error:
            raise ArgumentError(f"generating text needs {error.name}: pip install tokenizers jinja2") from None
        self._tokenizer = tokenizers.Tokenizer.from_str(stored["json"])
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._jinja = jinja2
        self.chat_template, self._special_tokens = stored["chat_template"], stored["special_tokens"]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """The template writes the special tokens itself."""
        return list(self._tokenizer.encode(self._render(messages), add_special_tokens=False).ids)

    def _render(self, messages: list[dict[str, str]]) -> str:
        """With the settings and functions that transformers gives a template."""

        def refuse(message: str) -> None:
            raise self._jinja.TemplateError(message)

        environment = self._jinja.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals.update(raise_exception=refuse, strftime_now=datetime.datetime.now().strftime)
        # A `generation` block only marks text for training.
        template = re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", self.chat_template)
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return str(environment.from_string(template).render(self._special_tokens | variables))
        except self._jinja.TemplateError as error:
            raise ArgumentError(f"the model's chat template fails: {error}. --no-chat does without it") from None

    def decode(self, tokens: Iterable[int], before: list[int]) -> Iterator[str]:
        """Yields text as soon as its characters are whole. `before` decides whether the first word has a space."""
        seen = before[-8:]
        shown = len(self._tokenizer.decode(seen))
        text = ""
        for token in tokens:
            seen.append(token)
            text = self._tokenizer.decode(seen)
            if len(whole := text.rstrip("\ufffd")) > shown:
                yield whole[shown:]
                shown = len(whole)
        yield text[shown:]
