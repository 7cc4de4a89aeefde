"""How a conversation becomes tokens. This is the general route; a family overrides the little that differs."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer
from transformers.video_utils import VideoMetadata

from tpinfer import log
from tpinfer.errors import InputError, first_line
from tpinfer.families.prompt import Prompt, Visual
from tpinfer.media import Clip, Picture, Sample
from tpinfer.media.base import Stretch
from tpinfer.model import internals
from tpinfer.model.blueprint import Blueprint
from tpinfer.options import PartOptions

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


class Prompter:
    takes_video = False
    #: The processor cuts a picture into tiles that the vision tower sees separately, each for as many tokens.
    tiled = False
    #: Sizes are found by running the processor on an empty picture. On the meta device that costs nothing.
    probe_device = "cpu"
    #: For processors that say nothing of sampling.
    default_fps, default_max_frames = 1.0, 32

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.config, self.name = blueprint, blueprint.config, blueprint.files.name
        self.multimodal = hasattr(blueprint.skeleton, "get_image_features") or hasattr(
            blueprint.skeleton.base_model, "get_image_features"
        )
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video"))
        self.placeholder_ids = [token for token in dict.fromkeys(ids) if token is not None] if self.multimodal else []

    @property
    def has_tokenizer(self) -> bool:
        return any((self.blueprint.files.folder / name).exists() for name in TOKENIZER_FILES)

    @cached_property
    def processor(self) -> Any:
        if not self.has_tokenizer:
            raise InputError(f"{self.name} has no tokenizer files.")
        try:
            auto_class = AutoProcessor if self.multimodal else AutoTokenizer
            return auto_class.from_pretrained(
                self.blueprint.files.folder, trust_remote_code=self.blueprint.trust_remote_code
            )
        except Exception as error:
            raise InputError(f"The processor of {self.name} cannot be loaded: {first_line(error)}") from None

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def media_refusal(self) -> str | None:
        if type(self) is Prompter and {"token_type_ids", "mm_token_type_ids"} & set(self.processor.model_input_names):
            why = "its pictures need attention in both directions, or positions of their own"
            return f"tpinfer runs {self.config.model_type} on text only: {why}."
        return None

    def description_request(self, visuals: Sequence[Visual]) -> str:
        kinds = {visual.kind for visual in visuals}
        if len(kinds) > 1:
            return "Describe these images and videos."
        return f"Describe this {kinds.pop()}." if len(visuals) == 1 else f"Describe these {kinds.pop()}s."

    def render(self, messages: list[dict[str, Any]]) -> str:
        if self.processor.chat_template:
            return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        log.note_once(f"{self.name} has no chat template, so it is given the text as it is.")
        parts = [part for m in messages for part in (m["content"] if self.multimodal else [{"text": m["content"]}])]
        return "".join(part["text"] if "text" in part else str(self.processor.image_token) for part in parts)

    def expand(self, text: str, visuals: Sequence[Visual]) -> str:
        """Put each visual's text in place of the template's one token for it."""
        images, videos = ([visual.text for visual in visuals if visual.kind == kind] for kind in ("image", "video"))
        return self.processor.get_text_with_replacements([text], images, videos)[0][0]

    def tokenize(self, text: str) -> list[int]:
        """`text` has the user's control tokens marked."""
        ids = self.tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True)["input_ids"]
        # Processors add the opening token unless the template has; a lone tokenizer's template is left to itself.
        opening = self.tokenizer("")["input_ids"][:1] if self.multimodal or not self.processor.chat_template else []
        lacks_opening = opening == [self.tokenizer.bos_token_id] and ids[:1] != opening
        return opening + ids if lacks_opening else ids

    def frame_limit(self, options: PartOptions) -> int:
        return options.max_frames or self.processor.video_processor.num_frames or self.default_max_frames

    def frame_rate(self, options: PartOptions) -> float:
        return options.fps or getattr(self.processor.video_processor, "fps", None) or self.default_fps

    def frame_count(self, stretch: Stretch, options: PartOptions) -> int:
        wanted = round((stretch.end - stretch.start) * self.frame_rate(options))
        return min(max(wanted, options.min_frames or 1), self.frame_limit(options))

    def describe_picture(self, picture: Picture, options: PartOptions, pictures: int) -> Visual:
        """`pictures` counts those in the whole prompt."""
        size, settings = self.input_size(picture, options), self.picture_settings(picture, options, pictures)
        inputs, text = self.probe("image", (3, size[1], size[0]), settings)
        tiles = math.prod(inputs["pixel_values"].shape[:-3]) if self.tiled else 1
        pieces = [self.count_placeholders(text) // tiles] * tiles
        return Visual(picture, options, [], size, text, pieces, inputs["pixel_values"].numel() // 3 // tiles, settings)

    def describe_video(self, clip: Clip, stretch: Stretch, samples: list[Sample], options: PartOptions) -> Visual:
        size, count = self.input_size(clip, options), len(samples)
        inputs, text = self.probe("video", (count, 3, size[1], size[0]), timing(stretch, samples))
        each, extra = divmod(self.count_placeholders(text), count)
        return Visual(
            clip,
            options,
            samples,
            size,
            text,
            [each] * (count - 1) + [each + extra],
            frame_pixels(inputs).numel() // 3 // count,
        )

    def input_size(self, media: Picture | Clip, options: PartOptions) -> tuple[int, int]:
        if options.resized_width and options.resized_height:
            return options.resized_width, options.resized_height
        scale = min(1, math.sqrt((options.max_pixels or math.inf) / (media.width * media.height)))
        return max(1, int(media.width * scale)), max(1, int(media.height * scale))

    def picture_settings(self, picture: Picture, options: PartOptions, pictures: int) -> dict[str, Any]:
        return {}

    def probe(self, kind: str, shape: tuple[int, ...], settings: Mapping[str, Any]) -> tuple[Any, str]:
        blank = torch.zeros(shape, dtype=torch.uint8, device=self.probe_device)
        return self.process(kind, blank, **settings, resample=Image.Resampling.BICUBIC)

    def process(self, kind: str, pixels: Tensor, **settings: Any) -> tuple[Any, str]:
        unsampled = {"do_sample_frames": False} if kind == "video" else {}
        return internals.process(
            self.processor, kind, pixels, input_data_format="channels_first", **unsampled, **settings
        )

    def count_placeholders(self, text: str) -> int:
        return sum(map(text.count, self.tokenizer.convert_ids_to_tokens(self.placeholder_ids)))

    def positions(self, prompt: Prompt) -> Tensor:
        """[1, tokens], or [3, 1, tokens] for time, height and width."""
        return torch.arange(len(prompt))[None]


def timing(stretch: Stretch, samples: Sequence[Sample]) -> dict[str, Any]:
    """Processors take a frame's time to be its index over the rate. At a rate of one, any true time can be given."""
    times = [sample.time for sample in samples]
    return {
        "video_metadata": [
            VideoMetadata(stretch.end - stretch.start, fps=1.0, duration=stretch.end, frames_indices=times)
        ]
    }


def frame_pixels(inputs: Mapping[str, Tensor]) -> Tensor:
    return inputs["pixel_values_videos" if "pixel_values_videos" in inputs else "pixel_values"]
