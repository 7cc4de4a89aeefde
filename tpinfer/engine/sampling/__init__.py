"""From logits to tokens. Only rank 0 samples, with a generator that belongs to the sequence."""
