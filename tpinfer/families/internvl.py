"""InternVL3, in the repositories that end in -hf: square tiles, one for each frame of a video."""

from tpinfer.families.base import Family


class InternVL(Family):
    takes_video = True
    tiled = True
    probe_device = "meta"
