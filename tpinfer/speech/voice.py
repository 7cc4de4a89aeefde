"""Finds where someone speaks. Whisper would invent words for silence and music, and misdate what follows them."""

import warnings
from importlib.metadata import distribution

import numpy as np
import torch

from tpinfer import cancellation
from tpinfer.media.sound import RATE

#: Silero's model judges this many samples at a time.
STEP = 512
#: Speech begins where its probability passes the first, and goes on while it stays above the second.
BEGINS, GOES_ON = 0.5, 0.35
#: In steps: the pause that ends an utterance, the least speech in one, its margins, and the most that Whisper takes.
PAUSE, SHORTEST, MARGIN, LONGEST = (round(seconds * RATE / STEP) for seconds in (1.0, 0.2, 0.2, 29.0))


def utterances(sound: np.ndarray) -> list[slice]:
    """Return the parts of the sound that hold speech, each short enough for Whisper."""
    chances = _chances_of_speech(sound)
    steps = np.flatnonzero(chances > GOES_ON)
    found = []
    for run in np.split(steps, np.flatnonzero(np.diff(steps) > PAUSE) + 1):
        if np.count_nonzero(chances[run] > BEGINS) < SHORTEST:
            continue
        start = max(0, int(run[0]) - MARGIN)
        stop = int(run[-1]) + 1 + MARGIN
        while stop - start > LONGEST:  # cut where speech is least likely
            earliest = start + LONGEST // 2
            cut = earliest + int(chances[earliest : start + LONGEST].argmin())
            found.append(slice(start * STEP, cut * STEP))
            start = cut
        found.append(slice(start * STEP, stop * STEP))
    return found


@torch.inference_mode()
def _chances_of_speech(sound: np.ndarray) -> np.ndarray:
    # The model is loaded from its file, since importing its package would limit torch to one thread.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model = torch.jit.load(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")))
    steps = np.pad(sound, (0, -len(sound) % STEP)).reshape(-1, STEP)
    chances = np.zeros(len(steps))
    for index in np.flatnonzero(steps.any(axis=1)):
        cancellation.check()
        chances[index] = model(torch.from_numpy(steps[index]), RATE).item()
    return chances
