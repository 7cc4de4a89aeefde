"""Scoring four answers about a 16-frame video, against asking one question about it.

python -m benchmarks.scores
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import tpinfer
from benchmarks.common import SMOLVLM, table
from tests.support import clips

QUESTION = "What is in this video?"
OPTIONS = ["A dog runs along a beach.", "Coloured shapes drift about.", "Someone is cooking pasta.", "A train arrives."]
ROUNDS = 3


def main():
    with tempfile.TemporaryDirectory() as folder, tpinfer.Engine(SMOLVLM, dtype="bfloat16") as engine:

        def seconds(call, seed):
            """Each call gets a new video, so that none is in the cache."""
            frames = (clips.noise(640, 360, 100 * seed + number // 10) for number in range(160))
            video = clips.write_video(Path(folder, f"{seed}.mp4"), frames)
            started = time.perf_counter()
            call(media=[video], max_frames=16)
            return time.perf_counter() - started

        def ask(**media):
            engine.generate(QUESTION, max_tokens=1, **media)

        def score(**media):
            engine.score(QUESTION, OPTIONS, **media)

        turns = [(seconds(ask, 2 * turn), seconds(score, 2 * turn + 1)) for turn in range(ROUNDS)]
    asking, scoring = map(median, zip(*turns))
    table(
        ["one question, s", "four answers, s", "ratio"],
        [[f"{asking:.1f}", f"{scoring:.1f}", f"{scoring / asking:.2f}"]],
    )


if __name__ == "__main__":
    main()
