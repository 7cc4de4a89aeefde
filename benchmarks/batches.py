"""Ten questions on one video against one, and memory over many rows: python -m benchmarks.batches"""

import json
import tempfile
from pathlib import Path

from benchmarks.common import SMOLVLM, measure, mib, table, tpinfer
from tests.support import clips, standins

SUBJECTS = ("colours", "shapes", "motion", "light", "background", "mood", "start", "end", "centre", "edges")


def batch(folder, rows, ranks, *flags):
    (folder / "in.jsonl").write_text("\n".join(json.dumps({"id": number, **row}) for number, row in enumerate(rows)))
    (folder / "out.jsonl").unlink(missing_ok=True)
    return measure(
        tpinfer(ranks, "batch", folder / "in.jsonl", "--output", folder / "out.jsonl", "--ignore-eos", *flags),
        watch_memory=True,
    )


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    clips.write_video(folder / "clip.mp4", (clips.noise(640, 360, seed // 8) for seed in range(80)))
    questions = [{"media": "clip.mp4", "prompt": f"What can you say about the {subject}?"} for subject in SUBJECTS]
    one, ten = (
        batch(folder, questions[:count], 2, "--model", SMOLVLM, "--max-tokens", 32).result["seconds"]
        for count in (1, 10)
    )
    table(["one question, s", "ten questions, s", "ratio"], [[f"{one:.1f}", f"{ten:.1f}", f"{ten / one:.2f}"]])

    model = standins.write(folder / "model", *standins.STANDINS["llama"]())
    runs = {
        count: batch(
            folder, [{"prompt": f"Question {n}?"} for n in range(count)], 1, "--model", model, "--max-tokens", 4
        )
        for count in (1000, 10_000)
    }
    table(
        ["rows", "seconds", "peak, MiB"],
        [[f"{count:,}", f"{run.result['seconds']:.1f}", mib(max(run.peaks))] for count, run in runs.items()],
    )
