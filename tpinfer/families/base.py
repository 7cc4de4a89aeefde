"""A model with the two halves of what differs by family."""

from collections.abc import Mapping
from typing import ClassVar

from tpinfer.families.encoder import Encoder
from tpinfer.families.prompter import Prompter
from tpinfer.model.blueprint import Blueprint


class Family:
    """As it stands it is the general route, for any model with a plan."""

    prompter_type: ClassVar[type[Prompter]] = Prompter
    encoder_type: ClassVar[type[Encoder]] = Encoder
    #: Rules that the model's own `tp_plan` lacks.
    extra_plan: ClassVar[Mapping[str, str]] = {}

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.config, self.name = blueprint, blueprint.config, blueprint.files.name
        self.prompter = self.prompter_type(blueprint)
        self.encoder = self.encoder_type(self.prompter)

    def route_remark(self) -> str | None:
        if type(self) is not Family:
            return None
        misses = "encodes each picture whole and reads no video" if self.prompter.multimodal else "reads text only"
        return f"{self.config.model_type} takes the general route, which {misses}."
