"""InternVL3, in the repositories that end in -hf: square tiles, one for each frame of a video."""

from tpinfer.families.base import Family
from tpinfer.families.prompter import Prompter


class InternVLPrompter(Prompter):
    takes_video = True
    tiled = True
    probe_device = "meta"


class InternVL(Family):
    prompter_type = InternVLPrompter
