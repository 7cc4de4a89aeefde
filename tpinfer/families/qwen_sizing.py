"""The size at which Qwen sees a picture or a frame. Defaults are the processor's, and keys mean what they do in
qwen-vl-utils. `usual` is a processor's `size`, whose "edges" are counts of pixels."""

import math
from dataclasses import dataclass
from typing import Any

import qwen_vl_utils
from qwen_vl_utils.vision_process import MODEL_SEQ_LEN, VIDEO_MAX_TOKEN_NUM
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as smart_resize_video

from tpinfer.media import Media
from tpinfer.options import PartOptions

#: Width and height.
Size = tuple[int, int]
#: The reference keeps a frame's upper limit this far above its lower one, whatever the whole video then takes.
ABOVE_FEWEST = 1.05
#: Of the reference's context, what one video may take.
VIDEO_SHARE = 0.9
#: Stands for a budget of "max", until the plan has put a number to it.
UNPLANNED_TOKENS = 2**18


@dataclass(frozen=True)
class Sizing:
    #: The side of one token's square, in pixels.
    side: int
    #: The frames that share their tokens.
    pair: int

    def tokens(self, size: Size) -> int:
        return size[0] * size[1] // self.side**2

    @property
    def frame_cap(self) -> int:
        """Pixels in a frame. Only --video-tokens lifts it."""
        return VIDEO_MAX_TOKEN_NUM * self.side**2

    def picture(self, media: Media, options: PartOptions, usual: Any) -> Size:
        most = options.max_pixels or max(usual.longest_edge, options.min_pixels or 0)
        return self._exact(options) or self._within(media, min(options.min_pixels or usual.shortest_edge, most), most)

    def qwen2_frame(self, media: Media, options: PartOptions, count: int, usual: Any) -> Size:
        """This processor's limits are on one frame."""
        total = MODEL_SEQ_LEN * VIDEO_SHARE * self.side**2
        return self._frame(media, options, count, usual.shortest_edge, min(usual.longest_edge, self.frame_cap), total)

    def qwen3_frame(self, media: Media, options: PartOptions, count: int, usual: Any) -> Size:
        """This processor's limits are on the whole video, and count each frame."""
        if options.min_pixels or options.total_pixels or options.video_tokens or self._exact(options):
            return self._frame(media, options, count, self.side**2, self.frame_cap, usual.longest_edge / self.pair)
        each = max(min(self.frame_cap, usual.longest_edge // count), int(usual.shortest_edge * ABOVE_FEWEST))
        padded = math.ceil(count / self.pair) * self.pair
        most = min(each * count, (options.max_pixels or each) * padded)
        height, width = smart_resize_video(
            count, media.height, media.width, self.pair, self.side, min(usual.shortest_edge, most), most
        )
        return width, height

    def _frame(self, media: Media, options: PartOptions, count: int, fewest: int, cap: int, total: float) -> Size:
        """The reference's rule, with the processor's `fewest`, `cap` and `total` for what the options leave out."""
        pairs = math.ceil(count / self.pair)
        fewest = options.min_pixels or fewest
        if options.video_tokens is None:
            most = max(min(cap, (options.total_pixels or total) / pairs), int(fewest * ABOVE_FEWEST))
        else:
            num_tokens = options.video_tokens if isinstance(options.video_tokens, int) else UNPLANNED_TOKENS
            budget = num_tokens * self.side**2
            most = max(min(budget, options.total_pixels or budget) / pairs, options.min_pixels or 0)
        most = min(most, options.max_pixels or most)
        return self._exact(options) or self._within(media, min(fewest, most), most)

    def _within(self, media: Media, fewest: float, most: float) -> Size:
        height, width = smart_resize(media.height, media.width, self.side, fewest, most)
        return width, height

    def _exact(self, options: PartOptions) -> Size | None:
        if not (options.resized_width and options.resized_height):
            return None
        height, width = qwen_vl_utils.smart_resize(options.resized_height, options.resized_width, self.side)
        return width, height
