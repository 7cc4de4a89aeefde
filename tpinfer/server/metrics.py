"""What /metrics shows. The names and labels are vLLM's, so that its dashboards and autoscalers work."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from tpinfer.engine.outputs.results import Result
from tpinfer.engine.ranks.reports import Load

SECONDS = [base * 10.0**power for power in range(-3, 4) for base in (1, 2.5, 5)]
TOKENS = [base * 10**power for power in range(7) for base in (1, 2, 5)]


class Metrics:
    def __init__(
        self, model: str, loads: Callable[[], list[Load]], kv_capacity: int, num_open: Callable[[], int]
    ) -> None:
        """`loads` and `kv_capacity` are each replica's. `num_open` counts the requests that have been let in."""
        self.loads = loads
        self.registry = CollectorRegistry()
        self.labels = {"model_name": model, "engine": "0"}

        def metric(kind: Any, name: str, meaning: str, **settings: Any) -> Any:
            made = kind(f"vllm:{name}", meaning, self.labels, registry=self.registry, **settings)
            return made.labels(**self.labels)

        metric(Gauge, "num_requests_running", "Requests in the batch.").set_function(self._num_running)
        waiting = metric(Gauge, "num_requests_waiting", "Requests being prepared, or waiting for a place.")
        waiting.set_function(lambda: max(0, num_open() - self._num_running()))
        usage = metric(Gauge, "kv_cache_usage_perc", "The share of the cache that running requests hold, up to 1.")
        usage.set_function(lambda: min(1, statistics.mean(load.held_tokens for load in loads()) / kv_capacity))
        self.prompt_tokens = metric(Counter, "prompt_tokens", "Tokens in the prompts of finished requests.")
        self.generation_tokens = metric(Counter, "generation_tokens", "Tokens generated.")
        self.cache_queries = metric(Counter, "prefix_cache_queries", "Prompt tokens looked for in the cache.")
        self.cache_hits = metric(Counter, "prefix_cache_hits", "Prompt tokens found there.")
        self.first_token = metric(Histogram, "time_to_first_token_seconds", "From arrival.", buckets=SECONDS)
        self.next_token = metric(Histogram, "inter_token_latency_seconds", "Between two tokens.", buckets=SECONDS)
        self.latency = metric(Histogram, "e2e_request_latency_seconds", "From arrival to the end.", buckets=SECONDS)
        self.prompt_sizes = metric(Histogram, "request_prompt_tokens", "Tokens in a prompt.", buckets=TOKENS)
        self.answer_sizes = metric(Histogram, "request_generation_tokens", "Tokens in an answer.", buckets=TOKENS)
        self.successes = Counter(
            "vllm:request_success", "Answers finished.", [*self.labels, "finished_reason"], registry=self.registry
        )
        self.responses = Counter(
            "http_requests", "Responses to completions, by status.", ["handler", "status"], registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        preemptions = CounterMetricFamily("vllm:num_preemptions", "Sequences put back.", labels=list(self.labels))
        preemptions.add_metric(list(self.labels.values()), sum(load.num_preemptions for load in self.loads()))
        yield preemptions

    def record(self, result: Result, seconds: float) -> None:
        self.latency.observe(seconds)
        self.prompt_sizes.observe(result.prompt_tokens)
        self.prompt_tokens.inc(result.prompt_tokens)
        self.cache_queries.inc(result.prompt_tokens)
        self.cache_hits.inc(result.cached_tokens)
        for answer in result.answers:
            self.answer_sizes.observe(len(answer.token_ids))
            reason = "stop" if answer.finish_reason == "tool_calls" else answer.finish_reason
            self.successes.labels(**self.labels, finished_reason=reason).inc()

    def _num_running(self) -> int:
        return sum(load.num_running for load in self.loads())
