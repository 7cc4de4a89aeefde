"""tpinfer, stock Transformers, vLLM and llama.cpp in turn, each as a fresh command, on the same work.

python -m benchmarks.speed [--rounds 3] [--works granite,video,long-video,batch] [--chart F.png]
                           [--vllm PYTHON] [--llama PROGRAMS_FOLDER --gguf FOLDER]

The GGUF folder has granite.gguf, smolvlm.gguf and smolvlm-mmproj.gguf, made as docs/performance.md says.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.ceilings import ceilings, work_for_one_token
from benchmarks.common import GRANITE, SMOLVLM, measure, table
from tests.support import clips
from tests.support.engines import family_of, prompt_of
from tpinfer.kernels.attention import cpu_multiplies

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANKS = (1, 2) if DEVICE == "cpu" or torch.cuda.device_count() > 1 else (1,)
PEERS = str(Path(__file__).with_name("peers.py"))
PROMPT_TOKENS = 512
#: Tiles of 512 pixels a side, and so seconds of video at SmolVLM2's one frame a second.
TILES = {"video": 4, "long-video": 32}
WITH_BYTECODE = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
STORY = (
    "The harbour woke slowly. Gulls argued over the nets, a baker counted trays, and the first ferry coughed twice "
    "before it moved. In the office above the fish market an engineer compared tide tables with last year's repairs, "
    "found 17 errors, and wrote to the council about steel, budgets and the price of doing nothing. "
)


def text_of(family, tokens, opening=""):
    """Text that comes to exactly so many tokens with the chat template around it."""
    ids = family.prompter.tokenizer.encode(opening + STORY * 20)
    return next(
        text
        for count in range(tokens, 0, -1)
        if len(prompt_of(family, text := family.prompter.tokenizer.decode(ids[:count]))) <= tokens
    )


def make_work(name, folder):
    if name in TILES:
        frames = (clips.noise(640, 360, seed // 8) for seed in range(10 * TILES[name]))
        clip = clips.write_video(folder / "clip.mp4", frames)
        return {"model": SMOLVLM, "video": str(clip), "prompts": ["Describe this video."], "tokens": 64}
    family = family_of(GRANITE)
    if name == "granite":
        return {"model": GRANITE, "prompts": [text_of(family, PROMPT_TOKENS)], "tokens": 64}
    return {
        "model": GRANITE,
        "prompts": [text_of(family, 128, f"{chr(65 + row)}: {STORY[row * 13 :]}") for row in range(16)],
        "tokens": 32,
    }


def tpinfer(ranks, *words):
    return [str(Path(sys.executable).with_name("tpinfer")), *map(str, words), "--gpus", str(ranks), "--json"]


def run_tpinfer(work, ranks, folder, env=None):
    is_default = work["model"] == SMOLVLM and DEVICE == "cpu"
    flags = [] if is_default else ["--model", work["model"], "--dtype", "bfloat16"]
    flags += ["--max-tokens", work["tokens"], "--ignore-eos", "--temperature", 0]
    if len(work["prompts"]) > 1:
        (folder / "in.jsonl").write_text(
            "\n".join(json.dumps({"id": n, "prompt": text}) for n, text in enumerate(work["prompts"]))
        )
        (folder / "out.jsonl").unlink(missing_ok=True)
        run = measure(tpinfer(ranks, "batch", folder / "in.jsonl", "--output", folder / "out.jsonl", *flags))
        return {"throughput": run.result["tokens"] / run.result["seconds"], "whole": run.seconds}
    run = measure(tpinfer(ranks, *filter(None, [work.get("video")]), "--prompt", work["prompts"][0], *flags), env)
    # Its time to exit is counted against it here, since the command prints no clock time.
    return figures(work, run, run.seconds - run.result["seconds"]["decode"])


def run_peer(work, python, env=None, **settings):
    run = measure([python, PEERS, json.dumps(work | {"dtype": "bfloat16", "device": DEVICE} | settings)], env)
    if len(work["prompts"]) > 1:
        return {
            "throughput": len(work["prompts"]) * work["tokens"] / sum(run.result["seconds"].values()),
            "whole": run.seconds,
        }
    return figures(work, run, run.result["first_token_at"] - run.started)


def run_llama_bench(work, options):
    """Its own benchmark, which warms up first and has no start or whole command to time."""
    common = [f"{options.llama}/llama-bench", "-m", f"{options.gguf}/granite.gguf", "-r", "1", "-o", "jsonl"]
    common += ["-t", str(psutil.cpu_count(logical=False))]
    prefill = measure([*common, "-p", str(PROMPT_TOKENS), "-n", "0"]).result
    decode = measure([*common, "-p", "0", "-n", str(work["tokens"]), "-d", str(PROMPT_TOKENS)]).result
    untimed = dict.fromkeys(("start", "rest", "whole"), math.nan)
    return {"decode": decode["avg_ts"], "first": prefill["avg_ns"] / 1e9} | untimed


def run_llama_video(work, tiles, options):
    """It cuts each frame into two tiles, so it is given half as many frames. The times are those of its output."""
    command = [f"{options.llama}/llama-mtmd-cli", "-m", f"{options.gguf}/smolvlm.gguf", "--no-warmup", "--temp", "0"]
    command += ["--mmproj", f"{options.gguf}/smolvlm-mmproj.gguf", "--video", work["video"], "--video-fps", "0.5"]
    command += ["-p", work["prompts"][0], "-n", str(work["tokens"]), "--ignore-eos", "-c", "4096"]
    command += ["-t", str(psutil.cpu_count(logical=False))]
    started = time.time()
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, bufsize=0) as process:
            pieces = iter(lambda: process.stdout.read(65536), b"")
            arrivals = [time.time() - started for piece in pieces if piece.strip()]
        whole = time.time() - started
        log.seek(0)
        encodings = re.findall(r"(\d+)\.(\d+)\.(\d+)\.\d+ I encoding mtmd batch", log.read())
    assert process.returncode == 0 and len(encodings) == tiles, f"llama.cpp encoded {len(encodings)} tiles"
    minutes, seconds, milliseconds = map(int, encodings[0])
    first, decode = arrivals[0] - 60 * minutes - seconds - milliseconds / 1000, arrivals[-1] - arrivals[0]
    times = {"first": first, "start": arrivals[0], "rest": whole - first - decode, "whole": whole}
    return times | {"decode": (work["tokens"] - 1) / decode}


def bare_import():
    started = time.time()
    subprocess.run([sys.executable, "-c", "import torch"], check=True, env=WITH_BYTECODE)
    return time.time() - started


def figures(work, run, start):
    seconds = run.result["seconds"]
    speeds = {"decode": (work["tokens"] - 1) / seconds["decode"], "first": seconds["first_token"]}
    rest = run.seconds - seconds["first_token"] - seconds["decode"]
    return speeds | {"start": start, "rest": rest, "whole": run.seconds, "prompt": run.result["prompt_tokens"]}


def vllm_environment(ranks):
    cores = psutil.cpu_count(logical=False) // ranks
    bind = "|".join(f"{rank * cores}-{(rank + 1) * cores - 1}" for rank in range(ranks))
    cpu = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_CPU_OMP_THREADS_BIND": bind}
    return cpu | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


def contenders(name, work, folder, options):
    vllm = options.vllm
    runs = {
        f"tpinfer, {ranks} rank{'s' * (ranks > 1)}": lambda ranks=ranks: run_tpinfer(work, ranks, folder)
        for ranks in RANKS
    }
    if name == "granite":
        fresh = "XDG_CACHE_HOME" if DEVICE == "cpu" else "TRITON_CACHE_DIR"
        hub = {"HF_HUB_CACHE": str(family_of(GRANITE).blueprint.files.folder.parents[2])}
        runs["tpinfer, first run"] = lambda: run_tpinfer(work, 1, folder, hub | {fresh: tempfile.mkdtemp(dir=folder)})
    if name not in TILES:
        for experts in ["grouped_mm", "eager"] if name == "granite" else ["grouped_mm"]:
            runs[f"stock, {experts}"] = partial(run_peer, work, sys.executable, peer="stock", experts=experts)
    elif DEVICE == "cuda" or cpu_multiplies(torch.bfloat16):  # or else its tower takes minutes
        runs["stock"] = partial(run_peer, work, sys.executable, peer="stock")
    if DEVICE == "cpu":
        runs["stock in float32"] = partial(run_peer, work, sys.executable, peer="stock", dtype="float32")
    for ranks in () if not vllm or name in TILES else RANKS if name == "granite" else (1,):
        runs[f"vLLM, {ranks} rank{'s' * (ranks > 1)}"] = partial(
            run_peer, work, vllm, vllm_environment(ranks), peer="vllm", ranks=ranks
        )
    if options.llama and name == "granite":
        runs["llama.cpp"] = partial(run_llama_bench, work, options)
    elif options.llama and name in TILES:
        runs["llama.cpp"] = partial(run_llama_video, work, TILES[name], options)
    return {who: run for who, run in runs.items() if re.search(options.only, who)}


COLUMNS = {
    "decode": "decode, tokens/s", "throughput": "tokens/s", "first": "first token, s",
    "start": "start to first token, s", "rest": "all but the prompt and answer, s", "whole": "whole command, s",
}  # fmt: skip


def shown(figure, form):
    return "" if math.isnan(figure) else format(figure, form)


def report(name, work, medians, bandwidth, rate):
    keys = [key for key in COLUMNS if key in next(iter(medians.values()))]
    print(
        f"{name}: {work['model']}, "
        f"prompts of {sorted({own['prompt'] for own in medians.values() if 'prompt' in own}) or 128} tokens"
    )
    table(
        ["", *(COLUMNS[key] for key in keys)],
        [[who, *(shown(own[key], ".1f") for key in keys)] for who, own in medians.items()],
    )
    rows = []
    for who, own in ((who, own) for who, own in medians.items() if who.startswith("tpinfer")):
        stock = [other for label, other in medians.items() if label.startswith("stock")]
        vllm = medians.get(who.replace("tpinfer", "vLLM").replace("first run", "1 rank"))
        for label, candidates in (("stock's best", stock), ("vLLM", [vllm]), ("llama.cpp", [medians.get("llama.cpp")])):
            peers = list(filter(None, candidates))
            if peers:
                gains = [
                    min(
                        own[key] / peer[key] if key in ("decode", "throughput") else peer[key] / own[key]
                        for peer in peers
                    )
                    for key in keys
                ]
                rows.append([f"{who}, over {label}", *(shown(gain, ".2f") for gain in gains)])
        if "decode" in own:
            size, operations = work_for_one_token(
                family_of(work["model"], dtype="bfloat16").blueprint.skeleton, own["prompt"]
            )
            prefill = "" if work.get("video") else f"{own['prompt'] * operations / own['first'] / rate:.0%}"
            rows.append(
                [
                    f"{who}, of the ceiling of {bandwidth / size:.0f} tokens/s",
                    f"{own['decode'] * size / bandwidth:.0%}",
                    prefill,
                    *[""] * 3,
                ]
            )
    table(["", *(COLUMNS[key].split(",")[0] for key in keys)], rows)


def draw(path, medians):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    colours = ["#1f6fb2" if who.startswith("tpinfer") else "#a5a5a5" for who in medians]
    for axes, key in zip(figure.subplots(1, 3, sharey=True), ("decode", "first", "start")):
        axes.bar_label(
            axes.barh(list(medians), [own[key] for own in medians.values()], color=colours), fmt="%.1f", padding=2
        )
        axes.set(title=COLUMNS[key] + (" (more is better)" if key == "decode" else ""), xticks=[], xmargin=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", help="the Python of an environment that has vLLM")
    parser.add_argument("--works", default="granite,video,long-video,batch")
    parser.add_argument("--chart", help="where to draw the granite figures")
    parser.add_argument("--llama", help="a folder with llama-bench and llama-mtmd-cli, built for this machine")
    parser.add_argument("--gguf", help="a folder with the models for them")
    parser.add_argument("--only", default="", help="a pattern for the contenders to run")
    options = parser.parse_args()
    if bool(options.llama) != bool(options.gguf):
        parser.error("--llama and --gguf go together")
    for name in options.works.split(","):
        with tempfile.TemporaryDirectory() as temporary:
            work, runs, limits = make_work(name, Path(temporary)), defaultdict(list), []
            for _ in range(options.rounds):
                limits.append((*ceilings(DEVICE), bare_import()))
                for who, run in contenders(name, work, Path(temporary), options).items():
                    runs[who].append(run())
                    print(
                        who, {key: round(value, 2) for key, value in runs[who][-1].items()}, file=sys.stderr, flush=True
                    )
        bandwidth, rate, importing = map(median, zip(*limits))
        print(
            f"Ceilings on {DEVICE}: {bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} GFLOP/s. Medians of {options.rounds}."
        )
        print(f"A bare `import torch` takes {importing:.2f} s.")
        medians = {who: {key: median(run[key] for run in own) for key in own[0]} for who, own in runs.items()}
        report(name, work, medians, bandwidth, rate)
        if name == "granite" and options.chart:
            draw(options.chart, medians)


if __name__ == "__main__":
    main()
