"""The card's memory. It counts bytes, rounds them as torch's allocator does, and runs out."""

from weakref import WeakValueDictionary

import torch

from tests.simulator.cards import MIB, card

#: From this size up, torch gives a tensor a segment of its own. Below it, tensors share segments.
LARGE = 10 * MIB

used = peak = 0
libraries_loaded = False
#: The sizes of the host's page-locked regions, by address.
locked = {}
_blocks = WeakValueDictionary()


class Block:
    """One allocation. Every tensor that views it holds it, and a graph, which knows only its address, does not."""

    def __init__(self, size):
        global used, peak
        unit = 2 * MIB if size >= LARGE else 512
        self.size, rounded = 0, -(-size // unit) * unit
        if rounded > free():
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {rounded / MIB:.2f} MiB.")
        self.size = rounded
        used += rounded
        peak = max(peak, used)

    def __del__(self):
        global used
        used -= self.size


def block_of(values):
    storage = values.untyped_storage()
    block = _blocks.get(storage._cdata)
    if block is None:
        block = _blocks[storage._cdata] = Block(storage.nbytes())
        block.storage = storage  # so that its address is not reused while the block lives
    return block


def lock(address, size, flags):
    assert flags & 2, "the memory must be mapped for kernels to read it"
    if sum(locked.values()) + size > card().lockable:
        return 2
    locked[address] = size
    return 0


def is_locked(tensor):
    start = tensor.data_ptr()
    return any(address <= start and start + tensor.nbytes <= address + size for address, size in locked.items())


def free():
    return card().memory - card().context - (card().libraries if libraries_loaded else 0) - used
