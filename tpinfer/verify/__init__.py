"""The self-check: the sharded fast path against stock Transformers, stage by stage."""
