"""OpenAI's requests, responses and errors, with vLLM's additions. It knows nothing of HTTP."""
