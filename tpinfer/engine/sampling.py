"""Draws a sequence's tokens. Only rank 0 does, from a generator that belongs to the sequence."""

import random
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tpinfer import log
from tpinfer.options import Sampling

#: Settings of a checkpoint that the engine does not apply, with the values that mean "off".
IGNORED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "typical_p": 1.0,
    "suppress_tokens": [],
    "bad_words_ids": [],
}


def with_checkpoint_defaults(sampling: Sampling, config: Any) -> Sampling:
    if ignored := [name for name, off in IGNORED.items() if getattr(config, name, None) not in (None, off)]:
        log.note_once(f"The checkpoint's {', '.join(ignored)} is not applied.")
    samples = config.do_sample or sampling.top_p is not None or sampling.top_k is not None
    temperature = 1.0 if config.temperature is None else config.temperature
    usual = Sampling(
        temperature=temperature if samples else 0.0,
        top_p=config.top_p,
        top_k=config.top_k,
    )
    return replace(
        usual.updated(vars(sampling)),
        seed=random.SystemRandom().getrandbits(63) if sampling.seed is None else sampling.seed,
    )


class Sampler:
    def __init__(self, sampling: Sampling, config: Any, prompt_ids: Tensor) -> None:
        self.sampling, self.random = sampling, random.Random(sampling.seed)
        self.penalty, self.min_p = config.repetition_penalty or 1.0, config.min_p or 0.0
        self.seen = prompt_ids.unique().long() if self.penalty != 1 else None

    def draw(self, logits: Tensor) -> Tensor:
        """[token, its log-probability before any adjustment], without reading the device."""
        scores = logits = logits.float()
        if self.seen is not None:
            self.seen = self.seen.to(logits.device)
            old = scores[self.seen]
            scores = scores.index_put((self.seen,), torch.where(old < 0, old * self.penalty, old / self.penalty))
        token = self._sample(scores, heat) if (heat := self.sampling.temperature) else scores.argmax()[None]
        if self.seen is not None:
            self.seen = torch.cat((self.seen, token))
        # A NaN or infinite logit makes this NaN or infinite, which is how the engine notices one.
        return torch.cat((token.float(), logits[token] - logits.logsumexp(0)))

    def _sample(self, scores: Tensor, temperature: float) -> Tensor:
        top_k, top_p, ids = self.sampling.top_k or 0, self.sampling.top_p or 1.0, None
        if top_k > 0 or top_p < 1:
            scores, ids = scores.topk(min(top_k, len(scores)) if top_k > 0 else len(scores))
        weights = ((scores - scores.max()).double() / temperature).softmax(0)
        if top_p < 1:
            weights = weights * (weights.cumsum(0) - weights < top_p)
        weights = weights * (weights >= self.min_p * weights.max())
        if ids is not None:
            # In token order, so that rounding which swaps two near ties does not change the sample.
            ids, order = ids.sort()
            weights = weights[order]
        reach = weights.cumsum(0)
        index = torch.searchsorted(reach, reach[-1:] * self.random.random(), right=True).clamp(max=len(reach) - 1)
        return index if ids is None else ids[index]
