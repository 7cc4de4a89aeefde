import random

import numpy as np
import pytest

from tpinfer.engine.scheduler import Scheduler, Sequence


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_random_work_never_overlaps_overflows_or_reuses_the_wrong_tokens(seed, recurrent):
    """A list stands in for the cache, and each state is the tokens that went into it."""
    generator = random.Random(seed)
    scheduler = Scheduler(generator.randint(1, 4), generator.randint(1, 7), recurrent)
    stems = [[generator.randint(0, 3) for _ in range(generator.randint(0, 12))] for _ in range(3)]
    waiting = []
    for stem in generator.choices(stems, k=40):
        keys = np.array(stem + [generator.randint(0, 3) for _ in range(generator.randint(1, 5))])
        need = len(keys) + generator.randint(1, 6)
        waiting.append(Sequence(keys, need, need + generator.choice([0, 20, 100, 100]), mark=len(stem)))
    slots, saved, reused = [], {}, 0
    while waiting or scheduler.running:
        if waiting and scheduler.has_vacancy and (admission := scheduler.admit(waiting[0], len(waiting) - 1)):
            new, donor, count = waiting.pop(0), admission.donor, admission.reused
            slots = (slots if admission.capacity >= len(slots) else []) + [None] * admission.capacity
            slots = slots[: admission.capacity]
            if donor:
                slots[new.start : new.start + count] = slots[donor.start : donor.start + count]
                assert not recurrent or saved[donor.seat] == list(new.keys[:count])
            saved[new.seat], reused = list(new.keys[:count]), reused + count
        running = scheduler.running
        taken = [slot for own in running for slot in own.slots]
        assert running and len(set(taken)) == len(taken) and len({own.seat for own in running}) == len(running)
        assert max(taken) < scheduler.capacity <= min(own.room for own in running)
        if step := scheduler.next_prefill():
            own = step.sequence
            assert 0 < step.stop - step.start <= scheduler.chunk
            slots[own.start + step.start : own.start + step.stop] = own.keys[step.start : step.stop]
            own.filled = step.stop
            if step.stop == own.mark:
                saved[own.seat] = list(own.keys[: own.mark])
            continue
        for own in running:
            assert slots[own.start : own.start + len(own.keys)] == list(own.keys)
            slots[own.start + own.filled] = "answer"
            own.filled += 1
            own.running = own.filled < own.need
    assert reused or not any(stems)


def test_a_prefix_is_reused_even_when_only_one_sequence_fits():
    scheduler, first, second = (
        Scheduler(4, 99, False),
        *(Sequence(np.array([1, 2, 3, last]), 10, 10) for last in (4, 5)),
    )
    scheduler.admit(first, 1)
    first.filled = 4
    assert scheduler.admit(second, 0) is None
    first.running = False
    assert scheduler.admit(second, 0).reused == 3
