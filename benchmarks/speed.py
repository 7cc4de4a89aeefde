"""tpinfer, stock Transformers, vLLM and llama.cpp in turn, each as a fresh command, on the same work.

python -m benchmarks.speed [--rounds 3] [--works granite,video,batch] [--chart F.png]
                           [--vllm PYTHON] [--llama-bench PROGRAM --gguf GRANITE_IN_BF16]
"""

import argparse
import json
import math
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.ceilings import ceilings, work_for_one_token
from benchmarks.common import GRANITE, SMOLVLM, measure, table, tpinfer
from tests.support import clips
from tests.support.engines import family_of, prompt_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANKS = (1, 2) if DEVICE == "cpu" or torch.cuda.device_count() > 1 else (1,)
PEERS = str(Path(__file__).with_name("peers.py"))
PROMPT_TOKENS = 512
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
    if name == "video":
        clip = clips.write_video(folder / "clip.mp4", (clips.noise(640, 360, seed // 8) for seed in range(40)))
        return {"model": SMOLVLM, "video": str(clip), "prompts": ["Describe this video."], "tokens": 64}
    family = family_of(GRANITE)
    if name == "granite":
        return {"model": GRANITE, "prompts": [text_of(family, PROMPT_TOKENS)], "tokens": 64}
    return {
        "model": GRANITE,
        "prompts": [text_of(family, 128, f"{chr(65 + row)}: {STORY[row * 13 :]}") for row in range(16)],
        "tokens": 32,
    }


def run_tpinfer(work, ranks, folder, env=None):
    flags = [
        "--model",
        work["model"],
        "--dtype",
        "bfloat16",
        "--max-tokens",
        work["tokens"],
        "--ignore-eos",
        "--temperature",
        0,
    ]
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


def run_llama_cpp(work, program, gguf):
    """Its own benchmark, which warms up first and has no start or whole command to time."""
    common = [program, "-m", gguf, "-t", str(psutil.cpu_count(logical=False)), "-r", "1", "-o", "jsonl"]
    prefill = measure([*common, "-p", str(PROMPT_TOKENS), "-n", "0"]).result
    decode = measure([*common, "-p", "0", "-n", str(work["tokens"]), "-d", str(PROMPT_TOKENS)]).result
    return {"decode": decode["avg_ts"], "first": prefill["avg_ns"] / 1e9, "start": math.nan, "whole": math.nan}


def figures(work, run, start):
    seconds = run.result["seconds"]
    speeds = {"decode": (work["tokens"] - 1) / seconds["decode"], "first": seconds["first_token"]}
    return speeds | {"start": start, "whole": run.seconds, "prompt": run.result["prompt_tokens"]}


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
    for experts in [None] if name == "video" else ["grouped_mm", "eager"] if name == "granite" else ["grouped_mm"]:
        runs["stock" + f", {experts}" * bool(experts)] = lambda experts=experts: run_peer(
            work, sys.executable, peer="stock", experts=experts
        )
    if DEVICE == "cpu":
        runs["stock in float32"] = lambda: run_peer(work, sys.executable, peer="stock", dtype="float32")
    for ranks in () if not vllm or name == "video" else RANKS if name == "granite" else (1,):
        runs[f"vLLM, {ranks} rank{'s' * (ranks > 1)}"] = lambda ranks=ranks: run_peer(
            work, vllm, vllm_environment(ranks), peer="vllm", ranks=ranks
        )
    if name == "granite" and options.llama_bench:
        runs["llama.cpp"] = lambda: run_llama_cpp(work, options.llama_bench, options.gguf)
    return runs


COLUMNS = {
    "decode": "decode, tokens/s", "throughput": "tokens/s", "first": "first token, s",
    "start": "start to first token, s", "whole": "whole command, s",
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
                    "",
                    "",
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
    parser.add_argument("--works", default="granite,video,batch")
    parser.add_argument("--chart", help="where to draw the granite figures")
    parser.add_argument("--llama-bench", help="llama.cpp's program of that name, built for this machine")
    parser.add_argument("--gguf", help="Granite in bfloat16, for it")
    options = parser.parse_args()
    if bool(options.llama_bench) != bool(options.gguf):
        parser.error("--llama-bench and --gguf go together")
    for name in options.works.split(","):
        with tempfile.TemporaryDirectory() as temporary:
            work, runs, limits = make_work(name, Path(temporary)), defaultdict(list), []
            for _ in range(options.rounds):
                limits.append(ceilings(DEVICE))
                for who, run in contenders(name, work, Path(temporary), options).items():
                    runs[who].append(run())
                    print(
                        who, {key: round(value, 2) for key, value in runs[who][-1].items()}, file=sys.stderr, flush=True
                    )
        bandwidth, rate = map(median, zip(*limits))
        print(
            f"Ceilings on {DEVICE}: {bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} GFLOP/s. Medians of {options.rounds}."
        )
        medians = {who: {key: median(run[key] for run in own) for key in own[0]} for who, own in runs.items()}
        report(name, work, medians, bandwidth, rate)
        if name == "granite" and options.chart:
            draw(options.chart, medians)


if __name__ == "__main__":
    main()
