"""What an engine holds over many calls, and how it goes on after a step has broken off."""

import ctypes
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tpinfer
from tests.engine.test_many import QUESTIONS, assert_stocks, showing
from tests.support import oracle
from tests.support.engines import GREEDY
from tests.support.ranks import on_ranks, until
from tpinfer.kernels import Weight, select


def answer_with_few_files(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    videos = np.random.default_rng(0).integers(0, 256, (12, 64, 32, 32, 3), dtype=np.uint8)
    conversations = [showing(video, "video") for video in videos[:9]]
    conversations += [[{"role": "user", "content": [{"image": frame} for frame in video]}] for video in videos[9:]]
    with tpinfer.Engine(folder) as engine:
        results = engine.generate_many(conversations, max_tokens=1)
    return [len(result.media[0].get("frame_times", result.media)) for result in results]


def test_frames_and_pictures_from_memory_take_no_file_each(standin):
    assert on_ranks(2, answer_with_few_files, standin("qwen3_vl")) == [[64] * 12] * 2


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")]


def bytes_left_by_threads():
    kernels, _ = select(torch.device("cpu"), torch.float32)
    linear, x = kernels.linear(Weight(torch.ones(64, 32_768)), None), torch.ones(8, 32_768)  # an arena of 1 MiB
    info = ctypes.CDLL(None).mallinfo2
    info.restype = MallocInfo

    def allocated():
        return info().mapped + info().in_use

    before = allocated()
    for _ in range(40):
        thread = threading.Thread(target=linear, args=(x,))
        thread.start()
        thread.join()
    until(lambda: allocated() - before < 8 * 2**20, 5)


def test_a_thread_that_has_run_the_kernels_leaves_no_memory_behind():
    on_ranks(1, bytes_left_by_threads)


def break_off_a_shared_step(folder, picture):
    with tpinfer.Engine(folder) as engine, ThreadPoolExecutor(2) as threads:
        decode = engine.runner.decode
        engine.runner.decode = lambda batch, *rest: {}["planted"] if len(batch.tokens) == 2 else decode(batch, *rest)
        endless = {"max_tokens": 30_000, "ignore_eos": True, "media": [picture]}
        for call in [threads.submit(engine.generate, question, **endless) for question in QUESTIONS[:2]]:
            with pytest.raises((KeyError, tpinfer.TpinferError), match="planted"):
                call.result()
        engine.runner.decode = decode
        return engine.generate_many(QUESTIONS, **GREEDY), engine.generate(QUESTIONS[0], media=[picture], **GREEDY)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_lone_rank_fails_every_request_of_a_broken_step_and_goes_on(name, standin, pictures):
    [(results, with_picture)] = on_ranks(1, break_off_a_shared_step, standin(name), pictures[0])
    assert_stocks(standin(name), QUESTIONS, results)
    result = with_picture.to_dict()
    oracle.assert_same(result, oracle.answer(standin(name), oracle.ask(QUESTIONS[0], pictures[0]), result))
    assert result["cached_tokens"] == 0
