"""Programs that `benchmarks.engine` runs under two versions of tpinfer. They use only what both versions offer."""

import json
import sys
import time
from statistics import median

import psutil
import torch.distributed as dist

import tpinfer

SHORT = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def about(video, question):
    content = [{"type": "video", "video": video}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def follow_up(engine, video):
    """Seconds from the call to its first token: a first question, the next turn, and another first question."""

    def timed(messages):
        started = time.perf_counter()
        deltas = engine.stream(messages, max_frames=16, **SHORT)
        next(deltas)
        return time.perf_counter() - started, list(deltas)[-1].result

    asked = about(video, "Describe this video.")
    first, result = timed(asked)
    assert len(result.media[0]["frame_times"]) == 16
    reply = [{"role": "assistant", "content": result.text}, {"role": "user", "content": "And the colours?"}]
    return {"first": first, "turn": timed(asked + reply)[0], "other": timed(about(video, "Is it dark?"))[0]}


def decode(engine, prompt):
    runs = [engine.generate(prompt, **SHORT | {"max_tokens": 64}).seconds["decode"] for _ in range(6)]
    return {"tokens_per_second": 63 / median(runs[1:])}


def idle(engine):
    engine.generate("Hello", **SHORT)
    time.sleep(2)
    used, started = time.process_time(), time.perf_counter()
    time.sleep(20)
    return {"core_share": max(_from_every_rank((time.process_time() - used) / (time.perf_counter() - started)))}


def calls(engine):
    """The fullest rank's resident bytes after so many calls, each with a prompt of its own."""
    resident = {}
    for number in range(1, 2001):
        engine.generate(f"Question {number}: {'why ' * (number % 37)}?", **SHORT)
        if number in (200, 1000, 2000):
            resident[number] = max(_from_every_rank(psutil.Process().memory_info().rss))
    return resident


def _from_every_rank(value):
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


if __name__ == "__main__":
    job, model, *arguments = sys.argv[1:]
    with tpinfer.Engine(model, dtype="bfloat16") as engine:
        found = globals()[job](engine, *arguments)
        if engine.rank == 0:
            print(json.dumps(found))
