"""SmolVLM: square tiles, one for each frame of a video."""

import math
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from tpinfer.families.base import Family
from tpinfer.families.encoder import Encoder
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter
from tpinfer.media import Picture, limits
from tpinfer.options import PartOptions


class SmolVLMPrompter(Prompter):
    takes_video = True
    tiled = True
    writes_times = True

    def picture_settings(self, picture: Picture, options: PartOptions, pictures: int) -> dict[str, Any]:
        if options.max_pixels is None and not options.processor_size:
            return {}
        edge = options.processor_size.get("longest_edge", self.processor.image_processor.size.longest_edge)
        # The processor enlarges every picture to its longest edge, so shrinking the picture alone would save nothing.
        if options.max_pixels:
            shape = max(picture.width, picture.height) / min(picture.width, picture.height)
            edge = min(edge, int(math.sqrt(options.max_pixels * shape)))
        limits.check_resized(picture.name, (edge, edge), limits.PICTURE_PIXELS)
        return {"size": {"longest_edge": max(2, edge)}}


class SmolVLMEncoder(Encoder):
    joins_pieces = True

    def encode(self, model: PreTrainedModel, visual: Visual, inputs: dict[str, Any]) -> Tensor:
        return super().encode(model, visual, {"pixel_values": inputs["pixel_values"][None]})


class SmolVLM(Family):
    prompter_type = SmolVLMPrompter
    encoder_type = SmolVLMEncoder
