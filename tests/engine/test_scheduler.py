"""The scheduler and the page pool under random work, against a cache made of Python lists."""

import random
from collections import Counter, deque

import numpy as np
import pytest

from tpinfer.engine.scheduling.batches import DecodeBatch, PrefillBatch
from tpinfer.engine.scheduling.cache_manager import CacheManager
from tpinfer.engine.scheduling.scheduler import Scheduler
from tpinfer.engine.scheduling.sequence import Sequence
from tpinfer.engine.scheduling.window_pages import WindowPages

PAGE = 4


def sequence_of(number, keys, answer_tokens=8, kv_capacity=10_000):
    keys, num_slots = np.array(keys), len(keys) + answer_tokens
    positions = np.arange(len(keys))[None]
    return Sequence((0, number), np.abs(keys), keys, positions, num_slots, max(kv_capacity, num_slots), PAGE)


def next_token(keys):
    return sum(keys) % 3


class Bench:
    """Runs batches. A slot or a state holds the whole prefix up to its token, since real ones depend on it."""

    def __init__(self, max_num_seqs=4, step_tokens=64, num_checkpoints=0, num_stages=1, window=0):
        rows = range(max_num_seqs + 1, max_num_seqs + 1 + num_checkpoints)
        most = (max_num_seqs + 1) * (-(-window // PAGE) + 4) + -(-step_tokens // PAGE)
        self.windows, self.lent, self.window_pages = WindowPages(window, PAGE, most) if window else None, {}, {}
        self.scheduler = Scheduler(
            CacheManager(PAGE, max_num_seqs, rows, windows=self.windows), step_tokens, num_stages
        )
        self.launched = deque()
        self.pool, self.is_recurrent = self.scheduler.cache.pool, num_checkpoints > 0
        self.pages, self.states, self.finished, self.num_computed = [], {}, [], 0

    def step(self, fails=False):
        scheduler = self.scheduler
        if batch := scheduler.schedule():
            self.launch(batch, fails)
        if self.launched and (batch is None or len(self.launched) == scheduler.num_stages):
            self.complete(self.launched.popleft())
        return batch

    def launch(self, batch, fails):
        scheduler = self.scheduler
        self.update(batch.update)
        if isinstance(batch, PrefillBatch):
            assert 0 < sum(chunk.stop - chunk.start for chunk in batch.chunks) <= scheduler.max_num_batched_tokens
            for chunk in batch.chunks:
                self.compute(chunk, chunk.start, chunk.stop)
                if chunk.checkpoint_row is not None:
                    self.states[chunk.checkpoint_row] = None if fails else self.states[chunk.row]
            if fails:
                for request_id in {chunk.request_id for chunk in batch.chunks}:
                    self.states[scheduler.sequences[request_id].row] = None
                    scheduler.preempt(scheduler.sequences[request_id], save_state=False)
                return
        else:
            for token in batch.tokens:
                self.compute(token, token.length - 1, token.length)
        scheduler.commit(batch)
        self.launched.append(batch)

    def complete(self, batch):
        scheduler = self.scheduler
        for request_id in [own for own in batch.sampled_ids.values() if own in scheduler.sequences]:
            sequence = scheduler.sequences[request_id]
            assert sequence.awaits_token, "it gets a second token for one position"
            sequence.append(next_token(sequence.cache_keys))
            if len(sequence) == sequence.num_slots:
                scheduler.remove(request_id)
                self.finished.append(sequence)

    def update(self, update):
        self.pages = (self.pages + [[None] * PAGE for _ in range(update.num_pages)])[: update.num_pages]
        self.lent.update(update.window_loans)
        for source, target in update.page_copies:
            for offset in range(PAGE) if self.windows else ():
                self.window_pages[self.lent[target], offset] = self.window_pages.get((self.lent[source], offset))
            self.pages[target] = list(self.pages[source])
        for source, target in update.state_copies:
            self.states[target] = () if source is None else self.states.get(source)

    def compute(self, work, start, stop):
        keys = tuple(self.scheduler.sequences[work.request_id].cache_keys)
        for index in range(stop):
            page = work.pages[index // PAGE]
            if index >= start:
                assert self.pool.ref_counts[page] == 1, "a shared page is being written"
                self.pages[page][index % PAGE] = keys[: index + 1]
            assert self.pages[page][index % PAGE] == keys[: index + 1], "it reads another prefix's keys"
        for index in range(max(0, start - self.windows.window + 1), stop) if self.windows else ():
            slot = (self.lent[work.pages[index // PAGE]], index % PAGE)
            if index >= start:
                self.window_pages[slot] = keys[: index + 1]
            assert self.window_pages[slot] == keys[: index + 1], "a window reads what has been given away"
            assert slot[0] < min(self.windows.most_pages, len(self.pages))
        assert not self.is_recurrent or self.states[work.row] == keys[:start], "it goes on from the wrong state"
        self.states[work.row] = keys[:stop]
        self.num_computed += stop - start

    def check_books(self):
        pool, running = self.pool, self.scheduler.running
        held = Counter(page for sequence in running for page in sequence.pages)
        assert pool.ref_counts == [held[page] for page in range(pool.num_pages)]
        assert sorted([*held, *pool.empty, *pool.cached]) == list(range(pool.num_pages)), "a page has leaked"
        assert sum(map(len, pool.children.values())) == len(pool.contents) <= pool.num_pages
        assert len({sequence.row for sequence in running} | set(self.scheduler.cache.free_rows)) == len(running) + len(
            self.scheduler.cache.free_rows
        )
        assert all(pool.num_pages * PAGE < sequence.kv_capacity + PAGE for sequence in running)

    def run(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        batches = []
        while self.scheduler.sequences:
            batches.append(self.step())
        return batches


@pytest.mark.parametrize("num_stages", [1, 3])
@pytest.mark.parametrize(("num_checkpoints", "window"), [(0, 0), (3, 0), (0, 6)])
def test_random_work_leaks_no_page_writes_no_shared_one_and_starves_nobody(num_checkpoints, window, num_stages):
    totals = Counter()
    for seed in range(60):
        draw = random.Random(seed)
        bench = Bench(draw.randint(1, 5), draw.randint(1, 24), num_checkpoints, num_stages, window)
        scheduler, capacities = bench.scheduler, draw.choice([[40], [60], [30, 60, 500], [500]])
        stems = [[1] * draw.randint(0, 5) + [-draw.randint(1, 2)] * draw.randint(0, 14) for _ in range(3)]
        number = aborted = 0
        for _ in range(5000):
            if number < 30 and draw.random() < 0.3:
                earlier = [list(own.cache_keys) for own in bench.finished[-2:] if len(own) < 40]  # a next turn
                keys = draw.choice(stems + earlier) + [draw.randint(0, 2) for _ in range(draw.randint(1, 12))]
                scheduler.add(sequence_of(number, keys, draw.randint(1, 20), draw.choice(capacities)))
                number += 1
            if scheduler.sequences and draw.random() < 0.02:
                scheduler.remove(draw.choice(list(scheduler.sequences)))
                aborted += 1
            bench.step(fails=draw.random() < 0.02)
            bench.check_books()
            if number == 30 and not scheduler.sequences:
                break
        assert len(bench.finished) + aborted == 30, f"seed {seed} starved a request"
        assert bench.pool.num_free == bench.pool.num_pages
        cached = sum(own.num_cached_tokens for own in bench.finished)
        totals.update(aborted=aborted, preempted=scheduler.num_preemptions, cached=cached)
    assert min(totals.values()) > 100, totals


@pytest.mark.parametrize("num_checkpoints", [0, 8])
def test_questions_on_one_video_compute_and_hold_it_once(num_checkpoints):
    bench, video = Bench(10, 16, num_checkpoints), [1, 1] + [-7] * 101
    for number in range(10):
        bench.scheduler.add(sequence_of(number, [*video, number + 10, 2], answer_tokens=40))
    while not bench.finished:
        bench.step()
    assert len(bench.scheduler.running) == 9 and set(bench.pool.ref_counts[:25]) == {9}
    bench.run()
    assert [own.num_cached_tokens for own in bench.finished] == [0] + [len(video)] * 9


def test_a_next_turn_goes_on_from_the_last_answer_with_recurrent_state():
    bench = Bench(num_checkpoints=4)
    bench.run(first := sequence_of(0, [1] * 21))
    bench.run(second := sequence_of(1, [*first.cache_keys, 5, 5]))
    assert second.num_cached_tokens == len(first) - 1


def test_an_answer_whose_positions_jump_is_not_reused_as_text():
    positions = np.array([[*range(7), 50, 8, 9]])
    jumping = Sequence((0, 0), np.ones(10), np.ones(10), positions, 18, 100, PAGE)
    bench = Bench()
    bench.run(jumping)
    bench.run(second := sequence_of(1, [*jumping.token_ids, 5]))
    assert second.num_cached_tokens == 10


def test_short_prompts_share_a_step_and_a_long_one_lets_answers_go_on():
    batches = Bench(step_tokens=16).run(*(sequence_of(n, [n + 3] * length, 30) for n, length in enumerate([5, 6, 100])))
    assert batches[0].sampled_ids == {0: (0, 0), 1: (0, 1)}
    kinds = [type(batch) for batch in batches[:12]]
    assert kinds == [PrefillBatch, DecodeBatch] * 6 and all(len(batch.tokens) == 2 for batch in batches[1:12:2])


def test_a_long_limit_on_answers_reserves_nothing():
    bench = Bench(max_num_seqs=16)
    for number in range(16):
        bench.scheduler.add(sequence_of(number, [number] * 3, answer_tokens=200, kv_capacity=400))
    bench.step()
    assert len(bench.step().tokens) == 16


def test_every_stage_has_a_chunk_or_a_group_of_answers_and_no_group_starves():
    bench = Bench(max_num_seqs=8, step_tokens=16, num_stages=2)
    batches = bench.run(sequence_of(9, [9] * 64, answer_tokens=1))
    assert [batch and batch.chunks[0].start for batch in batches] == [0, 16, 32, 48, None]
    batches = bench.run(*(sequence_of(n, [n + 3] * length, 9) for n, length in enumerate([2, 2, 2, 2, 400])))
    groups = [
        [number for _, number in batch.sampled_ids.values()] for batch in batches if isinstance(batch, DecodeBatch)
    ]
    assert groups[:14] == [[0, 1], [2, 3]] * 7 and all(batches[:28])
