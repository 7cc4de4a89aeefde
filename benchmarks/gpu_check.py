"""The GPU tests and the main job, three minutes of video, with each speed as a share of what the cards are rated for.

python -m benchmarks.gpu_check [--model ID_OR_DIR | --layers N] [--video FILE] [--report FILE] [--stock]

With no --model it needs no network: it writes the 30B's widths with random weights. It goes on past any failure.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import triton

from benchmarks import real_widths
from benchmarks.common import Failed, measure, on_ranks, table_text
from benchmarks.speed import PEERS, figures
from tests.support import clips

QUESTION = "Describe this video."
JOB = Path(__file__).with_name("gpu_job.py")
WAYS = {
    "bfloat16": {},
    "FP8": {"quantization": "fp8"},
    "Int4": {"quantization": "int4"},
    "Int4, experts on the host": {"quantization": "int4", "cpu_offload_gb": 1000},
}
HEADER = ["", "load, s", "prompt tokens", "first token, s", "of the arithmetic", "tokens/s", "of the bandwidth"]
#: Of the 30B in bfloat16, in GiB: a layer, and all that is not in one or is needed beside the weights.
LAYER_GIB, OTHER_GIB = 1.2, 7


class Report:
    """It is written after each part, so that a run which is cut short leaves what it has found."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.started = time.time()
        self.lines = []
        self.rows = []
        self.failures = []

    def attempt(self, name, part, *args):
        try:
            return part(*args)
        except (Exception, Failed):
            self.failures.append(f"## {name} failed\n\n```\n{traceback.format_exc()[-6000:]}```")
            return None
        finally:
            print(f"{name}: finished after {time.time() - self.started:.0f} s", file=sys.stderr, flush=True)
            self.path.write_text(self.text())

    def text(self):
        took = f"All of it took {time.time() - self.started:.0f} s."
        return "\n\n".join([*self.lines, table_text(HEADER, self.rows), took, *self.failures]) + "\n"


def draw_video(path, seconds):
    """720p at two frames a second, which is what the model samples."""
    scenes = [clips.noise(1280, 720, seed) for seed in range(4)]
    frames = (scenes[index // 8 % 4] for index in range(2 * seconds))
    return clips.write_video(path, frames, rate=2, options={"preset": "ultrafast"})


def write_model(folder, layers):
    model = real_widths.write_sharded(folder, *real_widths.qwen3_vl_30b(layers), "cuda")
    torch.cuda.empty_cache()
    return model


def run_tests(report):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-W", "ignore", "-n", "4", "tests/test_cuda.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    report.lines.append(f"Tests: {done.stdout.strip().splitlines()[-1]}")
    if done.returncode:
        raise Failed(done.stdout)


def run_job(report, name, work, cards):
    found = measure(on_ranks(cards, JOB, json.dumps(work | {"options": WAYS[name]}))).result
    prefill = [f"{found['prompt_tokens']:,}", f"{found['first_token']:.2f}", f"{found['arithmetic_share']:.0%}"]
    decode = [f"{found['tokens_per_second']:.0f}", f"{found['bandwidth_share']:.0%}"]
    report.rows.append([name, f"{found['load']:.0f}", *prefill, *decode])


def run_stock(report, work):
    """As a user would load it: spread over the cards by `device_map`, with its own choice of kernels."""
    run = measure([sys.executable, PEERS, json.dumps(work | {"peer": "stock", "dtype": "auto", "device": "auto"})])
    found = figures(work, run, run.result["first_token_at"] - run.started)
    report.rows.append(["stock", "", f"{found['prompt']:,}", f"{found['first']:.2f}", "", f"{found['decode']:.0f}", ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="else random weights")
    parser.add_argument("--layers", type=int, help="of random weights; else up to 12, as the cards hold")
    parser.add_argument("--video", help="else one is drawn")
    parser.add_argument("--seconds", type=int, default=180, help="of the drawn video")
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("--report", default="build/gpu-check.md")
    parser.add_argument("--stock", action="store_true", help="also run stock Transformers")
    parser.add_argument("--skip-tests", action="store_true")
    options, cards = parser.parse_args(), torch.cuda.device_count()
    if not cards:
        sys.exit("This needs a GPU, and torch sees none. `make card-check` runs the CUDA path without one.")
    card = torch.cuda.get_device_properties(0)
    layers = options.layers or max(3, min(12, int(cards * (card.total_memory / 2**30 - OTHER_GIB) / LAYER_GIB)))
    report = Report(options.report)
    weights = options.model or f"The 30B's widths with {layers} layers of random weights"
    report.lines.append(f"{weights} on {cards} × {card.name}, torch {torch.__version__}, Triton {triton.__version__}.")
    if not options.skip_tests:
        report.attempt("The tests", run_tests, report)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = options.model or report.attempt("Writing the weights", write_model, folder / "model", layers)
        video = options.video or draw_video(folder / "video.mp4", options.seconds)
        work = {"model": str(model), "video": str(video), "prompts": [QUESTION], "tokens": options.tokens}
        for name in WAYS:
            report.attempt(name, run_job, report, name, work, cards)
        if options.stock:
            report.attempt("Stock", run_stock, report, work)
    print(report.text())
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
