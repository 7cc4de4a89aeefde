"""From the command line's words and files to a conversation, and the contact sheet of it."""

import json
from collections.abc import Iterator
from pathlib import Path

from PIL.Image import Image
from torchvision.transforms.v2.functional import to_pil_image

from tpinfer import log
from tpinfer.cli.arguments import Arguments, ConversationOptions, PromptOptions
from tpinfer.errors import InputError
from tpinfer.families.base import Family
from tpinfer.families.messages import Turn, parse_messages, relative_to, single_turn, with_system
from tpinfer.families.prompt import Prompt
from tpinfer.media.sheet import save_sheet
from tpinfer.media.text import read_text
from tpinfer.options import MediaOptions


def prompt_text(options: PromptOptions) -> str | None:
    if not options.prompt_file:
        return options.prompt
    text = read_text(options.prompt_file).rstrip()  # an editor's final newline is no part of the prompt
    if not text:
        raise InputError(f"{options.prompt_file}: the file is empty.")
    return text


def conversation(arguments: Arguments) -> list[Turn]:
    options, media = PromptOptions.pick(arguments.values), MediaOptions.pick(arguments.values)
    path = ConversationOptions.pick(arguments.values).messages
    if path is None:
        return single_turn(arguments.inputs, prompt_text(options), options.system, media)
    if arguments.inputs or options.prompt is not None or options.prompt_file:
        raise InputError("--messages is the whole conversation, so it goes without MEDIA, --prompt and --prompt-file.")
    return with_system(read_messages(path, media), options.system)


def read_messages(path: str, media: MediaOptions) -> list[Turn]:
    text = read_text(path)
    try:
        content = json.loads(text, strict=False)
        turns = parse_messages(content.get("messages") if isinstance(content, dict) else content, media)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return relative_to(Path(path).parent, turns)


def save_frames(arguments: Arguments, family: Family, prompt: Prompt | int) -> None:
    if not (path := ConversationOptions.pick(arguments.values).save_frames):
        return
    if isinstance(prompt, int) or not prompt.visuals:
        raise InputError("--save-frames needs a picture or a video to show.")
    if any(source.path == str(Path(path).resolve()) for visual in prompt.visuals for source in visual.media.sources):
        raise InputError(f"--save-frames would overwrite the input {path}.")

    def frames() -> Iterator[tuple[str, Image]]:
        for visual in prompt.visuals:
            name = Path(visual.media.name).name
            labels = [f"{sample.time:.2f} s  {name}" for sample in visual.samples] or [name]
            yield from zip(labels, map(to_pil_image, family.encoder.frames(visual, visual.samples)))

    count = sum(len(visual.samples) or 1 for visual in prompt.visuals)
    save_sheet(path, frames(), count)
    log.note(f"Wrote {log.plural(count, 'frame')} to {path}")
