"""From the command line's words and files to a conversation, or to a table's columns. It imports no torch."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tpinfer.cli.arguments import Arguments, ColumnOptions, ConversationOptions, PromptOptions
from tpinfer.errors import InputError
from tpinfer.locations import local_path, require_writable_folder
from tpinfer.messages import Turn, media_parts, name_unused, parse_messages, relative_to, single_turn, with_system
from tpinfer.options import MediaOptions, RequestOptions
from tpinfer.options.engine import USUAL_NUM_SEQS
from tpinfer.text import read_json, read_text

if TYPE_CHECKING:
    from tpinfer.batch.columns import Columns


def prompt_text(options: PromptOptions) -> str | None:
    if not options.prompt_file:
        return options.prompt
    text = read_text(options.prompt_file).rstrip()  # an editor's final newline is no part of the prompt
    if not text:
        raise InputError(f"{options.prompt_file}: the file is empty.")
    return text


def batch_columns(arguments: Arguments, prompt: str | None, strict: bool = True) -> "Columns":
    from tpinfer.batch.columns import Columns  # which a question for a server need not wait for

    options = ColumnOptions.pick(arguments.values)
    prompts = PromptOptions.pick(arguments.values)
    texts = {"prompt": prompt, "system": prompts.system} if options.prompt_fields else None
    if not options.per_page:
        return Columns(options.column or (), options.keep or (), texts, strict)
    from tpinfer.batch.pages import rows_by_page

    split = partial(rows_by_page, MediaOptions.pick(arguments.values).pages)
    return Columns(options.column or (), options.keep or (), texts, strict, split)


class Question(NamedTuple):
    turns: list[Turn]
    options: RequestOptions

    @property
    def max_num_seqs(self) -> int:
        """Its samples are drawn together."""
        return min(self.options.n or 1, USUAL_NUM_SEQS)


def read_question(arguments: Arguments) -> Question:
    prompts = PromptOptions.pick(arguments.values)
    path = ConversationOptions.pick(arguments.values).messages
    if path is None:
        options = RequestOptions.pick(arguments.values)
        return Question(single_turn(arguments.inputs, prompt_text(prompts), prompts.system, options), options)
    if arguments.inputs or prompts.prompt is not None or prompts.prompt_file:
        raise InputError("--messages is the whole conversation, so it goes without MEDIA, --prompt and --prompt-file.")
    return read_messages(path, arguments.values)


def read_messages(path: str, flags: Mapping[str, Any]) -> Question:
    """A list of messages, or an object with `messages`, `system` and a request's options, over which flags win."""
    content = read_json(path)
    folder = Path(path).parent
    record = content if isinstance(content, dict) else {"messages": content}
    record = {"max_tokens" if key == "max_completion_tokens" else key: value for key, value in record.items()}
    try:
        options = RequestOptions().updated_from_file(record, folder).updated(flags)
        system = PromptOptions(system=record.get("system")).updated(flags).system
        turns = with_system(parse_messages(record.get("messages"), options), system)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    name_unused(record, ("messages", "system", *RequestOptions.names()), path)
    return Question(relative_to(folder, turns), options)


def check_drawing(arguments: Arguments, turns: Sequence[Turn]) -> str | None:
    """Return the file that --draw names, if there is something to draw on and it would overwrite none of that."""
    path = ConversationOptions.pick(arguments.values).draw
    if not path:
        return None
    inputs = [local_path(part.location) for part in media_parts(turns)]
    if not inputs:
        raise InputError("--draw needs a picture, a document or a video to draw on.")
    if os.path.realpath(path) in map(os.path.realpath, filter(None, inputs)):
        raise InputError(f"--draw would overwrite the input {path}.")
    require_writable_folder(path)
    return path
