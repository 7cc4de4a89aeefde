"""Models whose video is a run of small groups of frames, each of which the vision tower sees alone."""

import itertools
import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from tpinfer.families.base import Family
from tpinfer.families.encoder import Encoder, resized_as_processor
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter, timing
from tpinfer.media import Clip, Sample
from tpinfer.media.base import Stretch
from tpinfer.options import PartOptions


class GroupedPrompter(Prompter):
    takes_video = True
    writes_times = True

    @property
    def group_size(self) -> int:
        return int(getattr(self.processor.video_processor, "temporal_patch_size", None) or 1)

    def describe_video(self, clip: Clip, stretch: Stretch, samples: list[Sample], options: PartOptions) -> Visual:
        size = self.input_size(clip, options)
        count = len(samples)
        inputs, text = self.probe("video", (self.probed_frames(count), 3, size[1], size[0]), timing(stretch, samples))
        num_groups = math.ceil(count / self.group_size)
        pieces = [self.count_placeholders(text) // num_groups] * num_groups
        grid = tuple(inputs["video_grid_thw"][0].tolist()) if "video_grid_thw" in inputs else ()
        patch = self.processor.video_processor.patch_size
        shown = (grid[2] * patch, grid[1] * patch) if grid else size
        pixels = inputs["pixel_values_videos"].numel() // 3 // num_groups
        return Visual(clip, options, samples, size, shown, text, pieces, pixels, {}, grid)

    def probed_frames(self, count: int) -> int:
        return count


class GroupedEncoder(Encoder):
    def pixels(self, visual: Visual, pieces: Sequence[int]) -> Generator[dict[str, Any]]:
        if not visual.samples:
            yield from super().pixels(visual, pieces)
            return
        assert isinstance(self.prompter, GroupedPrompter)
        size = self.prompter.group_size
        groups = [visual.samples[index * size : (index + 1) * size] for index in pieces]
        frames = self.frames(visual, list(itertools.chain(*groups)))
        settings = {"do_sample_frames": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        for samples in groups:
            stack = torch.stack([next(frames) for _ in samples])
            yield dict(self.prompter.processor.video_processor([stack], **settings, **visual.settings))

    def encode(self, model: PreTrainedModel, visual: Visual, inputs: dict[str, Any]) -> Tensor:
        return self.features(model, "video" if visual.samples else "image", inputs)


class Grouped(Family):
    prompter_type = GroupedPrompter
    encoder_type = GroupedEncoder


class SharedBudgetPrompter(GroupedPrompter):
    """The frames share a budget of pixels, so their size is fixed for the whole video and not for each group."""

    piece_closing = r"<[^<>\s]+>\d*"  # GLM writes a group's time after it

    def describe_video(self, clip: Clip, stretch: Stretch, samples: list[Sample], options: PartOptions) -> Visual:
        visual = super().describe_video(clip, stretch, samples, options)
        return replace(visual, size=visual.shown_size, settings={"do_resize": False})

    def probed_frames(self, count: int) -> int:
        return max(count, self.group_size)  # the processor repeats a lone frame only after it has refused it


class SharedBudgetEncoder(GroupedEncoder):
    def resize(self, image: Image.Image, visual: Visual) -> Tensor:
        return resized_as_processor(image, visual, self.prompter) if visual.samples else super().resize(image, visual)


class SharedBudget(Family):
    prompter_type = SharedBudgetPrompter
    encoder_type = SharedBudgetEncoder
