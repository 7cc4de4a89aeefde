"""The embedding and the output head, cut by token."""

from tpinfer.model.coupling.layer import Layer
from tpinfer.model.layers.base import LayerKind, ModulePlan, column_parallel
from tpinfer.model.partition import Block


class Vocabulary(LayerKind):
    label = "vocabulary"

    def cut(self, name: str, module: Layer, plan: ModulePlan) -> Block:
        shardings = column_parallel(name, module, ("units", 1))
        return Block("vocabulary", name, len(module.weight), 0, tuple(shardings), name)
