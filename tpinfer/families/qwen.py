"""Qwen2-VL to Qwen4: any resolution, frames in pairs, and positions in time, height and width."""

import itertools
import math
import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from qwen_vl_utils.vision_process import FPS_MIN_FRAMES, smart_nframes
from torch import Tensor
from transformers import PreTrainedModel
from transformers.image_utils import SizeDict
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tpinfer.families.base import Family
from tpinfer.families.encoder import Encoder, as_rows, resized_as_processor
from tpinfer.families.limits import refuse_too_many_media_tokens
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter, timing
from tpinfer.families.qwen_sizing import Size, Sizing
from tpinfer.media import Clip, Picture, Sample, limits
from tpinfer.media.base import Stretch
from tpinfer.options import PartOptions


class Qwen3VLPrompter(Prompter):
    takes_video = True
    default_fps = 2.0
    resizes_frames = True
    writes_times = True
    thinking_tokens = 40_960

    @property
    def group_size(self) -> int:
        return self.sizing.pair

    def frame_limit(self, options: PartOptions) -> int:
        return options.max_frames or self.processor.video_processor.max_frames

    def frame_count(self, stretch: Stretch, options: PartOptions) -> int:
        most = min(stretch.frames, self.frame_limit(options))
        seconds = stretch.end - stretch.start
        # The reference rule knows only even counts. The processor completes an odd one by repeating its last frame.
        if most < FPS_MIN_FRAMES or seconds * self.frame_rate(options) >= most:
            return most
        fewest = options.min_frames or self.processor.video_processor.min_frames
        rule = {"fps": self.frame_rate(options) * (1 + 1e-9), "min_frames": fewest, "max_frames": most}
        return int(smart_nframes(rule, stretch.frames, stretch.frames / seconds))

    def placeholder(self, kind: str) -> str:
        return f"<|vision_start|>{super().placeholder(kind)}<|vision_end|>"

    @cached_property
    def sizing(self) -> Sizing:
        vision = self.config.vision_config
        return Sizing(vision.patch_size * vision.spatial_merge_size, vision.temporal_patch_size)

    def usual_size(self, kind: str, options: PartOptions) -> SizeDict:
        return replace(getattr(self.processor, f"{kind}_processor").size, **options.processor_size)

    def describe_picture(self, picture: Picture, options: PartOptions, pictures: int) -> Visual:
        size = self.sizing.picture(picture, options, self.usual_size("image", options))
        limits.check_resized(picture.name, size, limits.PICTURE_PIXELS)
        text = self.processor.image_token * self.sizing.tokens(size)
        return self._visual(picture, options, [], size, text, 0.0)

    def describe_video(self, clip: Clip, stretch: Stretch, samples: list[Sample], options: PartOptions) -> Visual:
        count = max(self.sizing.pair, len(samples))
        width, height = size = self.frame_size(clip, options, count)
        limits.check_resized(clip.name, size, limits.FRAME_PIXELS)
        refuse_too_many_media_tokens(clip.name, count // self.sizing.pair * self.sizing.tokens(size))
        settings = timing(stretch, samples) | {"do_resize": False, "cap_pixels_per_frame": True}
        inputs, text = self.probe("video", (count, 3, height, width), settings)
        return self._visual(clip, options, samples, size, text, float(inputs.get("second_per_grid_ts", [0])[0]))

    def frame_size(self, clip: Clip, options: PartOptions, count: int) -> Size:
        return self.sizing.qwen3_frame(clip, options, count, self.usual_size("video", options))

    def _visual(
        self, media: Any, options: PartOptions, samples: list[Sample], size: Size, text: str, seconds: float
    ) -> Visual:
        width, height = size
        patch = self.config.vision_config.patch_size
        pair = self.sizing.pair
        pairs = max(1, math.ceil(len(samples) / pair))
        pieces = [self.sizing.tokens(size)] * pairs
        grid = (pairs, height // patch, width // patch)
        return Visual(media, options, samples, size, size, text, pieces, width * height * pair, {}, grid, seconds)


class Qwen25VLPrompter(Qwen3VLPrompter):
    """It knows only a uniform rate, so text among the frames cuts a video into several clips."""

    writes_times = False

    def expand(self, text: str, visuals: Sequence[Visual]) -> str:
        if not any(visual.inserts for visual in visuals):
            return super().expand(text, visuals)
        token = self.processor.video_token
        run = re.compile(f"(?:{re.escape(token)})++")
        framed = [
            replace(visual, text=run.sub(r"<|vision_start|>\g<0><|vision_end|>", visual.text)) for visual in visuals
        ]
        return super().expand(text.replace(self.placeholder("video"), token), framed)

    def grids(self, visual: Visual) -> list[tuple[int, ...]]:
        num_pieces, *area = visual.grid
        cuts = [place for place, insert in enumerate(visual.inserts) if insert and 0 < place < num_pieces]
        return [(stop - start, *area) for start, stop in itertools.pairwise([0, *cuts, num_pieces])]

    def frame_size(self, clip: Clip, options: PartOptions, count: int) -> Size:
        return self.sizing.qwen2_frame(clip, options, count, self.usual_size("video", options))


class Qwen35Prompter(Qwen3VLPrompter):
    thinking_tokens = 32_768

    def advised_sampling(self, thinking: bool) -> str | None:
        spread = "--temperature 1 --top-p 0.95" if thinking else "--temperature 0.7 --top-p 0.8"
        return f"{spread} --top-k 20 --presence-penalty 1.5"


class QwenEncoder(Encoder):
    joins_pieces = True

    @property
    def depth(self) -> int:
        return 1 + len(getattr(self.config.vision_config, "deepstack_visual_indexes", None) or ())

    def resize(self, image: Image.Image, visual: Visual) -> Tensor:
        return resized_as_processor(image, visual, self.prompter)

    def pixels(self, visual: Visual, pieces: Sequence[int]) -> Generator[dict[str, Any]]:
        settings = {"do_resize": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        if not visual.samples:
            yield dict(self.prompter.processor.image_processor([next(self.frames(visual, []))], **settings))
            return
        pair = self.config.vision_config.temporal_patch_size
        pairs = [visual.samples[index * pair : (index + 1) * pair] for index in pieces]
        frames = self.frames(visual, list(itertools.chain(*pairs)))
        for samples in pairs:
            stack = torch.stack([next(frames) for _ in samples])
            inputs = self.prompter.processor.video_processor(
                [stack], do_sample_frames=False, cap_pixels_per_frame=True, **settings
            )
            yield {"pixel_values": inputs["pixel_values_videos"], "image_grid_thw": inputs["video_grid_thw"]}

    def encode(self, model: PreTrainedModel, visual: Visual, inputs: dict[str, Any]) -> Tensor:
        output = model.base_model.get_image_features(**inputs, return_dict=True)
        return torch.stack(
            [as_rows(layer) for layer in (output.pooler_output, *output.get("deepstack_features", ()))], dim=1
        )

    def chunk_inputs(self, model: PreTrainedModel, ids: Tensor, is_media: Tensor, features: Tensor) -> dict[str, Any]:
        if self.depth == 1 or not len(features):
            return super().chunk_inputs(model, ids, is_media, features)
        # Embeddings alone would lose the deepstack features.
        # Positions are given, so every placeholder can pass for an image's.
        output = BaseModelOutputWithPooling(pooler_output=[features[:, 0]])
        output.deepstack_features = [[layer] for layer in features.unbind(1)[1:]]
        return {
            "input_ids": ids.masked_fill(is_media, self.config.image_token_id),
            "mm_encoder_outputs": {"image": output},
        }


class Qwen3VL(Family):
    prompter_type = Qwen3VLPrompter
    encoder_type = QwenEncoder


class Qwen35(Family):
    prompter_type = Qwen35Prompter
    encoder_type = QwenEncoder


class Qwen25VL(Family):
    prompter_type = Qwen25VLPrompter
    encoder_type = QwenEncoder
