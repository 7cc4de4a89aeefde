"""A decoded frame as a player would show it: square pixels, upright, and in standard dynamic range."""

import struct
from fractions import Fraction
from typing import Any

import av
from PIL import Image

#: Transfer functions PQ and HLG, by their numbers in ITU-T H.273.
HDR_TRANSFERS = (16, 18)
TONE_MAP = "out_transfer=bt709:out_primaries=bt709:out_color_matrix=bt709:intent=perceptual"

#: By the signs of (a, b, c, d) in the display matrix, which sends (x, y) to (ax + cy, bx + dy).
TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class Display:
    """Fixed by the first frame, so that every frame of a video comes out the same size."""

    def __init__(self, frame: Any, pixel_aspect: Fraction | None) -> None:
        self.stretched = (max(1, round(frame.width * (pixel_aspect or 1))), frame.height)
        self.turn = None
        self.size = self.stretched
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix:
            a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
            sideways = abs(b) > abs(a)
            corners = (0, b, c, 0) if sideways else (a, 0, 0, d)
            self.turn = TURNS.get(tuple((value > 0) - (value < 0) for value in corners))  # type: ignore[arg-type]
            self.size = self.stretched[::-1] if sideways and self.turn is not None else self.stretched

    def show(self, frame: Any, tone_mapper: "ToneMapper") -> Image.Image:
        image = Image.fromarray(tone_mapper(frame).to_ndarray(format="rgb24"))
        if image.size != self.stretched:
            image = image.resize(self.stretched, Image.Resampling.BICUBIC)
        return image if self.turn is None else image.transpose(self.turn)


class ToneMapper:
    """HDR to BT.709 with FFmpeg's scale filter. It keeps its graph, whose look-up table is slow to build."""

    def __init__(self) -> None:
        self.graph: Any = None

    def __call__(self, frame: Any) -> Any:
        if frame.color_trc not in HDR_TRANSFERS:
            return frame
        if self.graph is None:
            self.graph = graph = av.filter.Graph()
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 1000)
            )
            graph.link_nodes(
                source, graph.add("scale", TONE_MAP), graph.add("format", "rgb24"), graph.add("buffersink")
            )
            graph.configure()
        self.graph.push(frame)
        return self.graph.pull()
