"""Spends a budget of frames on the moments at which the picture changes."""

from tpinfer.media.base import Clip, Sample, Stretch, spread
from tpinfer.media.changes import Changes, find_changes

#: With more than this share of its frames new, a video moves throughout.
ALL_MOVING = 0.9
#: A video is looked at once a second, or at the model's own rate if it is shorter than this many seconds.
SHORT = 600


def changing_frames(clip: Clip, stretch: Stretch, count: int, rate: float, group: int) -> list[Sample] | None:
    """Return at most `count` frames, or None if even ones would do as well.

    The model takes `group` frames together and gives them one time, so each group's frames are neighbours.
    """
    changes = find_changes(clip, stretch, max(1.0, rate) if stretch.end - stretch.start < SHORT else 1.0)
    if len(changes.indices) > ALL_MOVING * len(changes.samples):
        return None
    starts: list[int] = []
    for index in changes.indices:
        if not starts or index >= starts[-1] + group:
            starts.append(index)
    kept = thinned(Changes(changes.samples, starts), max(1, count // group), group)
    return [sample for index in kept for sample in changes.samples[index : index + group]][:count]


def thinned(changes: Changes, count: int, step: int = 1) -> list[int]:
    """Return at most `count` of the indices. Those that end a still stretch come first, so that no short event is lost.

    Indices that are `step` apart are part of one movement.
    """
    moving = set(changes.indices)
    firsts = [index for index in changes.indices if index - step not in moving]
    others = [index for index in changes.indices if index - step in moving]
    kept: list[int] = []
    for indices in (firsts, others):
        if len(kept) < count:
            numbered = [Sample(changes.samples[index].time, index) for index in indices]
            kept += [sample.mark for sample in spread(numbered, count - len(kept))]
    return sorted(kept)
