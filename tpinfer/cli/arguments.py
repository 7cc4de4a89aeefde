"""The commands, their flags, and the help text. Imports no torch, so that help and mistakes are quick."""

import dataclasses
import inspect
import mimetypes
import os
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from tpinfer.cli.words import quote
from tpinfer.errors import InputError
from tpinfer.locations import is_url, local_path
from tpinfer.options import (
    ConcurrencyOptions,
    EngineOptions,
    MediaOptions,
    ModelOptions,
    Options,
    ParallelOptions,
    RequestOptions,
    Sampling,
    ServerOptions,
    StructuredOutput,
    TaskAnswerOptions,
    TemplateOptions,
    VllmOptions,
    flag,
    option,
    parsers,
    suggestion,
    switch,
)

REDO = ("changed", "cut-off", "all")
OVERVIEW = """\
tpinfer runs a vision-language model on the GPUs that you have.

{commands}

Examples:
  tpinfer video.mp4 --prompt "What happens?"
  tpinfer plan video.mp4 --gpus 8 --gpu-memory 23.5
  tpinfer find "a cat" garden.mp4
  tpinfer batch videos/ --prompt "Is it raining?" --output results.jsonl
  tpinfer serve Qwen/Qwen3-VL-30B-A3B-Instruct -tp 8

`tpinfer COMMAND --help` lists a command's flags. The first command is `run`.
`torchrun --nproc_per_node=N -m tpinfer` takes the same arguments."""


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
    save_frames: str | None = option(
        parsers.picture_to_write, "F.png", "write a contact sheet of what the model is shown"
    )
    draw: str | None = option(parsers.picture_to_write, "F.png", "draw the answer's boxes and points on the picture")


@dataclass(frozen=True, kw_only=True)
class RemoteOptions(Options):
    """Asking a running server"""

    server: str | None = option(parsers.name, "URL", "ask this `tpinfer serve`, and load no model")
    api_key: str | None = option(parsers.name, "KEY", "its key; else TPINFER_API_KEY")


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    """Chat"""

    messages: str | None = option(parsers.name, "F", "a conversation to go on with, as /save writes it")


@dataclass(frozen=True, kw_only=True)
class FindOptions(Options):
    """Find"""

    save_frames: str | None = option(parsers.picture_to_write, "F.png", "write a contact sheet of the matches")


@dataclass(frozen=True, kw_only=True)
class TimelineOptions(Options):
    """Timeline"""

    prompt: str | None = option(parsers.text, "TEXT", "a question to answer in place of the summary")
    output: str | None = option(parsers.name, "F", "also write it as .json, .md, or .vtt for a player's chapters")


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    """Batch"""

    output: str | None = option(parsers.name, "F.jsonl", "the results file; the same command again resumes it")
    shard: str | None = option(shard, "I/N", "do every Nth part of the input, from I; a SLURM array sets it")
    redo: tuple[str, ...] | None = option(parsers.texts, "|".join(REDO), "answer those rows again; repeatable")

    def __post_init__(self) -> None:
        super().__post_init__()
        unknown = set(self.redo or ()) - set(REDO)
        if unknown:
            raise InputError(f"--redo takes one of {', '.join(REDO)}, not {min(unknown)!r}.")


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Options):
    """Columns"""

    column: tuple[str, ...] | None = option(parsers.texts, "FIELD=COLUMN", "as in media=video_path; repeatable")
    keep: tuple[str, ...] | None = option(parsers.texts, "COLUMN", "carry it into the results; repeatable")
    prompt_fields: bool = switch("fill in each {column} of --prompt and --system")
    per_page: bool = switch("make a row of each page of a PDF or TIFF")


@dataclass(frozen=True, kw_only=True)
class StatusOptions(Options):
    """Status"""

    input: tuple[str, ...] | None = option(parsers.texts, "F", "the batch's input, to find the missing rows")
    pages: str | None = option(parsers.page_ranges, "1-3,7", "the batch's --pages, if it has --per-page")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """Export"""

    openai: bool = switch("write OpenAI's batch output")


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    """Verify"""

    layers: int | None = option(
        parsers.count, "N", "language layers to compare (2, or enough to have one of each kind)"
    )


@dataclass(frozen=True, kw_only=True)
class RankOptions(Options):
    """Ranks"""

    gpus: int | None = option(parsers.count, "N", "ranks to start on this node, or for plan to plan (all GPUs)")


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """Plan"""

    nodes: int | None = option(parsers.count, "N", "plan for so many nodes, each with --gpus")
    host_memory: float | None = option(parsers.gibibytes, "GIB", "plan for nodes with so much memory")


@dataclass(frozen=True, kw_only=True)
class GeneralOptions(Options):
    """General"""

    json: bool = switch("print a JSON object in place of text")
    verbose: bool = switch("show library warnings and tracebacks")


@dataclass(frozen=True)
class Command:
    usage: str
    purpose: str
    groups: tuple[type[Options], ...]
    has_ranks: bool = True

    def fields(self) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for group in self.groups for field in dataclasses.fields(group)}


_RUNNING = (EngineOptions, RankOptions, ParallelOptions, GeneralOptions, VllmOptions)
_SHARED = (ModelOptions, MediaOptions, Sampling, StructuredOutput, TemplateOptions, *_RUNNING)
_OF_MANY = (BatchOptions, ColumnOptions, ConcurrencyOptions)
_ON_RECORDINGS = (ModelOptions, MediaOptions, TaskAnswerOptions, ConcurrencyOptions, *_RUNNING)
COMMANDS = {
    "run": Command("[MEDIA ...]", "answer one question", (PromptOptions, ConversationOptions, RemoteOptions, *_SHARED)),
    "chat": Command("chat [MEDIA ...]", "hold a conversation", (PromptOptions, ChatOptions, RemoteOptions, *_SHARED)),
    "find": Command("find TEXT VIDEO ...", "say when something is seen or said", (FindOptions, *_ON_RECORDINGS)),
    "timeline": Command("timeline VIDEO", "describe a long video in chapters", (TimelineOptions, *_ON_RECORDINGS)),
    "plan": Command(
        "plan [MEDIA ...]",
        "say whether it would fit, without weights",
        (PlanOptions, PromptOptions, ConversationOptions, *_OF_MANY, ServerOptions, *_SHARED),
        has_ranks=False,
    ),
    "batch": Command(
        "batch INPUT --output F",
        "answer a table or a folder, resumably",
        (*_OF_MANY, PromptOptions, *_SHARED),
    ),
    "status": Command(
        "status OUTPUT",
        "say how far a batch has got",
        (StatusOptions, ColumnOptions, PromptOptions, GeneralOptions),
        has_ranks=False,
    ),
    "export": Command(
        "export OUTPUT F",
        "merge its results into JSONL, Parquet or CSV",
        (ExportOptions, GeneralOptions),
        has_ranks=False,
    ),
    "serve": Command(
        "serve [MODEL]", "answer OpenAI's clients over HTTP", (ServerOptions, ConcurrencyOptions, *_SHARED)
    ),
    "verify": Command(
        "verify [MEDIA ...]",
        "compare the fast path with stock Transformers",
        (VerifyOptions, ModelOptions, MediaOptions, *_RUNNING),
    ),
}


@dataclass(frozen=True)
class Arguments:
    command: str
    inputs: tuple[str, ...] = ()
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: The help or the version, which is then all that there is to do.
    reply: str | None = None
    has_model_first: bool = False

    @property
    def has_ranks(self) -> bool:
        return COMMANDS[self.command].has_ranks and "server" not in self.values


def parse(argv: list[str]) -> Arguments:
    name, words = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("run", argv)
    command = COMMANDS[name]
    if words == ["--version"]:
        return Arguments(name, reply=f"tpinfer {version('tpinfer')}")
    quoted = quote(words, command.fields())
    if argv in ([], ["--help"], ["-h"]):
        return Arguments(name, reply=overview())
    if quoted is None:
        return Arguments(name, reply=help_text(name))

    def collect(*inputs: str, **values: Any) -> Arguments:
        return Arguments(name, inputs, values)

    keywords = [inspect.Parameter(field, inspect.Parameter.KEYWORD_ONLY, default=None) for field in command.fields()]
    positional = inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)
    collect.__signature__ = inspect.Signature([positional, *keywords])  # type: ignore[attr-defined]
    import fire  # it takes a tenth of a second, which help and mistyped flags need not wait for

    arguments: Arguments = fire.Fire(collect, quoted, serialize=lambda _: None)
    for group in command.groups:
        group.pick(arguments.values)
    RequestOptions.pick(arguments.values)  # for options of different groups that exclude each other
    return _with_model_named(_with_lines_settled(arguments))


def read_command_line(argv: list[str]) -> Arguments:
    """As `parse`, but a first word that is neither a command nor a file is refused before anything is imported."""
    word = argv[0] if argv else "run"
    if word not in COMMANDS and re.fullmatch(r"\w[\w-]*", word) and not os.path.exists(word):
        raise InputError(f"{word}: no such file, and no such command.{suggestion(word, COMMANDS) or ' See --help.'}")
    arguments = parse(argv)
    for given in arguments.inputs if arguments.command in ("run", "chat", "plan") else ():
        is_sentence = re.search(r"\?$|^[^/]* [^/.]*\.?$", given) and not is_url(given)
        if is_sentence and not os.path.exists(given):
            raise InputError(f"{given}: no such file. If it is the question, put --prompt before it.")
    return arguments


def _with_lines_settled(arguments: Arguments) -> Arguments:
    """A speech model is planned for and shared only if it is named. A row's paths are relative to its own file."""
    values = dict(arguments.values)
    media = MediaOptions.pick(values)
    if media.transcribe and "server" not in values:
        values.setdefault("speech_model", "auto")
    path = None if media.subtitles == "auto" else local_path(media.subtitles)
    if path and not os.path.exists(path):
        raise InputError(f"{media.subtitles}: no such file.", option="subtitles")
    if path:
        values["subtitles"] = os.path.abspath(path)
    return dataclasses.replace(arguments, values=values)


def _with_model_named(arguments: Arguments) -> Arguments:
    """`serve MODEL`, and `plan MODEL` as its rehearsal."""
    first = arguments.inputs[0] if arguments.inputs else None
    is_unnamed = "model" not in arguments.values
    if first and is_unnamed and (arguments.command == "serve" or (arguments.command == "plan" and _is_model(first))):
        values = arguments.values | {"model": first}
        arguments = Arguments(arguments.command, arguments.inputs[1:], values, has_model_first=True)
    if arguments.command == "serve" and arguments.inputs:
        raise InputError(f"serve takes one model, and {arguments.inputs[0]} would be a second.")
    return arguments


def _is_model(word: str) -> bool:
    """As against a picture, a video or a folder of frames."""
    if os.path.exists(word):
        return any(os.path.isfile(os.path.join(word, name)) for name in ("config.json", "adapter_config.json"))
    owner, _, name = word.partition("/")
    is_hub_id = re.fullmatch(r"[\w-]+/[\w.-]+", word) and not os.path.exists(owner)
    return bool(is_hub_id) and mimetypes.guess_type(name)[0] is None


def overview() -> str:
    commands = [f"  tpinfer {command.usage:<24}{command.purpose}" for command in COMMANDS.values()]
    return OVERVIEW.format(commands="\n".join(commands))


def help_text(name: str) -> str:
    lines = [f"Usage: tpinfer {COMMANDS[name].usage} [flags]", "", f"This will {COMMANDS[name].purpose}."]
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
