"""The GPU tests, and then the main job: three minutes of video on every visible card, beside stock Transformers.

python -m benchmarks.gpu_check [--model ID_OR_DIR | --random-layers N] [--video FILE] [--seconds 180]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import real_widths
from benchmarks.common import Failed, measure, table, tpinfer
from benchmarks.speed import PEERS, figures
from tests.support import clips

MODEL, QUESTION, TOKENS = "Qwen/Qwen3-VL-30B-A3B-Instruct", "Describe this video.", 64
HEADER = ["", "prompt tokens", "first token, s", "decode, tokens/s", "start to first token, s", "whole command, s"]


def draw_video(path, seconds):
    """720p at four frames a second, which is twice what the model samples."""
    frames = (clips.noise(1280, 720, seed // 8) for seed in range(4 * seconds))
    return clips.write_video(path, frames, rate=4, options={"preset": "ultrafast"})


def run_tpinfer(work, cards):
    flags = ("--prompt", QUESTION, "--max-tokens", TOKENS, "--ignore-eos", "--temperature", 0)
    run = measure(tpinfer(cards, work["video"], "--model", work["model"], *flags))
    return figures(work, run, run.seconds - run.result["seconds"]["decode"])


def run_stock(work, cards):
    """As a user would load it: spread over the cards by `device_map`, with its own choice of kernels."""
    run = measure([sys.executable, PEERS, json.dumps(work | {"peer": "stock", "dtype": "auto", "device": "auto"})])
    return figures(work, run, run.result["first_token_at"] - run.started)


def compare(work, cards):
    """Prints the table, and says whether tpinfer ran. Stock often runs out of memory, which is a result too."""
    rows, failed = [], []
    for name, contender in (("tpinfer, first run", run_tpinfer), ("tpinfer", run_tpinfer), ("stock", run_stock)):
        try:
            found = contender(work, cards)
        except Failed as failure:
            print(failure, file=sys.stderr)
            failed.append(contender)
            rows.append([name, "failed", "", "", "", ""])
            continue
        times = (f"{found[key]:.1f}" for key in ("first", "decode", "start", "whole"))
        rows.append([name, f"{found['prompt']:,}", *times])
    print(f"{work['model']} on {cards} × {torch.cuda.get_device_name()}")
    table(HEADER, rows)
    return run_tpinfer not in failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--random-layers", type=int, help="with no hub: the 30B's widths, at 1.2 GiB of disk a layer")
    parser.add_argument("--video", help="else one is drawn")
    parser.add_argument("--seconds", type=int, default=180, help="of the drawn video")
    parser.add_argument("--skip-tests", action="store_true")
    options, cards = parser.parse_args(), torch.cuda.device_count()
    if not cards:
        sys.exit("This needs a GPU, and torch sees none. `make card-check` runs the CUDA path without one.")
    tests = [sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py"]
    tests_pass = options.skip_tests or subprocess.run(tests).returncode == 0
    with tempfile.TemporaryDirectory() as temporary:
        folder, model = Path(temporary), options.model
        if options.random_layers:
            model = real_widths.write(folder / "model", *real_widths.qwen3_vl_30b(options.random_layers))
        video = options.video or draw_video(folder / "video.mp4", options.seconds)
        ran = compare({"model": str(model), "video": str(video), "prompts": [QUESTION], "tokens": TOKENS}, cards)
    sys.exit(0 if tests_pass and ran else 1)


if __name__ == "__main__":
    main()
