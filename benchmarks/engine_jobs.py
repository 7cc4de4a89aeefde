"""Programs that `benchmarks.engine` runs under two versions of tpinfer. They use only what both versions offer."""

import json
import sys
import time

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
    """A run for each line that it is sent, so that two versions can take turns within seconds of each other."""
    while _from_first_rank(engine.rank == 0 and sys.stdin.readline()):
        seconds = engine.generate(prompt, **SHORT | {"max_tokens": 32}).seconds["decode"]
        if engine.rank == 0:
            print(31 / seconds, flush=True)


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


def _from_first_rank(value):
    return _from_every_rank(value)[0] if dist.is_initialized() else value


def _from_every_rank(value):
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


if __name__ == "__main__":
    job, model, *arguments = sys.argv[1:]
    with tpinfer.Engine(model, dtype="bfloat16") as engine:
        found = globals()[job](engine, *arguments)
        if engine.rank == 0 and found:
            print(json.dumps(found))
