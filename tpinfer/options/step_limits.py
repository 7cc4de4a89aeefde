"""Limits on one step, which the engine keeps and the planner counts on."""

#: The most prompt tokens that a step scores. Each takes a row of logits.
SCORED_TOKENS = 128
#: A decode batch is padded to the next of these, and replayed as a CUDA graph. Such a step must read nothing back.
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)
#: On a GPU, a long chunk expands packed weights to floats, at most so many bytes at a time.
UNPACKED_EXPERT_BYTES, UNPACKED_DENSE_BYTES = 256 * 2**20, 64 * 2**20
