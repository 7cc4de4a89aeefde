"""What a checkpoint's headers say is on disk."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tpinfer.errors import InputError
from tpinfer.model.weights.quantization.scheme import Scheme


@dataclass(frozen=True)
class StoredTensor:
    """One tensor on disk. `shape` is as the model would have it, so swapped back if the tensor is `transposed`."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False
    #: If it is on disk in another form: makes it, and any others that come of the same tensors, by their keys.
    make: Callable[[], Mapping[str, Tensor]] | None = None

    def flipped(self) -> "StoredTensor":
        return replace(self, shape=(*self.shape[:-2], *self.shape[:-3:-1]), transposed=not self.transposed)

    def require_shape(self, expected: tuple[int, ...]) -> None:
        if self.shape != expected:
            on_disk = self.flipped().shape if self.transposed else self.shape
            raise InputError(f"Tensor {self.key} has shape {list(on_disk)}, and the config calls for {list(expected)}.")


@dataclass(frozen=True)
class Fragment:
    """What the checkpoint stores of a parameter in one place: all of it, or one expert's rows from `first_row` on."""

    values: StoredTensor
    #: In elements, once it has been matched to a parameter.
    shape: tuple[int, ...] = ()
    expert: int | None = None
    first_row: int = 0
    #: If it is quantised.
    scheme: Scheme | None = None
    scales: StoredTensor | None = None
    whole_scale: StoredTensor | None = None
    zeros: StoredTensor | None = None
    column_groups: StoredTensor | None = None


def read_headers(files: Iterable[Path]) -> dict[str, StoredTensor]:
    stored = {}
    for file in files:
        try:
            with safe_open(file, "pt") as handle:
                for key in handle.keys():  # noqa: SIM118
                    header = handle.get_slice(key)
                    stored[key] = StoredTensor(file, key, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise InputError(f"{file} is damaged or incomplete ({error}). Download it again.") from None
    return stored
