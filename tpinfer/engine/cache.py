"""The preallocated cache, and the attention that reads and writes it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tpinfer.kernels import Kernels
from tpinfer.kernels.attention import Attending
from tpinfer.parallel.partition import Share


class Cache:
    """Each sequence owns a run of slots, so that fused attention kernels can read its context in place.

    It is handed to the model as its cache, and has the methods that Transformers' layers call on one.
    """

    def __init__(
        self,
        model: nn.Module,
        shares: Sequence[Share],
        seats: int,
        dtype: torch.dtype,
        device: torch.device,
        kernels: Kernels,
    ) -> None:
        self.kernels, self.seats, self.capacity = kernels, seats, 0
        self.kv: dict[int, list[Tensor]] = {}  # keys and values, each [kv_heads, capacity + 1, dim]
        # States are [2 * seats + 1, ...]: each seat's own, each seat's saved one, and one for padding.
        self.conv: dict[int, Tensor] = {}
        self.recurrent: dict[int, Tensor] = {}
        for share in shares:
            module: Any = model.get_submodule(share.block.module)
            if share.block.kind == "attention":
                self.kv[module.layer_idx] = [
                    torch.zeros(len(share.groups), 0, module.head_dim, dtype=dtype, device=device) for _ in "kv"
                ]
            elif share.block.kind == "recurrent":
                self.conv[module.layer_idx] = torch.zeros(
                    2 * seats + 1, module.conv_dim, module.conv_kernel_size, dtype=dtype, device=device
                )
                self.recurrent[module.layer_idx] = torch.zeros(
                    2 * seats + 1, module.num_v_heads, module.head_k_dim, module.head_v_dim, device=device
                )
        # The step in hand. A prefill has `chunk`; a decode has `spans`, as Kernels.decode_attention takes them.
        self.chunk: tuple[int, int] | None = None  # the sequence's first slot, and the chunk's
        self.spans = self.rows = torch.empty(0)  # `rows` picks the states

    @property
    def bytes(self) -> int:
        tensors = [
            *(tensor for pair in self.kv.values() for tensor in pair),
            *self.conv.values(),
            *self.recurrent.values(),
        ]
        return sum(tensor.nbytes for tensor in tensors)

    def resize(self, capacity: int) -> None:
        """One tensor at a time, so that growing needs little more than the new size. The extra slot is for padding."""
        kept = self.capacity if capacity > self.capacity else 0
        for pair in self.kv.values():
            for index, old in enumerate(pair):
                pair[index] = old.new_zeros(old.shape[0], capacity + 1, old.shape[2])
                pair[index][:, :kept] = old[:, :kept]
            if self.capacity:
                torch.cuda.empty_cache()
        self.capacity = capacity

    def copy_prefix(self, source: int, target: int, count: int) -> None:
        for tensor in (tensor for pair in self.kv.values() for tensor in pair if source != target):
            tensor[:, target : target + count] = tensor[:, source : source + count].clone()  # the runs may overlap

    def start_state(self, seat: int, donor_seat: int | None) -> None:
        for states in (*self.conv.values(), *self.recurrent.values()):
            states[seat] = 0 if donor_seat is None else states[self.seats + donor_seat]
        self.save_state(seat)

    def save_state(self, seat: int) -> None:
        for states in (*self.conv.values(), *self.recurrent.values()):
            states[self.seats + seat] = states[seat]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attending) -> Tensor:
        """q, k, v: [batch, heads, tokens, dim]. Returns [batch, tokens, heads, dim]."""
        keys, values = self.kv[layer]
        if self.chunk is None:
            return self.kernels.decode_attention(q, k, v, keys, values, self.spans, how)
        first, start = self.chunk
        stop = start + q.shape[2]
        keys[:, start:stop], values[:, start:stop] = k[0], v[0]
        return self.kernels.attend(q[0], keys[:, first:stop], values[:, first:stop], how)[None]

    def advance(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
        """Linear attention on one token, in place of Transformers' own. It leaves no new state to be stored."""
        out = self.kernels.delta_step(q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0], self.recurrent[layer], self.rows)
        return out[:, None], None

    # What Transformers calls. Positions are always passed in and no mask is built, so lengths do not matter.

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values  # `attend` stores them

    def get_seq_length(self, layer: int = 0) -> int:
        return 0

    get_query_offset = get_recurrent_states_to_keep = get_seq_length

    def get_mask_sizes(self, tokens: int, layer: int) -> tuple[int, int]:
        return tokens, 0

    def get_conv_state(self, layer: int, **_: Any) -> None:
        return None  # so that the layer calls update_conv_state, and does not update a copy in place

    def update_conv_state(self, inputs: Tensor, layer: int, **_: Any) -> Tensor:
        states = self.conv[layer]
        joined = torch.cat((states.index_select(0, self.rows), inputs), dim=-1)
        states.index_copy_(0, self.rows, joined[..., -states.shape[-1] :])
        return joined

    def get_recurrent_state(self, layer: int, **_: Any) -> Tensor:
        states = self.recurrent[layer]
        return states if self.chunk is None else states.index_select(0, self.rows)  # `advance` needs no copy

    def update_recurrent_state(self, state: Tensor | None, layer: int, **_: Any) -> None:
        if state is not None:
            self.recurrent[layer].index_copy_(0, self.rows, state.float())
