"""A conversation through the chat template, with a line for whatever the template leaves unused."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from tpinfer import cancellation, log
from tpinfer.errors import InputError
from tpinfer.families.control_tokens import ControlTokens
from tpinfer.families.messages import MediaPart, Turn
from tpinfer.model.coupling import internals
from tpinfer.options import TemplateOptions, suggestion
from tpinfer.text import parse_json

#: What templates call their switch for thinking.
THINKING_SWITCHES = ("enable_thinking", "thinking")
#: Transformers gives a message's reasoning to the template under each of these.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class ChatTemplate:
    def __init__(self, processor: Any, name: str, placeholders: Mapping[str, str], own: str | None = None) -> None:
        """`placeholders` has the text for an image and for a video. `own` replaces the model's template."""
        self.processor = processor
        self.name = name
        self.placeholders = placeholders
        self.own = own
        named = own or processor.chat_template or ""
        sources = list(named.values()) if isinstance(named, Mapping) else [named]
        self.source = "\n".join(sources)
        self.variables = {variable for source in sources for variable in internals.template_variables(source)}
        media_tokens = [str(token) for kind in placeholders if (token := getattr(processor, f"{kind}_token", None))]
        self.tokens = ControlTokens(getattr(processor, "tokenizer", processor), self.source, media_tokens)

    @cached_property
    def takes_parts(self) -> bool:
        """Whether a message's content may be a list. A template that was written for text needs a string."""
        if not self.placeholders or not self.source:
            return False
        try:
            rendered = self._apply([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}])
        except (TemplateError, TypeError):
            return False
        return "Hello" in rendered and "'type'" not in rendered

    def render(self, turns: Sequence[Turn], kinds: Sequence[str], description: str, options: TemplateOptions) -> str:
        """With one placeholder for each picture or video, whose `kinds` are in order, and with escapes in the text."""
        if options.continue_final_message and turns[-1].role != "assistant":
            raise InputError(
                "--continue-final-message needs a conversation whose last message is the assistant's.",
                option="continue_final_message",
            )
        remaining = iter(kinds)
        messages = []
        texts = []
        for turn in turns:
            cancellation.check()
            pattern = self._staying_text(turn.role, options)
            own = [description if part is None else part for part in turn.parts if not isinstance(part, MediaPart)]
            texts.append(self.tokens.escape_parts(own, pattern))
            escaped = iter(texts[-1])
            parts = [
                {"type": next(remaining)} if isinstance(part, MediaPart) else {"type": "text", "text": next(escaped)}
                for part in turn.parts
            ]
            extra = self.tokens.escape(_with_parsed_arguments(turn.extra), pattern)
            messages.append({**extra, "role": turn.role, "content": parts if self.takes_parts else self._joined(parts)})
        variables = self.tokens.escape(self._variables(options), self._staying_text("user", options))
        if not self.source:
            return self.without_template(messages)
        is_continued = options.continue_final_message
        text = self._apply(
            messages, add_generation_prompt=not is_continued, continue_final_message=is_continued, **variables
        )
        self._remark_on_unused(turns, texts, text)
        return text

    def without_template(self, messages: list[dict[str, Any]]) -> str:
        log.note_once(f"{self.name} has no chat template, so it is given the text as it is.")
        return "".join(message["content"] for message in messages)

    def _apply(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        return self.processor.apply_chat_template(messages, chat_template=self.own, tokenize=False, **arguments)

    def _staying_text(self, role: str, options: TemplateOptions) -> Any:
        if options.parse_special_tokens:
            return self.tokens.always
        return self.tokens.in_answers if role == "assistant" else self.tokens.in_text

    def _joined(self, parts: list[dict[str, str]]) -> str:
        return "".join(part["text"] if "text" in part else self.placeholders[part["type"]] for part in parts)

    def _variables(self, options: TemplateOptions) -> dict[str, Any]:
        """Those of the user's that the template reads."""
        variables = {}
        for name, value in (options.chat_template_kwargs or {}).items():
            if name in self.variables:
                variables[name] = value
            else:
                hint = suggestion(name, sorted(self.variables))
                log.note_once(f"The chat template ignores {name!r} in --chat-template-kwargs.{hint}")
        if options.thinking:
            switch = next((name for name in THINKING_SWITCHES if name in self.variables), None)
            is_on = options.thinking == "on"
            if switch is None:
                other = " --thinking-budget 0 skips the reasoning." if "<think>" in self.source and not is_on else ""
                log.note_once(f"The chat template ignores --thinking, as it has no such switch.{other}")
            elif variables.setdefault(switch, is_on) != is_on:
                raise InputError(
                    f"--thinking {options.thinking} contradicts {switch} in --chat-template-kwargs.", option="thinking"
                )
        if options.offered_tools and "tools" in self.variables:
            variables["tools"] = options.offered_tools
        elif options.offered_tools:
            log.note_once("The chat template ignores --tools, so the model is not told of them.")
        return variables

    def _remark_on_unused(self, turns: Sequence[Turn], texts: list[list[str]], rendered: str) -> None:
        place = 0  # where the latest text was found, since the next is most likely just after it
        for number, (turn, turn_texts) in enumerate(zip(turns, texts), 1):
            # Templates rightly drop an earlier answer's reasoning, and may write a tool's reply as JSON.
            is_checked = turn.role in ("system", "user")
            for text in map(str.strip, turn_texts if is_checked else ()):
                if log.has_collected_enough():
                    return
                cancellation.check()
                place = rendered.find(text, max(0, place))
                if place < 0 and text not in rendered:
                    log.note_once(
                        f"The chat template leaves out or changes the text of message {number} ({turn.role})."
                    )
            for key, value in turn.extra.items():
                names = REASONING_KEYS if key in REASONING_KEYS else (str(key),)
                # A reply follows its call, so a template that has no use for the id loses nothing.
                if value and key != "tool_call_id" and not any(name in self.source for name in names):
                    log.note_once(f"The chat template ignores {key!r} in a message.")


def _with_parsed_arguments(extra: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI sends a call's arguments as JSON text, and templates want the object."""
    if not extra.get("tool_calls"):
        return extra
    return {**extra, "tool_calls": list(map(_parsed_call, extra["tool_calls"]))}


def _parsed_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    if "function" in call:
        return {**call, "function": _parsed_call(call["function"])}
    if not isinstance(call["arguments"], str):
        return call
    try:
        return {**call, "arguments": parse_json(call["arguments"].strip() or "{}")}
    except json.JSONDecodeError:
        return call  # a model's own mistake, which some templates can repeat to it
