"""--video-tokens: the most that fits, and whether a video keeps to what it was given."""

from collections.abc import Sequence

from tpinfer import log
from tpinfer.errors import InputError
from tpinfer.families.prompt import Visual
from tpinfer.planner.case import Case, largest
from tpinfer.planner.job import context_limit

#: With less than this share of its pixels, or of its frames, a video has been shrunk much.
MUCH_SHRUNK = 0.5


def fullest(case: Case, videos: Sequence[Visual]) -> Case | None:
    """With the largest budget, the same for each of `videos`, that leaves room for the whole answer."""
    limit, _ = context_limit(case.family, case.options)
    smallest = case.with_media_option(videos, video_tokens=1)
    fewest = max(new.num_tokens for new, old in zip(smallest.visuals, case.visuals) if new is not old)
    budget = largest(
        fewest,
        limit,
        lambda tokens: case.with_media_option(videos, video_tokens=tokens),
        accepts=lambda plan: plan.has_room,
    )
    return case.with_media_option(videos, video_tokens=budget) if budget else None


def with_budgets_met(case: Case) -> Case:
    """Puts a number to each "max"."""
    for video in case.videos:
        if isinstance(budget := video.options.video_tokens, int) and video.num_tokens > budget:
            frames = log.plural(len(video.samples), "frame")
            raise InputError(
                f"{video.media.name}: --video-tokens is {budget:,}, and its {frames} cannot take fewer than "
                f"{video.num_tokens:,}. Raise it, or lower --fps, --max-frames or --min-pixels."
            )
    unlimited = [video for video in case.videos if video.options.video_tokens == "max"]
    if not unlimited:
        return case
    fitted = fullest(case, unlimited)
    if fitted:
        return fitted
    log.note_once("There is no room for the whole answer, so --video-tokens max gives as little as it can.")
    return case.with_media_option(unlimited, video_tokens=1)


def could_show_more(case: Case) -> bool:
    """Whether the defaults shrink a video much, and twice its tokens would fit."""
    shrunk = [video for video in case.videos if _is_shrunk_by_default(case, video)]
    if not shrunk:
        return False
    larger = case.with_media(
        shrunk, lambda video: (video.media, video.options.updated({"video_tokens": 2 * video.num_tokens}))
    )
    plan = larger.plan()
    return plan.has_room and plan.job.prompt_tokens > case.plan().job.prompt_tokens


def _is_shrunk_by_default(case: Case, video: Visual) -> bool:
    prompter = case.family.prompter
    options = video.options
    if options.video_tokens or options.total_pixels:
        return False
    if prompter.resizes_frames:
        width, height = video.shown_size
        return width * height < MUCH_SHRUNK * video.media.width * video.media.height
    seconds = video.samples[-1].time - video.samples[0].time
    return not options.max_frames and len(video.samples) < MUCH_SHRUNK * seconds * prompter.frame_rate(options)
