"""Logit biases and penalties. They touch few tokens, so they are applied by index and not over the vocabulary."""

import math
from array import array
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from tpinfer.options import Sampling


class Penalties:
    """Follows one sequence. A score gets its bias, is scaled if its token has been seen, and then has a shift added."""

    def __init__(self, sampling: Sampling, prompt_ids: np.ndarray, end_token_ids: Collection[int] = ()) -> None:
        self.presence = sampling.presence_penalty or 0.0
        self.frequency = sampling.frequency_penalty or 0.0
        self.repetition = sampling.repetition_penalty or 1.0
        #: For each token that is touched: its place in the arrays, and its (bias, scale, shift).
        self.places: dict[int, int] = {}
        self.token_ids = array("q")
        self.terms = array("f")
        self.in_answer: set[int] = set()
        for token_id, bias in (sampling.logit_bias or {}).items():
            self.terms[self._place(token_id)] = bias
        if self.repetition != 1:
            for token_id in np.unique(prompt_ids).tolist():
                self.terms[self._place(token_id) + 1] = self.repetition
        #: For `min_tokens`: how many the answer lacks, and the biases that its end tokens get back after that.
        self.num_lacking = sampling.min_tokens or 0
        self.end_biases: dict[int, float] = {}
        if self.num_lacking:
            for place in map(self._place, end_token_ids):
                self.end_biases[place] = self.terms[place]
                self.terms[place] = -math.inf

    @staticmethod
    def are_needed(sampling: Sampling) -> bool:
        repeats = sampling.repetition_penalty not in (None, 1)
        shifts = sampling.presence_penalty or sampling.frequency_penalty
        return bool(repeats or shifts or sampling.logit_bias or sampling.min_tokens)

    def append(self, token_id: int) -> None:
        place = self._place(token_id)
        self.terms[place + 1] = self.repetition
        self.terms[place + 2] -= self.frequency + (0 if token_id in self.in_answer else self.presence)
        self.in_answer.add(token_id)
        self.num_lacking -= 1
        if not self.num_lacking:
            for place, bias in self.end_biases.items():
                self.terms[place] = bias

    def _place(self, token_id: int) -> int:
        if token_id not in self.places:
            self.places[token_id] = len(self.terms)
            self.token_ids.append(token_id)
            self.terms.extend((0.0, 1.0, 0.0))
        return self.places[token_id]


def apply_penalties(scores: Tensor, rows: Sequence[Penalties | None]) -> None:
    """Adjust `scores`, [rows, vocabulary], in place."""
    touched = [(row, penalties) for row, penalties in enumerate(rows) if penalties and penalties.token_ids]
    if not touched:
        return
    host_indices = np.concatenate([np.array(penalties.token_ids) + row * scores.shape[1] for row, penalties in touched])
    host_terms = np.concatenate([np.array(penalties.terms) for _, penalties in touched]).reshape(-1, 3)
    indices, terms = (
        torch.from_numpy(host).to(scores.device, non_blocking=True) for host in (host_indices, host_terms)
    )
    bias, scale, shift = terms.unbind(1)
    biased = scores.view(-1)[indices] + bias
    scores.view(-1)[indices] = torch.where(biased < 0, biased * scale, biased / scale) + shift
