"""`make gpu-check` itself, so that the first real card is not spent on a mistake in the script."""

import os
import subprocess
import sys

from benchmarks.gpu_check import WAYS
from tests.simulator import ROOT, environment


def test_the_report_has_a_row_for_each_way(moe, clip, tmp_path):
    report = tmp_path / "report.md"
    flags = ["--skip-tests", "--model", moe, "--video", clip, "--tokens", "2", "--report", report]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", *flags],
        env=os.environ | environment("h100", 1),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"| {name} |" in report.read_text() for name in WAYS)
