"""Finds the moments at which a video's picture changes, from small thumbnails.

Each thumbnail is compared with a reference, which follows the light. A cell of it has changed if it differs by more
than the noise. Cells that only ever tick, as a clock's do, are left out afterwards.
"""

import cmath
import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tpinfer.errors import InputError
from tpinfer.media import limits
from tpinfer.media.base import THUMBNAIL_SIZE, Clip, Sample, Stretch

#: Of 255 levels. A cell's threshold is a multiple of the noise, within these bounds.
LOWEST_THRESHOLD = 12
HIGHEST_THRESHOLD = 36
NOISE_MULTIPLE = 7
FEWEST_CELLS = 2
#: How far the whole picture's brightness can move between two thumbnails and still be taken for the light.
MOST_GAIN = 0.15
MOST_OFFSET = 20
#: Levels a second by which the reference follows each cell, for light that drifts unevenly.
DRIFT = 1.5
#: A clock covers at most this share of the picture, and its seconds change on at least this many of each five.
CLOCK_AREA = 0.05
TICKS_IN_FIVE_SECONDS = 1
#: A stretch is cut into this many parts, and a clock's seconds tick in nearly all of them.
NUM_PARTS = 10
KEPT_SCANS = 8


class Changes(NamedTuple):
    #: The frames that were looked at.
    samples: list[Sample]
    #: The indices of those that show something new, starting with 0.
    indices: list[int]


_scans: dict[object, Changes] = {}
_scans_lock = threading.Lock()


def find_changes(clip: Clip, stretch: Stretch, rate: float) -> Changes:
    """Look at `rate` frames a second. The latest results are kept, since a plan asks many times."""
    if min(stretch.frames, (stretch.end - stretch.start) * rate) > limits.SKIMMED_FRAMES:
        raise InputError(f"{clip.name}: changes are looked for in at most {limits.SKIMMED_FRAMES:,} frames.")
    key = (tuple(source.identity for source in clip.sources), clip.is_uneven and tuple(clip.samples), stretch, rate)
    changes = _scans.get(key) or clip.skim(stretch, rate, lambda thumbnails: _compare(thumbnails, stretch))
    with _scans_lock:
        _scans[key] = changes
        if len(_scans) > KEPT_SCANS:
            del _scans[next(iter(_scans))]
    return changes


def _compare(thumbnails: Iterable[tuple[Sample, np.ndarray]], stretch: Stretch) -> Changes:
    samples: list[Sample] = []
    reference = None
    clocks = _Clocks(stretch)
    #: By index: the numbers of a small change's cells, or None for a large change.
    changed: dict[int, np.ndarray | None] = {0: None}
    for sample, thumbnail in thumbnails:
        picture = thumbnail.astype(np.float32, order="C")  # [brightness and two colours, height, width]
        if reference is None:
            reference = picture
        else:
            cells = _changed_cells(picture, reference, sample.time - samples[-1].time)
            num_cells = np.count_nonzero(cells)
            if num_cells > CLOCK_AREA * cells.size:
                changed[len(samples)] = None
                reference = picture
            elif num_cells:
                changed[len(samples)] = np.flatnonzero(cells).astype(np.uint16)
                clocks.note(cells, sample.time)
        samples.append(sample)
    counts = ~clocks.cells().ravel()
    indices = [index for index, cells in changed.items() if cells is None or counts[cells].sum() >= FEWEST_CELLS]
    return Changes(samples, indices)


def _changed_cells(picture: np.ndarray, reference: np.ndarray, seconds: float) -> np.ndarray:
    """Compare a thumbnail with the reference, and bring the reference up to date in place."""
    _follow_light(picture[0], reference[0])
    difference = picture - reference
    distance = np.abs(difference)
    few = distance[0, ::3, ::3].ravel()
    noise = 1.48 * np.partition(few, len(few) // 2)[len(few) // 2]  # the standard deviation, from the median
    cells = distance.max(0) > min(max(NOISE_MULTIPLE * noise, LOWEST_THRESHOLD), HIGHEST_THRESHOLD)
    step = DRIFT * min(seconds, 1)
    reference += np.where(cells, difference, difference.clip(-step, step))
    return cells


def _follow_light(brightness: np.ndarray, reference: np.ndarray) -> None:
    now = brightness[::3, ::3].ravel()
    then = reference[::3, ::3].ravel()
    mean = then.mean()
    contrast = then - mean
    # The constant keeps the gain at 1 in a picture that has no contrast but its noise.
    gain = contrast @ (now - then) / (contrast @ contrast + 100 * len(now))
    offset = np.partition(now - then - gain * contrast, len(now) // 2)[len(now) // 2]
    if abs(gain) <= MOST_GAIN and abs(offset) <= MOST_OFFSET:
        reference += gain * (reference - mean) + offset


class _Clocks:
    """Counts small changes by cell, to find the cells that belong to a clock."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch = stretch
        shape = THUMBNAIL_SIZE[::-1]
        self.nearby_by_part = np.zeros((NUM_PARTS, *shape), np.int32)
        self.counts = np.zeros(shape, np.int32)
        #: The sum of each change's place within its minute, as a point on a circle.
        self.phases = np.zeros(shape, np.complex64)

    def note(self, cells: np.ndarray, time: float) -> None:
        share = (time - self.stretch.start) / (self.stretch.end - self.stretch.start)
        self.nearby_by_part[min(int(share * NUM_PARTS), NUM_PARTS - 1)] += _widened(cells, 1, 1)
        self.counts += cells
        self.phases[cells] += cmath.exp(2j * cmath.pi * time / 60)

    def cells(self) -> np.ndarray:
        """Return those around a place that ticks from start to end, and those that change only on the minute."""
        length = self.stretch.end - self.stretch.start
        is_fast = self.nearby_by_part.sum(0) >= TICKS_IN_FIVE_SECONDS * length / 5
        seconds = is_fast & (np.count_nonzero(self.nearby_by_part, axis=0) >= NUM_PARTS - 2)
        if seconds.mean() > CLOCK_AREA:  # something really moves there
            seconds[:] = False
        digit_height = int(seconds.sum(0).max())
        minutes = (self.counts >= 3) & (np.abs(self.phases) > 0.997 * self.counts)
        return _widened(seconds, 0, digit_height) | _widened(minutes, 1, 1)


def _widened(cells: np.ndarray, rows: int, columns: int) -> np.ndarray:
    cells = cells.copy()
    for view, steps in ((cells, rows), (cells.T, columns)):
        for _ in range(steps):
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return cells
