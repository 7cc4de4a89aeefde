"""Finds when something happens. Each stretch of the video is scored by how likely the model is to say yes.

python examples/find_moment.py video.mp4 "a red circle" [SECONDS_IN_A_STRETCH]
"""

import math
import sys

import av

import tpinfer

path, event = sys.argv[1:3]
step = float(sys.argv[3]) if len(sys.argv) > 3 else 2.0
with av.open(path) as container:
    starts = [index * step for index in range(math.ceil(container.duration / av.time_base / step))]


def question(start):
    stretch = {"type": "video", "video": path, "video_start": start, "video_end": start + step}
    return [{"role": "user", "content": [stretch, f"Does this show {event}? Answer yes or no."]}]


def chance_of_yes(result):
    """At the first position where yes or no is likely. A thinking model closes its reasoning before that."""
    for likeliest in result.top_logprobs:
        yes, no = (
            sum(math.exp(top["logprob"]) for top in likeliest if top["token"].strip().lower() == word)
            for word in ("yes", "no")
        )
        if yes + no > 0.3:
            return yes / (yes + no)
    return 0.0


with tpinfer.Engine() as engine:
    results = engine.generate_many(
        map(question, starts), temperature=0, thinking_budget=0, max_tokens=4, top_logprobs=20
    )
    chances = list(map(chance_of_yes, results))
    if engine.rank == 0:
        for start, chance in zip(starts, chances):
            print(f"{start:7.1f} s  {chance:4.0%}  {'#' * round(20 * chance)}")
        print(f"Most likely from {starts[chances.index(max(chances))]:g} s.")
