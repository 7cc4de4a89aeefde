"""LLaVA-OneVision: a lone picture is seen in tiles that are stitched afterwards, and frames are pooled."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tpinfer.families.base import Family
from tpinfer.families.encoder import Encoder, as_rows
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter
from tpinfer.media import Picture
from tpinfer.options import PartOptions


class LlavaOnevisionPrompter(Prompter):
    takes_video = True

    def picture_settings(self, picture: Picture, options: PartOptions, pictures: int) -> dict[str, Any]:
        return {"among_others": pictures > 1}

    def process(self, kind: str, pixels: Tensor, among_others: bool = False, **settings: Any) -> tuple[Any, str]:
        if not among_others:
            return super().process(kind, pixels, **settings)
        # One of several pictures is padded to a square and not tiled. The processor does that only for a list.
        inputs = self.processor.image_processor(
            [[pixels, pixels]], input_data_format="channels_first", return_tensors="pt", **settings
        )
        text = self.processor.replace_image_token(inputs, 0)
        return {
            "pixel_values": inputs["pixel_values"][:1],
            "image_sizes": inputs["image_sizes"][:1],
            "batch_num_images": torch.tensor([2]),
        }, text


class LlavaOnevisionEncoder(Encoder):
    def encode(self, model: PreTrainedModel, visual: Visual, inputs: dict[str, Any]) -> Tensor:
        if not visual.samples:
            return super().encode(model, visual, inputs)
        # Each call ends with a newline feature, which only the video's last piece has room for.
        return as_rows(model.get_video_features(inputs["pixel_values"][None], return_dict=True).pooler_output)[:, None]


class LlavaOnevision(Family):
    prompter_type = LlavaOnevisionPrompter
    encoder_type = LlavaOnevisionEncoder
