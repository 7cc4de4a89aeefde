"""From the command line's words and files to a conversation, and the contact sheet of it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image
from torchvision.transforms.v2.functional import to_pil_image

from tpinfer import log
from tpinfer.batch.rows import Defaults, Rows
from tpinfer.cli.arguments import Arguments, ConversationOptions, PromptOptions
from tpinfer.cli.prompts import batch_columns, prompt_text
from tpinfer.errors import InputError
from tpinfer.families.base import Family
from tpinfer.families.messages import Turn, name_unused, parse_messages, relative_to, single_turn, with_system
from tpinfer.families.prompt import Prompt
from tpinfer.media.sheet import save_sheet
from tpinfer.options import RequestOptions
from tpinfer.options.engine import USUAL_NUM_SEQS
from tpinfer.text import read_json


def batch_rows(arguments: Arguments, shard: tuple[int, int] = (0, 1), fingerprints: bool = False) -> Rows:
    prompts = PromptOptions.pick(arguments.values)
    defaults = Defaults(prompt_text(prompts), prompts.system, RequestOptions.pick(arguments.values))
    return Rows(arguments.inputs, batch_columns(arguments, defaults.prompt), defaults, shard, fingerprints)


class Question(NamedTuple):
    turns: list[Turn]
    options: RequestOptions

    @property
    def max_num_seqs(self) -> int:
        """Its samples are drawn together."""
        return min(self.options.n or 1, USUAL_NUM_SEQS)


def question(arguments: Arguments) -> Question:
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


def save_frames(arguments: Arguments, family: Family, prompt: Prompt | int) -> None:
    path = ConversationOptions.pick(arguments.values).save_frames
    if not path:
        return
    if isinstance(prompt, int) or not prompt.visuals:
        raise InputError("--save-frames needs a picture or a video to show.")
    if any(source.path == str(Path(path).resolve()) for visual in prompt.visuals for source in visual.media.sources):
        raise InputError(f"--save-frames would overwrite the input {path}.")

    def frames() -> Iterator[tuple[str, Image]]:
        for visual in prompt.visuals:
            name = Path(visual.media.name).name
            labels = [f"{log.clock(sample.time, decimals=2)}  {name}" for sample in visual.samples] or [name]
            yield from zip(labels, map(to_pil_image, family.encoder.frames(visual, visual.samples)))

    count = sum(len(visual.samples) or 1 for visual in prompt.visuals)
    visual = next((visual for visual in prompt.visuals if visual.samples), prompt.visuals[0])
    middle = visual.samples[len(visual.samples) // 2 :][:1]
    as_shown = to_pil_image(next(family.encoder.frames(visual, middle))).resize(visual.shown_size)
    save_sheet(path, frames(), count, (f"As shown, {as_shown.width}x{as_shown.height}", as_shown))
    log.note(f"Wrote {log.plural(count, 'frame')} to {path}")
