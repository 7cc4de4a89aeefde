"""Draws a four-second clip of a red ball that bounces over grass: python examples/draw_clip.py clip.mp4"""

import math
import sys
from pathlib import Path

import av
from PIL import Image, ImageDraw

path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
with av.open(path, "w") as output:
    stream = output.add_stream("libx264", rate=24, width=480, height=320)
    for step in range(96):
        image = Image.new("RGB", (480, 320), "skyblue")
        draw = ImageDraw.Draw(image)
        draw.rectangle((0, 250, 480, 320), "forestgreen")
        draw.circle((50 + 4 * step, 210 - 130 * abs(math.sin(step / 10))), 40, "red")
        output.mux(stream.encode(av.VideoFrame.from_image(image)))
    output.mux(stream.encode())
