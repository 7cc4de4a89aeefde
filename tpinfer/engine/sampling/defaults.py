"""A request's sampling settings, with what it leaves out taken from the checkpoint."""

import random
from dataclasses import replace

from transformers import GenerationConfig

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


def with_checkpoint_defaults(sampling: Sampling, config: GenerationConfig) -> Sampling:
    ignored = [name for name, off in IGNORED.items() if getattr(config, name, None) not in (None, off)]
    if ignored:
        log.note_once(f"The checkpoint's {', '.join(ignored)} is not applied.")
    samples = config.do_sample or any(cutoff is not None for cutoff in (sampling.top_p, sampling.top_k, sampling.min_p))
    temperature = 1.0 if config.temperature is None else config.temperature
    usual = Sampling(
        temperature=temperature if samples else 0.0,
        top_p=config.top_p,
        top_k=config.top_k,
        min_p=config.min_p,
        repetition_penalty=config.repetition_penalty,
    )
    return replace(
        usual.updated(vars(sampling)),
        seed=random.SystemRandom().getrandbits(63) if sampling.seed is None else sampling.seed,
    )
