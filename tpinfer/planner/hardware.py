"""How fast the cards and their links are taken to be, for the planner's estimates of time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tpinfer import log


class Link(NamedTuple):
    #: What one rank sends during a collective.
    bytes_per_second: float
    #: For each hop round the ring.
    hop_seconds: float


#: Round figures for NCCL. PCIe is that of consumer cards, which go through the host's memory.
LINKS = {"nvlink": Link(150e9, 1.5e-6), "pcie": Link(5e9, 5e-6), "network": Link(4e9, 15e-6)}
#: A card reading the host's memory over PCIe 4.0 x16.
HOST_BYTES_PER_SECOND = 25e9
#: By compute capability: 16-bit operations of one multiprocessor in a clock tick. Other cards are consumer ones.
OPERATIONS_PER_TICK = {(7, 5): 1024, (8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
CONSUMER_OPERATIONS_PER_TICK = 512


@dataclass(frozen=True)
class Hardware:
    card: str
    #: A card's rated memory bandwidth, and its rated 16-bit arithmetic.
    bytes_per_second: float
    operations_per_second: float
    interconnect: str
    is_turing: bool = False

    def __str__(self) -> str:
        return f"{self.card} cards on {'NVLink' if self.interconnect == 'nvlink' else 'PCIe'}"


def assumed_hardware(card_bytes: int, interconnect: str | None) -> Hardware:
    """For cards of which only the size is known."""
    is_large = card_bytes > 48 * log.GIB
    hardware = Hardware("A100", 2039e9, 312e12, "nvlink") if is_large else Hardware("RTX 3090", 936e9, 71e12, "pcie")
    return replace(hardware, interconnect=interconnect or hardware.interconnect)


def local_hardware(index: int, interconnect: str | None) -> Hardware:
    """Describe this machine's cards by one of them."""
    card = torch.cuda.get_device_properties(index)
    per_tick = OPERATIONS_PER_TICK.get((card.major, card.minor), CONSUMER_OPERATIONS_PER_TICK)
    uuids = [torch.cuda.get_device_properties(other).uuid for other in range(torch.cuda.device_count())]
    return Hardware(
        card.name.removeprefix("NVIDIA "),
        bytes_per_second=2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8,
        operations_per_second=card.multi_processor_count * card.clock_rate * 1000 * per_tick,
        interconnect=interconnect or ("nvlink" if _all_on_nvlink(uuids) else "pcie"),
        is_turing=card.major < 8,
    )


def _all_on_nvlink(uuids: Sequence[object]) -> bool:
    """Bridges that join the cards in pairs do not count, since a ring over more of them still crosses PCIe."""
    if len(uuids) < 2:
        return False
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        cards = [nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]
        pairs = itertools.combinations(cards, 2)
        statuses = {nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_NVLINK) for pair in pairs}
    except nvml.NVMLError as error:
        log.note_once(f"The cards' links cannot be read ({error}), so PCIe is assumed. --interconnect sets them.")
        return False
    return statuses == {nvml.NVML_P2P_STATUS_OK}
