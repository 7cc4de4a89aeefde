"""A batch's rows, and the contact sheet of a conversation."""

from collections.abc import Iterator
from pathlib import Path

from PIL.Image import Image
from torchvision.transforms.v2.functional import to_pil_image

from tpinfer import log
from tpinfer.batch.rows import Defaults, Rows
from tpinfer.cli.arguments import Arguments, ConversationOptions, PromptOptions
from tpinfer.cli.prompts import batch_columns, prompt_text
from tpinfer.errors import InputError
from tpinfer.families.base import Family
from tpinfer.families.prompt import Prompt
from tpinfer.media.sheet import save_sheet
from tpinfer.options import RequestOptions


def batch_rows(arguments: Arguments, shard: tuple[int, int] = (0, 1), fingerprints: bool = False) -> Rows:
    prompts = PromptOptions.pick(arguments.values)
    defaults = Defaults(prompt_text(prompts), prompts.system, RequestOptions.pick(arguments.values))
    return Rows(arguments.inputs, batch_columns(arguments, defaults.prompt), defaults, shard, fingerprints)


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
