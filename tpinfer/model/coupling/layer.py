"""A type for annotations."""

from typing import TYPE_CHECKING, Any

from torch import nn


class Layer(nn.Module):
    """Any module of a Transformers model. Its attributes depend on its class, so the type checker allows any."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...
