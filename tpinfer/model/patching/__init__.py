"""Changes a loaded Transformers model so that it runs on several ranks, on the cache and on the kernels."""
