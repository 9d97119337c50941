"""Renders a chat template with the settings and functions that transformers gives one."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchkiln.errors import ArgumentError
from torchkiln.runtime_bridge.text.libraries import library

# The options that any template takes.
OPTIONS = ("tools", "documents", "add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # Templates differ in what they call it.
_END_MARK = "TORCHKILN_END_OF_MESSAGE "


def with_each_string(data: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like `data`, with `change` applied to its strings, but not to its keys."""
    if isinstance(data, Mapping):
        return {key: with_each_string(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [with_each_string(each, change) for each in data]
    return change(data) if isinstance(data, str) else data


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> None:
    raise ValueError(message)


def _checked_messages(messages: Any) -> list[dict[str, Any]]:
    expected = 'a list of dicts, such as [{"role": "user", "content": "Hello"}]'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(f"messages must be {expected}")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message:
            raise ArgumentError(f"messages must be {expected}, but messages[{index}] has no role")
        given = {key: value for key, value in message.items() if value is not None}
        if "content" not in given and (given["role"] in ("system", "user") or len(given) == 1):
            raise ArgumentError(f"messages[{index}] has no content")
        if reasoning := [given[key] for key in _REASONING if key in given]:
            given = {"thinking": reasoning[0]} | given | {"reasoning_content": reasoning[0]}
        checked.append(given)
    return checked


class ChatTemplate:
    def __init__(self, source: str) -> None:
        jinja2, sandbox, meta = map(library, ("jinja2", "jinja2.sandbox", "jinja2.meta"))
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
        # A `generation` block only marks text for training.
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", source)
        try:
            tree, self._template = environment.parse(source), environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ArgumentError(f"the model's chat template cannot be read: {error}") from None
        self._literals = [node.data for node in tree.find_all(jinja2.nodes.TemplateData)]
        self._literals += [node.value for node in tree.find_all(jinja2.nodes.Const) if isinstance(node.value, str)]
        self.options = {*OPTIONS, *meta.find_undeclared_variables(tree)} - {"messages"}

    def writes(self, text: str) -> bool:
        return any(text in literal for literal in self._literals)

    def render(self, messages: Any, options: dict[str, Any]) -> str:
        messages, continues = _checked_messages(messages), options.get("continue_final_message")
        for name in ("tools", "documents"):
            given = options.get(name) or []
            if not isinstance(given, list | tuple) or not all(isinstance(each, Mapping) for each in given):
                hint = "; transformers.utils.get_json_schema makes one of a function" if name == "tools" else ""
                raise ArgumentError(f"{name} must be a list of dicts{hint}")
        if continues:
            if options.get("add_generation_prompt") or not isinstance(messages[-1].get("content"), str):
                raise ArgumentError("continue_final_message needs a last message of text, and no add_generation_prompt")
            messages[-1]["content"] += _END_MARK
        variables = {"tools": None, "documents": None, "add_generation_prompt": not continues} | options
        try:
            chat = str(self._template.render(variables | {"messages": messages}))
        except Exception as error:  # A template is code, and may raise anything for messages that it does not expect.
            raise ArgumentError(f"the model's chat template fails on these messages: {error}") from None
        if not continues:
            return chat
        kept, mark, after = chat.rpartition(_END_MARK.strip())
        if not mark:
            raise ArgumentError("the model's chat template leaves out the last message, so it cannot be continued")
        return kept if after.startswith(" ") else kept.rstrip()  # A template that trims would have trimmed here.
