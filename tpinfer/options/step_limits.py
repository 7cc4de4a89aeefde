"""Limits on one step, which the scheduler keeps and the planner counts on."""

#: The most prompt tokens that a step scores. Each takes a row of logits.
SCORED_TOKENS = 128
