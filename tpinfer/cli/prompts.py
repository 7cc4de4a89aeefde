"""The prompt that the command line gives, and how a table's columns go with it. It imports no torch."""

from tpinfer.batch.columns import Columns
from tpinfer.cli.arguments import Arguments, ColumnOptions, PromptOptions
from tpinfer.errors import InputError
from tpinfer.text import read_text


def prompt_text(options: PromptOptions) -> str | None:
    if not options.prompt_file:
        return options.prompt
    text = read_text(options.prompt_file).rstrip()  # an editor's final newline is no part of the prompt
    if not text:
        raise InputError(f"{options.prompt_file}: the file is empty.")
    return text


def batch_columns(arguments: Arguments, prompt: str | None, strict: bool = True) -> Columns:
    options = ColumnOptions.pick(arguments.values)
    prompts = PromptOptions.pick(arguments.values)
    texts = {"prompt": prompt, "system": prompts.system} if options.prompt_fields else None
    return Columns(options.column or (), options.keep or (), texts, strict)
