"""64 frames from six minutes of video and from an hour: python -m benchmarks.long_video"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import av

from benchmarks.common import measure, mib, table
from tests.support import clips

SAMPLE = """
import json, sys, time, torch
from tpinfer.media import open_media
from tpinfer.distributed import machine
before, started = machine.resident_bytes(), time.perf_counter()
clip = open_media(sys.argv[1])
assert sum(1 for _ in clip.read(clip.sample(clip.stretch(None, None), 64))) == 64
print(json.dumps({"seconds": time.perf_counter() - started, "grew": machine.peak_bytes(torch.device("cpu")) - before}))
"""


def repeat(source, target, times):
    """The same ten seconds over and over, without encoding them again."""
    with av.open(target, "w") as output:
        for turn in range(times):
            with av.open(source) as original:
                stream = output.streams[0] if turn else output.add_stream_from_template(original.streams.video[0])
                for packet in filter(lambda packet: packet.size, original.demux(video=0)):
                    shift = int(10 * turn / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    output.mux(packet)
    return target


with tempfile.TemporaryDirectory() as temporary:
    folder, scene, rows = Path(temporary), clips.noise(1280, 360), []
    ten = clips.write_video(
        folder / "ten.mp4", (scene.crop((2 * n, 0, 2 * n + 640, 360)) for n in range(300)), rate=30, options={"g": "60"}
    )
    for suffix in ("mp4", "mkv", "ts"):
        rows.append([suffix])
        for minutes in (6, 60):
            video = repeat(ten, folder / f"{minutes}.{suffix}", 6 * minutes)
            runs = [measure([sys.executable, "-c", SAMPLE, str(video)]).result for _ in range(3)]
            rows[-1] += [f"{median(run['seconds'] for run in runs):.2f}", mib(median(run["grew"] for run in runs))]
    table(["container", "6 minutes, s", "MiB", "an hour, s", "MiB"], rows)
