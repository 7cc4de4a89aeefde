"""A video's speech, worked out five minutes at a time and kept on disk, so that each block is done once."""

import hashlib
import json
import math
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from contextvars import copy_context
from pathlib import Path

import numpy as np

from tpinfer import cancellation, log
from tpinfer.locations import cache_folder
from tpinfer.media.base import Line, Stretch
from tpinfer.media.sound import RATE, read_sound
from tpinfer.media.video import Video
from tpinfer.speech.crew import Crew
from tpinfer.speech.voice import utterances
from tpinfer.speech.whisper import find_model

BLOCK_SECONDS = 300
#: A block's edge moves by up to this, to the quietest moment, so that it cuts no word.
EDGE_SECONDS = 5
#: The oldest are deleted past this many, which is 1,600 hours in about 100 MiB.
MOST_KEPT_BLOCKS = 20_000


def transcribe(crew: Crew, video: Video, stretch: Stretch) -> list[Line]:
    """Return the lines of every block that the stretch reaches."""
    model = find_model(crew.name, crew.world.device.type == "cuda").identity()
    first = max(0, int((stretch.start - EDGE_SECONDS) // BLOCK_SECONDS))
    stop = min(_num_blocks(video), math.ceil((stretch.end + EDGE_SECONDS) / BLOCK_SECONDS))
    paths = {block: _path_of(model, video, block) for block in range(min(first, stop - 1), stop)}
    lines = {block: _read_kept(path) for block, path in paths.items()}
    missing = [block for block in paths if lines[block] is None]
    if missing:
        if crew.size < crew.world.size:
            log.note_once("Rank 0 transcribes alone. With --speech-model auto at the start, all ranks share the work.")
        progress = log.Progress(f"Transcribing {video.name}, five minutes at a time", len(missing), "block")
        with crew.at_work(), closing(progress):
            for block in missing:
                lines[block] = heard = _hear_block(crew, video, block)
                _keep(paths[block], heard)
                progress.advance()
    return [line for block_lines in lines.values() for line in block_lines or ()]


def assumed_lines(video: Video, stretch: Stretch) -> list[Line]:
    """Stand in for speech in a plan, which runs no model."""
    log.note_once("The plan assumes speech throughout, at 160 words a minute.")
    text = "These are about as many words as somebody would say in six seconds of a talk."
    return [Line(start, start + 6, text) for start in np.arange(stretch.start, stretch.end, 6).tolist()]


def _num_blocks(video: Video) -> int:
    return max(1, math.ceil((video.duration - 2 * EDGE_SECONDS) / BLOCK_SECONDS))


def _hear_block(crew: Crew, video: Video, block: int) -> list[Line]:
    is_last = block == _num_blocks(video) - 1
    start = max(0, block * BLOCK_SECONDS - EDGE_SECONDS)
    sound = read_sound(video, start, video.duration if is_last else (block + 1) * BLOCK_SECONDS + EDGE_SECONDS)
    edge = 2 * EDGE_SECONDS * RATE
    if not is_last:
        sound = sound[: len(sound) - edge + _quietest(sound[-edge:])]
    if block:
        sound[: _quietest(sound[:edge])] = 0
    parts = utterances(sound)
    threads = ThreadPoolExecutor(crew.size)
    try:
        heard = [threads.submit(copy_context().run, crew.hear, sound[part]) for part in parts]
        return [
            Line(round(offset + line.start, 2), round(offset + line.end, 2), line.text)
            for offset, future in zip((start + part.start / RATE for part in parts), heard)
            for line in _awaited(future)
        ]
    finally:
        threads.shutdown(cancel_futures=True)


def _awaited(future: Future[list[Line]]) -> list[Line]:
    while not wait([future], timeout=0.1).done:
        cancellation.check()
    return future.result()


def _quietest(sound: np.ndarray) -> int:
    """Return the middle of the quietest fifth of a second. Both blocks at an edge hear the same sound around it."""
    fifth = RATE // 5
    return int(np.abs(sound).reshape(-1, fifth).mean(1).round(4).argmin()) * fifth + fifth // 2


def _path_of(model: str, video: Video, block: int) -> Path:
    name = hashlib.sha256(repr((model, video.sources[0].identity, BLOCK_SECONDS, block)).encode()).hexdigest()
    return cache_folder() / "speech" / f"{name[:32]}.json"


def _read_kept(path: Path) -> list[Line] | None:
    with suppress(OSError, ValueError, TypeError):
        return [Line(*line) for line in json.loads(path.read_bytes())]
    return None


def _keep(path: Path, lines: list[Line]) -> None:
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary.write_text(json.dumps(lines))
        temporary.replace(path)
    except OSError as error:
        log.note_once(f"warning: the transcript cannot be kept in {path.parent}: {error.strerror}.")
    with suppress(OSError):  # another process may be deleting them too
        kept = list(path.parent.iterdir())
        if len(kept) > MOST_KEPT_BLOCKS:
            for old in sorted(kept, key=lambda file: file.stat().st_mtime)[: MOST_KEPT_BLOCKS // 10]:
                old.unlink()
