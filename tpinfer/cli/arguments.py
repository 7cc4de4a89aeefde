"""The commands, their flags, and the help text. Imports no torch, so that help and mistakes are quick."""

import dataclasses
import inspect
import re
from dataclasses import dataclass
from typing import Any

import fire

from tpinfer.errors import InputError
from tpinfer.options import (
    ConcurrencyOptions,
    EngineOptions,
    MediaOptions,
    ModelOptions,
    Options,
    RequestOptions,
    Sampling,
    StructuredOutput,
    TemplateOptions,
    flag,
    option,
    parsers,
    suggestion,
    switch,
)


def shard(value: Any) -> str:
    match = re.fullmatch(r"(\d+)/(\d+)", str(value))
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("I/N, with I from 0 to N - 1")
    return str(value)


@dataclass(frozen=True, kw_only=True)
class PromptOptions(Options):
    """Prompt"""

    prompt: str | None = option(parsers.text, "TEXT", "what to ask; with media and none, a description is asked for")
    prompt_file: str | None = option(parsers.name, "F", "the same, from a UTF-8 file")
    system: str | None = option(parsers.text, "TEXT", "a system message")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and self.prompt_file:
            raise InputError("Give --prompt or --prompt-file, not both.")


@dataclass(frozen=True, kw_only=True)
class ConversationOptions(Options):
    """Conversation"""

    messages: str | None = option(parsers.name, "F", "a whole conversation as JSON, in place of MEDIA and the prompt")
    save_frames: str | None = option(parsers.name, "F.png", "write a contact sheet of what the model is shown")


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    """Chat"""

    messages: str | None = option(parsers.name, "F", "a conversation to go on with, as /save writes it")


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    """Batch"""

    output: str | None = option(parsers.name, "F.jsonl", "the results file; the same command again resumes it")
    shard: str | None = option(shard, "I/N", "do every Nth part of the input, from I; a SLURM array sets it")


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    """Verify"""

    layers: int | None = option(
        parsers.count, "N", "language layers to compare (2, or enough to have one of each kind)"
    )


@dataclass(frozen=True, kw_only=True)
class GeneralOptions(Options):
    """General"""

    gpus: int | None = option(
        parsers.count, "N", "ranks for the tpinfer script to start, or for plan to plan (all GPUs)"
    )
    json: bool = switch("print a JSON object in place of text")
    verbose: bool = switch("show library warnings and tracebacks")


@dataclass(frozen=True)
class Command:
    usage: str
    purpose: str
    groups: tuple[type[Options], ...]

    def fields(self) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for group in self.groups for field in dataclasses.fields(group)}


_SHARED = (ModelOptions, MediaOptions, Sampling, StructuredOutput, TemplateOptions, EngineOptions, GeneralOptions)
COMMANDS = {
    "run": Command("[MEDIA ...]", "answer one question", (PromptOptions, ConversationOptions, *_SHARED)),
    "chat": Command("chat [MEDIA ...]", "hold a conversation", (PromptOptions, ChatOptions, *_SHARED)),
    "plan": Command(
        "plan [MEDIA ...]", "say whether it would fit, without weights", (PromptOptions, ConversationOptions, *_SHARED)
    ),
    "batch": Command(
        "batch INPUT --output F",
        "answer a table or a folder, resumably",
        (BatchOptions, ConcurrencyOptions, PromptOptions, *_SHARED),
    ),
    "verify": Command(
        "verify [MEDIA ...]",
        "compare the fast path with stock Transformers",
        (VerifyOptions, ModelOptions, MediaOptions, EngineOptions, GeneralOptions),
    ),
}


@dataclass(frozen=True)
class Arguments:
    command: str
    inputs: tuple[str, ...] = ()
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    wants_help: bool = False


def parse(argv: list[str]) -> Arguments:
    name, words = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("run", argv)
    command = COMMANDS[name]
    quoted = _quote(words, command)
    if quoted is None or not argv:
        return Arguments(name, wants_help=True)

    def collect(*inputs: str, **values: Any) -> Arguments:
        return Arguments(name, inputs, values)

    keywords = [inspect.Parameter(field, inspect.Parameter.KEYWORD_ONLY, default=None) for field in command.fields()]
    positional = inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)
    collect.__signature__ = inspect.Signature([positional, *keywords])  # type: ignore[attr-defined]
    arguments: Arguments = fire.Fire(collect, quoted, serialize=lambda _: None)
    for group in command.groups:
        group.pick(arguments.values)
    RequestOptions.pick(arguments.values)  # for options of different groups that exclude each other
    return arguments


def _quote(words: list[str], command: Command) -> list[str] | None:
    """Check the flags, and quote every value: fire evaluates what it is given, and cuts `clip#2.mp4` at the #.

    Returns None if help is asked for.
    """
    fields, quoted, rest = command.fields(), list[str](), iter(words)
    aliases = {field.metadata["alias"]: name for name, field in fields.items()}
    repeated: dict[str, list[str]] = {}
    for word in rest:
        if word in ("-h", "--help"):
            return None
        if word == "--":
            quoted += map(repr, rest)
        elif not word.startswith("-"):
            quoted.append(repr(word))
        else:
            typed, has_value, value = word.partition("=")
            name = typed.removeprefix("--").replace("-", "_")
            name = aliases.get(name, name)
            if name not in fields:
                raise InputError(f"Unknown flag {typed}.{suggestion(typed, map(flag, fields))} See --help.")
            if not has_value:
                following = next(rest, None) if fields[name].metadata["metavar"] else "true"
                if following is None or following in map(flag, fields):
                    raise InputError(f"{typed} needs a value.")
                value = following
            if fields[name].metadata["repeatable"]:
                repeated.setdefault(name, []).append(value)
            else:
                quoted.append(f"--{name}={value!r}")
    return [*quoted, *(f"--{name}={values!r}" for name, values in repeated.items())]


def help_text(name: str) -> str:
    shown = COMMANDS if name == "run" else {name: COMMANDS[name]}
    lines = [f"  tpinfer {command.usage:<26}{command.purpose}" for command in shown.values()]
    lines = [
        "Usage:",
        *lines,
        "",
        "`tpinfer` starts a rank on each GPU. `torchrun --nproc_per_node=N -m tpinfer` takes the same arguments.",
    ]
    for group in COMMANDS[name].groups:
        lines += ["", f"{group.__doc__}:"]
        for field in dataclasses.fields(group):
            usage = f"  {flag(field.name)} {field.metadata['metavar']}"
            lines.append(
                f"{usage:<32}{field.metadata['help']}"
                if len(usage) < 32
                else f"{usage}\n{'':<32}{field.metadata['help']}"
            )
    return "\n".join(lines)
