"""Pixels that a program holds, as a PIL image, a numpy array or a tensor."""

from typing import Any

import numpy as np
from PIL import Image

from tpinfer.errors import InputError

CHANNELS = (1, 3, 4)
SHAPES = "[height, width], [height, width, channels] or [channels, height, width], with frames first for a video"


def is_array(location: Any) -> bool:
    return hasattr(location, "ndim") and hasattr(location, "__array__")


def to_image(array: Any) -> Image.Image:
    """One picture, of whole numbers from 0 to 255 or of floats from 0 to 1."""
    pixels = _channels_last(_to_numpy(array), is_tensor=not isinstance(array, np.ndarray))
    brightest = 255 if pixels.dtype.kind in "iu" else 1
    if pixels.dtype.kind not in "iufb" or not ((pixels >= 0) & (pixels <= brightest)).all():
        raise InputError("An array of pixels must hold whole numbers from 0 to 255, or floats from 0 to 1.")
    scaled = pixels if brightest == 255 else np.rint(pixels.astype(np.float32) * 255)
    return Image.fromarray(scaled.astype(np.uint8))


def _to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    if hasattr(array, "is_floating_point"):  # a tensor, which may be on a GPU or in a dtype that numpy lacks
        return (array.float() if array.is_floating_point() else array).numpy(force=True)
    return np.asarray(array)


def _channels_last(pixels: np.ndarray, is_tensor: bool) -> np.ndarray:
    shape = pixels.shape
    if pixels.ndim == 2 and pixels.size:
        return pixels
    if pixels.ndim != 3 or not pixels.size or not (shape[0] in CHANNELS or shape[2] in CHANNELS):
        raise InputError(f"An array of pixels must be {SHAPES}, not {list(shape)}.")
    # Where either end could be the channels, each library's own convention decides.
    if shape[0] in CHANNELS and (is_tensor or shape[2] not in CHANNELS):
        pixels = pixels.transpose(1, 2, 0)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
