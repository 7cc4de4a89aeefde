"""Loading Granite from a cold page cache, against the disk's own rate: python -m benchmarks.cold_load"""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch

from benchmarks.common import GRANITE, MIB, table
from tests.support.engines import family_of
from tpinfer.model import load
from tpinfer.model.partition import ModelPart
from tpinfer.model.weights import hub

ROUNDS, PIECE = 3, 16 * MIB


def forget(files):
    for path in files:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_directly(files):
    """Past the page cache, into a few reused buffers: the disk alone."""

    def read(path, first):
        buffer, descriptor = mmap.mmap(-1, PIECE), os.open(path, os.O_RDONLY | os.O_DIRECT)
        for start in range(first * PIECE, path.stat().st_size, 4 * PIECE):
            os.preadv(descriptor, [buffer], start)
        os.close(descriptor)

    with ThreadPoolExecutor(4) as threads:
        for path in files:
            list(threads.map(read, [path] * 4, range(4)))


def load_with(readers):
    load.READERS = readers
    load.load_shard(blueprint, ModelPart(), torch.device("cpu"))


blueprint, readers = family_of(GRANITE).blueprint, load.READERS
hub.fetch_weights(blueprint.files)
files = blueprint.files.weight_files()
size = sum(path.stat().st_size for path in files)
ways = {
    "the disk alone": lambda: read_directly(files),
    "cold, one reader": lambda: load_with(1),
    "cold": lambda: load_with(readers),
    "warm": lambda: load_with(readers),
}
seconds = {name: [] for name in ways}
for _ in range(ROUNDS):
    for name, way in ways.items():
        forget(files if name != "warm" else [])
        started = time.perf_counter()
        way()
        seconds[name].append(time.perf_counter() - started)
rates = {name: size / median(own) for name, own in seconds.items()}
table(
    ["", "GB/s", "of the disk's rate"],
    [[name, f"{rate / 1e9:.2f}", f"{rate / rates['the disk alone']:.0%}"] for name, rate in rates.items()],
)
