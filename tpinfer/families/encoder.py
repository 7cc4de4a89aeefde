"""How pixels become features, and enter the language model. This is the general route, as in `prompter.py`."""

import inspect
from collections.abc import Generator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import PreTrainedModel

from tpinfer.errors import InputError
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter, frame_pixels
from tpinfer.media import Sample

#: Patches that the tower takes at once, on a GPU and on the CPU. With fewer, it waits on launches or on its weights.
GPU_PATCHES, CPU_PATCHES = 4096, 1024


class Encoder:
    #: Whether the inputs of several pieces can be joined along their first axis, for one pass through the tower.
    joins_pieces = False

    def __init__(self, prompter: Prompter) -> None:
        """The prompter has the processor, whose sizes the prompt was made for."""
        self.prompter = prompter
        self.config = prompter.config

    @property
    def depth(self) -> int:
        """Features of one token: its embedding, and any that are added to later layers."""
        return 1

    def reaches(self, layer: int) -> bool:
        """Whether features enter at this layer or after it. The embedding comes before the first."""
        return layer < max(1, self.depth - 1)

    def patches(self, visual: Visual) -> int:
        """In one piece."""
        vision = self.config.vision_config
        side = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
        return int(visual.pixels // (side**2 * getattr(vision, "temporal_patch_size", 1)))

    def pieces_at_once(self, visual: Visual, cuda: bool) -> int:
        if not self.joins_pieces:
            return 1
        return min(len(visual.pieces), max(1, (GPU_PATCHES if cuda else CPU_PATCHES) // self.patches(visual)))

    def frames(self, visual: Visual, samples: Sequence[Sample]) -> Generator[Tensor]:
        """A picture, or the given frames of a video, each as uint8 [3, height, width]."""
        media: Any = visual.media
        for image in media.read(samples) if samples else [media.read()]:
            yield self.resize(image, visual)

    def resize(self, image: Image.Image, visual: Visual) -> Tensor:
        return pil_to_tensor(image.resize(visual.size, Image.Resampling.BICUBIC))

    def pixels(self, visual: Visual, pieces: Sequence[int]) -> Generator[dict[str, Any]]:
        """The vision tower's input for each of these pieces, made when it is asked for."""
        if visual.samples:
            for frame in self.frames(visual, [visual.samples[index] for index in pieces]):
                inputs = self.prompter.processor.video_processor(
                    [frame[None]], do_sample_frames=False, input_data_format="channels_first", return_tensors="pt"
                )
                yield {"pixel_values": frame_pixels(inputs)[0]}
            return
        inputs, _ = self.prompter.process("image", next(self.frames(visual, [])), **visual.settings)
        for index in pieces:
            yield (
                {"pixel_values": inputs["pixel_values"].flatten(0, -4)[index : index + 1]}
                if self.prompter.tiled
                else dict(inputs)
            )

    def encode(self, model: PreTrainedModel, visual: Visual, inputs: dict[str, Any]) -> Tensor:
        """[tokens, depth, hidden]"""
        return self.features(model, "image", inputs)

    def features(self, model: PreTrainedModel, kind: str, inputs: dict[str, Any]) -> Tensor:
        output = run_tower(model, kind, inputs)
        if output.get("deepstack_features"):
            raise InputError(
                f"{self.config.model_type} adds pictures to several layers, in a way that tpinfer does not know."
            )
        return as_rows(output.pooler_output)[:, None]

    def language_model(self, model: PreTrainedModel) -> Any:
        """What turns tokens or embeddings into logits."""
        return model

    def chunk_inputs(self, model: PreTrainedModel, ids: Tensor, is_media: Tensor, features: Tensor) -> dict[str, Any]:
        """The model's arguments for a chunk of a prompt with media. ids, is_media: [1, tokens]."""
        embeddings = model.get_input_embeddings()(ids.masked_fill(is_media, 0))
        embeddings[is_media] = features[:, 0]
        return {"inputs_embeds": embeddings}


def resized_as_processor(image: Image.Image, visual: Visual, prompter: Prompter) -> Tensor:
    """But to a size that was fixed for the whole video, and not for these few frames."""
    resample = getattr(prompter.processor, f"{visual.kind}_processor").resample
    return resize(pil_to_tensor(image), list(visual.size[::-1]), int(resample), antialias=True)


def run_tower(model: PreTrainedModel, kind: str, inputs: dict[str, Any]) -> Any:
    """By the base model's method where it has one, since some classes around it hide or drop its arguments."""
    name = f"get_{kind}_features"
    encoder = getattr(model.base_model if hasattr(model.base_model, name) else model, name)
    taken = inspect.signature(encoder).parameters
    return encoder(**{key: value for key, value in inputs.items() if key in taken}, return_dict=True)


def as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    return (
        features.flatten(0, -2)
        if isinstance(features, Tensor)
        else torch.cat([part.flatten(0, -2) for part in features])
    )
