"""A model with the two halves of what differs by family."""

import copy
from dataclasses import replace
from functools import cache
from typing import ClassVar

from tpinfer.families.encoder import Encoder
from tpinfer.families.prompter import Prompter
from tpinfer.families.text_only import TEXT_ONLY
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.patching.prepare import check_runnable
from tpinfer.options import EngineOptions


class Family:
    """As it stands it is the general route, for any model."""

    prompter_type: ClassVar[type[Prompter]] = Prompter
    encoder_type: ClassVar[type[Encoder]] = Encoder

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.config = blueprint.config
        self.name = blueprint.files.given_name
        self.prompter = self.prompter_type(blueprint)
        self.encoder = self.encoder_type(self.prompter)
        self.packed_as = cache(self._packed_as)

    def _packed_as(self, method: str) -> "Family":
        """Return this family as --quantization would load it, for planning. It shares this one's processor."""
        family = copy.copy(self)
        now = self.blueprint
        family.blueprint = Blueprint(now.files, now.config, now.dtype, replace(now.options, quantization=method))
        family.blueprint.tied = now.tied
        return family

    def check_runnable(self, options: EngineOptions) -> None:
        check_runnable(self.blueprint, self.encoder.language_model(self.blueprint.skeleton), options.kv_cache_dtype)

    def route_remark(self) -> str | None:
        if type(self) is not Family:
            return None
        takes_pictures = self.prompter.multimodal and self.config.model_type not in TEXT_ONLY
        misses = "encodes each picture whole and reads no video" if takes_pictures else "reads text only"
        return f"{self.config.model_type} takes the general route, which {misses}."
