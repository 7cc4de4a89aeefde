"""A checkpoint's tensors, matched to a model's parameters and checked from the headers alone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tpinfer.errors import InputError
from tpinfer.kernels.weights import INT4_PER_WORD
from tpinfer.model import internals
from tpinfer.model.quantization import Quantization

FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Stored:
    """One tensor on disk. `shape` is as the model would have it, so swapped back if the tensor is `transposed`."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False

    def flipped(self) -> "Stored":
        return replace(self, shape=(*self.shape[:-2], *self.shape[:-3:-1]), transposed=not self.transposed)


@dataclass(frozen=True)
class Piece:
    """A whole parameter, or the rows from `first_row` on of one expert."""

    values: Stored
    expert: int | None = None
    first_row: int = 0
    scales: Stored | None = None
    zeros: Stored | None = None
    column_groups: Stored | None = None


def read_headers(files: Iterable[Path]) -> dict[str, Stored]:
    stored = {}
    for file in files:
        try:
            with safe_open(file, "pt") as handle:
                for key in handle.keys():  # noqa: SIM118
                    header = handle.get_slice(key)
                    stored[key] = Stored(file, key, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise InputError(f"{file} is damaged or incomplete ({error}). Download it again.") from None
    return stored


def match(model: Any, stored: dict[str, Stored], quantization: Quantization | None) -> dict[str, list[Piece]]:
    """The pieces of every parameter of the unsplit `model`. Anything missing, left over or mis-shaped is an error."""
    pieces = _with_scales(stored, quantization)
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    places = internals.destinations(model, pieces)
    unexpected = {key for key, place in places.items() if place.parameter not in shapes}
    places = {key: place for key, place in places.items() if key not in unexpected}
    # Experts are stored both ways round under the same names. One of a pair may be square, so both decide.
    flipped = {
        place.parameter.rpartition(".")[0]
        for key, place in places.items()
        if place.maybe_transposed and pieces[key].values.shape != shapes[place.parameter]
    }
    found, lacking = defaultdict(list), defaultdict(set)
    for key, place in places.items():
        piece, shape = pieces[key], shapes[place.parameter]
        if place.maybe_transposed and place.parameter.rpartition(".")[0] in flipped:
            piece = replace(piece, values=piece.values.flipped(), scales=piece.scales and piece.scales.flipped())
        if place.expert is not None:
            if place.parameter not in found:
                lacking[place.parameter] = {(e, part) for e in range(shape[0]) for part in range(place.parts)}
            if place.expert >= shape[0]:
                unexpected.add(key)
            lacking[place.parameter].discard((place.expert, place.part))
            shape = (shape[1] // place.parts, shape[2])
            piece = replace(piece, expert=place.expert, first_row=place.part * shape[0])
        _check_shape(piece, shape, quantization)
        found[place.parameter].append(piece)
    for second, first in internals.tied_names(model).items():
        if first not in found and second in found:
            found[first] = found.pop(second)
    missing = shapes.keys() - found.keys() - internals.tied_names(model).keys()
    missing |= {f"{name} (expert {min(parts)[0]})" for name, parts in lacking.items() if parts}
    for problem, names in (("lacks", missing), ("has unexpected", internals.without_ignored(model, unexpected))):
        if names:
            some = ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            raise InputError(f"The checkpoint does not match its config: it {problem} tensors {some}.")
    for name, parts in found.items():
        if len({piece.scales is None for piece in parts}) > 1:
            raise InputError(f"The checkpoint quantises some experts of {name} and not others.")
    return dict(found)


def _with_scales(stored: dict[str, Stored], quantization: Quantization | None) -> dict[str, Piece]:
    """Gather each packed weight with its scales, under the name that it would have in floats."""
    left, pieces = dict(stored), {}

    def take(key: str) -> Stored:
        if key not in left:
            raise InputError(f"The checkpoint does not match its config: it lacks tensor {key}.")
        return left.pop(key)

    for key, tensor in stored.items():
        if quantization and quantization.format == "fp8" and tensor.dtype == "F8_E4M3":
            pieces[key] = Piece(take(key), scales=take(f"{key}_scale_inv"))
        elif quantization and quantization.format == "int4" and key.endswith(".qweight"):
            stem = key.removesuffix("qweight")
            pieces[f"{stem}weight"] = Piece(
                take(key).flipped(),
                scales=take(f"{stem}scales").flipped(),
                zeros=take(f"{stem}qzeros"),
                column_groups=left.pop(f"{stem}g_idx", None),
            )
    return pieces | {key: Piece(tensor) for key, tensor in left.items()}


def _check_shape(piece: Piece, shape: tuple[int, ...], quantization: Quantization | None) -> None:
    wanted = [(piece.values, shape)]
    if piece.scales and quantization:
        *lead, rows, columns = shape
        per_word = INT4_PER_WORD if quantization.format == "int4" else 1
        blocks = (-(-rows // quantization.block_rows), -(-columns // (quantization.group or columns)))
        wanted = [(piece.values, (*lead, rows, columns // per_word)), (piece.scales, (*lead, *blocks))]
    elif len(shape) > 1 and piece.values.dtype not in (*FLOATS, "I64", "BOOL"):
        raise InputError(
            f"Tensor {piece.values.key} is stored as {piece.values.dtype}, which the config does not explain."
        )
    for tensor, expected in wanted:
        if tensor.shape != expected:
            on_disk = tensor.flipped().shape if tensor.transposed else tensor.shape
            raise InputError(
                f"Tensor {tensor.key} has shape {list(on_disk)}, and the config calls for {list(expected)}."
            )
