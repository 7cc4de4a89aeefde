"""SmolVLM: square tiles, one for each frame of a video."""

import math
from typing import Any

from torch import Tensor

from tpinfer.families.base import Family
from tpinfer.families.encoder import Encoder
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter
from tpinfer.media import Picture
from tpinfer.options import PartOptions


class SmolVLMPrompter(Prompter):
    takes_video = True
    tiled = True
    probe_device = "meta"

    def picture_settings(self, picture: Picture, options: PartOptions, pictures: int) -> dict[str, Any]:
        if options.max_pixels is None and not options.processor_size:
            return {}
        edge = options.processor_size.get("longest_edge", self.processor.image_processor.size.longest_edge)
        # The processor enlarges every picture to its longest edge, so shrinking the picture alone would save nothing.
        if options.max_pixels:
            shape = max(picture.width, picture.height) / min(picture.width, picture.height)
            edge = min(edge, int(math.sqrt(options.max_pixels * shape)))
        return {"size": {"longest_edge": max(2, edge)}}


class SmolVLMEncoder(Encoder):
    joins_pieces = True

    def encode(self, model: Any, visual: Visual, inputs: dict[str, Any]) -> Tensor:
        return super().encode(model, visual, {"pixel_values": inputs["pixel_values"][None]})


class SmolVLM(Family):
    prompter_type = SmolVLMPrompter
    encoder_type = SmolVLMEncoder
