"""The server beside `batch` and vLLM's server, with 16 clients, and its upkeep under mixed requests.

python -m benchmarks.serving [--vllm PYTHON] [--rounds 3] [speed] [soak] [upload]
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import openai
import psutil
import requests

from benchmarks.common import GRANITE, Failed, measure, mib, on_ranks, table, tpinfer
from benchmarks.speed import make_work, vllm_environment
from tests.support import clips, standins
from tests.support.api import asking, data_url, media_part
from tests.support.engines import family_of
from tests.support.ranks import free_port

CLIENTS, ROWS, SOAK_REQUESTS = 16, 32, 2000


@contextmanager
def running(command, env=None):
    """Yields the server's URL, its process, and the seconds until it was healthy."""
    port = free_port()
    with tempfile.TemporaryFile("w+") as log:
        started, url = time.time(), f"http://127.0.0.1:{port}"
        whole = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen(
            whole, stdout=log, stderr=log, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        )
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise Failed(log.read()[-8000:])
                time.sleep(0.1)
            yield url, process, time.time() - started
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()


def _is_healthy(url):
    try:
        return requests.get(f"{url}/health").ok
    except requests.ConnectionError:
        return False


def served_rate(command, env, prompts, tokens):
    """Generated tokens a second, streamed, and the seconds to healthy."""

    def ask(prompt):
        body = asking(prompt, max_tokens=tokens, ignore_eos=True, temperature=0)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        *_, usage, _ = filter(None, requests.post(f"{url}/v1/chat/completions", json=body | streaming).iter_lines())
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]

    with running(command, env) as (url, _, healthy), ThreadPoolExecutor(CLIENTS) as pool:
        started = time.time()
        return sum(pool.map(ask, prompts)) / (time.time() - started), healthy


def batch_rate(folder, model, prompts, tokens):
    (folder / "in.jsonl").write_text("\n".join(json.dumps({"id": n, "prompt": text}) for n, text in enumerate(prompts)))
    (folder / "out.jsonl").unlink(missing_ok=True)
    flags = ("--model", model, "--max-tokens", tokens, "--ignore-eos", "--temperature", 0)
    result = measure(tpinfer(1, "batch", folder / "in.jsonl", "--output", folder / "out.jsonl", *flags)).result
    return result["tokens"] / result["seconds"], 0


def speed(folder, options):
    work, model = make_work("batch", folder), family_of(GRANITE).blueprint.files.folder
    # Each begins with its number, so that no prefix is shared.
    prompts = [f"{number}. {work['prompts'][number % len(work['prompts'])]}" for number in range(ROWS)]
    shared = ("serve", model, "--max-model-len", 1024, "--max-num-seqs", CLIENTS, "--dtype", "bfloat16")
    contenders = {
        "tpinfer serve": lambda: served_rate(on_ranks(1, "-m", "tpinfer", *shared), {}, prompts, work["tokens"]),
        "tpinfer batch": lambda: batch_rate(folder, model, prompts, work["tokens"]),
    }
    if options.vllm:
        command = (options.vllm, "-m", "vllm.entrypoints.cli.main", *shared, "--enforce-eager")
        contenders["vllm serve"] = lambda: served_rate(command, vllm_environment(1), prompts, work["tokens"])
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(options.rounds)]
    medians = {name: [median(column) for column in zip(*(own[name] for own in rounds))] for name in contenders}
    rows = [[name, f"{rate:.1f}", f"{healthy:.1f}" if healthy else ""] for name, (rate, healthy) in medians.items()]
    table(["", "generated tokens/s", "command to healthy, s"], rows)


def mixed_request(number, folder, url):
    """Returns its status. One in ten is bad or abandoned."""
    draw, route = random.Random(number), f"{url}/v1/chat/completions"
    path = folder / f"{draw.randrange(20)}{draw.choice(['.png', '.png', '.png', '.mp4'])}"
    content = [*[media_part(data_url(path))] * draw.randrange(2), f"Question {number}. " * draw.randint(1, 9)]
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [number, "none"]}}}
    extra = draw.choice([{}, {"n": 2}, {"logprobs": True}, {"response_format": schema}, {"stop": "e"}])
    body = asking(content, max_tokens=draw.randint(1, 24), temperature=1, stream=draw.random() < 0.5, **extra)
    if number % 20 == 0:
        junk = asking([media_part("data:image/png;base64,AAAA")])["messages"]
        body |= draw.choice([{"top_p": 7}, {"max_tokens": 10**6}, {"messages": junk}, {"model": "other"}])
    if number % 20 == 10:
        endless = asking(content, ignore_eos=True, stream=body["stream"])
        with (
            suppress(requests.Timeout),
            requests.post(route, json=endless, stream=True, timeout=draw.uniform(0.01, 0.5)) as begun,
        ):
            return begun.status_code if begun.status_code >= 400 else "abandoned"
        return "abandoned"
    response = requests.post(route, json=body)
    return 500 if response.ok and '{"error"' in response.text else response.status_code


def soak(folder, _):
    model = standins.write(folder / "tiny", *standins.qwen3_vl_moe())
    for seed in range(20):
        clips.noise(100 + 10 * seed, 120, seed).save(folder / f"{seed}.png")
        clips.write_video(folder / f"{seed}.mp4", (clips.noise(96, 64, seed + frame) for frame in range(20)))
    rows, statuses, step = [], Counter(), SOAK_REQUESTS // 4
    with (
        running(on_ranks(2, "-m", "tpinfer", "serve", model)) as (url, process, _),
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for done in range(step, SOAK_REQUESTS + 1, step):
            statuses.update(pool.map(lambda number: mixed_request(number, folder, url), range(done - step, done)))
            time.sleep(2)
            ranks = process.children()
            resident = ", ".join(mib(rank.memory_info().rss) for rank in ranks)
            rows.append([f"{done:,}", resident, ", ".join(str(rank.num_fds()) for rank in ranks), dict(statuses)])
    table(["requests", "MiB, by rank", "descriptors", "statuses"], rows)


def upload(folder, _):
    model = standins.write(folder / "tiny", *standins.qwen3_vl_moe())
    with open(folder / "large.mp4", "wb") as file:
        file.truncate(2 * 2**30)
    with running(on_ranks(1, "-m", "tpinfer", "serve", model)) as (url, process, _):
        before = most = process.memory_info().rss
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="EMPTY")
        with ThreadPoolExecutor(1) as pool, open(folder / "large.mp4", "rb") as file:
            started = time.time()
            sending = pool.submit(client.files.create, file=file, purpose="user_data")
            while not sending.done():
                most = max(most, process.memory_info().rss)
                time.sleep(0.02)
        row = [mib(sending.result().bytes), f"{time.time() - started:.0f}", mib(most - before)]
    table(["upload, MiB", "seconds", "memory added, MiB"], [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "soak", "upload"])
    parser.add_argument("--vllm", help="the Python of an environment that has vLLM")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            {"speed": speed, "soak": soak, "upload": upload}[part](Path(folder), options)


if __name__ == "__main__":
    main()
