"""From sampled tokens to text, tool calls and results."""
