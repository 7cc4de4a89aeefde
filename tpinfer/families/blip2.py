"""BLIP-2 on OPT: no plan and no chat template. One picture's query tokens come first, then the text as it is."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from tpinfer.errors import InputError
from tpinfer.families.base import Family
from tpinfer.families.encoder import Encoder
from tpinfer.families.prompt import Visual
from tpinfer.families.prompter import Prompter


class Blip2Prompter(Prompter):
    probe_device = "meta"

    def description_request(self, visuals: Sequence[Visual]) -> str:
        return ""  # with no text it writes a caption

    def render(self, messages: list[dict[str, Any]]) -> str:
        parts = [part for message in messages for part in message["content"]]
        if (pictures := sum("text" not in part for part in parts)) > 1:
            raise InputError(f"BLIP-2 takes one picture, not {pictures}.")
        return (
            str(self.processor.image_token) * pictures
            + self.tokenizer.bos_token
            + "".join(part.get("text", "") for part in parts)
        )

    def expand(self, text: str, visuals: Sequence[Visual]) -> str:
        return text.replace(str(self.processor.image_token), visuals[0].text, 1)

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True)["input_ids"]

    def process(self, kind: str, pixels: Tensor, **settings: Any) -> tuple[Any, str]:
        inputs = self.processor.image_processor(
            [pixels], input_data_format="channels_first", return_tensors="pt", **settings
        )
        return inputs, str(self.processor.image_token) * self.config.num_query_tokens


class Blip2Encoder(Encoder):
    def language_model(self, model: Any) -> Any:
        return model.language_model


class Blip2(Family):
    prompter_type = Blip2Prompter
    encoder_type = Blip2Encoder
    extra_plan: ClassVar[Mapping[str, str]] = {
        "*.self_attn.[qkv]_proj": "colwise",
        "*.self_attn.out_proj": "rowwise",
        "*.fc1": "colwise",
        "*.fc2": "rowwise",
    }
