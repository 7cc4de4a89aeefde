"""Options that hold for as long as the model is loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tpinfer.errors import InputError
from tpinfer.log import plural
from tpinfer.options import parsers
from tpinfer.options.base import Options, option, switch
from tpinfer.options.parsers import count, fraction, name, one_of, positive, token_count

#: By --speculate: the most drafts for one sequence in one step.
MOST_DRAFTS = {"off": 0, "ngram": 8, "mtp": 3}
USUAL_NUM_SEQS = 16
#: The default model where there is no GPU.
CPU_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@dataclass(frozen=True)
class HubAccess:
    """As Transformers' keywords of these names."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False
    subfolder: str = ""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Model"""

    model: str | None = option(name, "ID_OR_DIR", "hub id or folder; else TPINFER_MODEL, else one to suit the machine")
    revision: str | None = option(name, "R", "branch, tag or commit on the hub")
    lora: str | None = option(name, "ID_OR_DIR", "a PEFT LoRA adapter to apply to the model")
    quantization: str | None = option(name, "fp8|int4", "pack a checkpoint in floats as it loads", alias="-q")
    tp_plan: Mapping[str, str] | None = option(parsers.tp_plan, "FILE", "JSON rules in place of the model's own plan")
    hf_overrides: Mapping[str, Any] | None = option(parsers.json_object, "JSON", "values in place of config.json's")
    trust_remote_code: bool = switch("allow Python code that comes with the model")
    tokenizer: str | None = option(name, "ID_OR_DIR", "take the tokenizer and its chat template from here")
    speech_model: str | None = option(name, "ID_OR_DIR", "a Whisper model for --transcribe, or auto")
    language_model_only: bool = switch("leave the vision tower unloaded, and take text only")
    dtype: str = option(parsers.dtype, "auto|bfloat16|float16|float32", "auto follows the checkpoint", "auto")
    device: str = option(one_of("auto", "cuda", "cpu"), "auto|cuda|cpu", "auto takes GPUs if there are any", "auto")
    kernels: str = option(one_of("auto", "torch"), "auto|torch", "torch avoids tpinfer's own kernels", "auto")
    speculate: str = option(one_of(*MOST_DRAFTS), "off|ngram|mtp", "guess several tokens a step; same answers", "off")
    timeout: float | None = option(positive, "SECONDS", "how long a rank may stall (300) or take to join (90)")

    @property
    def named_model(self) -> str | None:
        """The model that the user has chosen, by option or in the environment. None leaves the choice to tpinfer."""
        return self.model or os.environ.get("TPINFER_MODEL") or None

    @property
    def hub_access(self) -> HubAccess:
        return HubAccess()


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(ModelOptions):
    """With the keywords of `from_pretrained` that have no flag."""

    cache_dir: str | None = option(name, "DIR", "the hub's cache")
    token: str | bool | None = option(lambda value: value, "TOKEN", "for the hub")
    local_files_only: bool = switch("use the cache, and not the hub")
    subfolder: str = option(parsers.text, "DIR", "where the model is, within its folder or repository", "")

    @property
    def hub_access(self) -> HubAccess:
        return HubAccess(self.cache_dir, self.token, self.local_files_only, self.subfolder)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """Memory and speed"""

    gpu_memory: tuple[float, ...] | None = option(
        parsers.card_sizes, "GIB", "the most memory that a rank may use, on CPU too; or one for each: 24,24,12"
    )
    gpu_memory_utilization: float | None = option(fraction, "F", "the same, as a fraction of the card's total")
    cpu_offload_gb: float | str | None = option(
        parsers.gibibytes_or_auto, "GIB|auto", "keep so much of each rank's experts in the host's memory"
    )
    skip_memory_check: bool = switch("run although the plan says that the job does not fit")
    max_model_len: int | None = option(
        parsers.token_count_or_auto, "TOKENS", "limit on prompt plus answer, and what the plan reserves"
    )
    max_total_tokens: int | None = option(token_count, "TOKENS", "most tokens in the KV cache, over all requests")
    kv_cache_dtype: str = option(parsers.kv_cache_dtype, "auto|fp8", "fp8 halves a 16-bit KV cache", "auto")
    max_num_batched_tokens: int | None = option(token_count, "N", "tokens in a prefill step (GPU 2048, CPU 512)")
    enforce_eager: bool = switch("use no CUDA graphs, nor their counterpart on CPU")
    interconnect: str | None = option(one_of("nvlink", "pcie"), "nvlink|pcie", "the cards' links, for time estimates")
    limit_mm_per_prompt: Mapping[str, int] | None = option(
        parsers.media_limits, "JSON", 'most pictures and videos in a request: {"image": 8, "video": 1}'
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_total_tokens and (self.max_model_len or 0) > self.max_total_tokens:
            raise InputError(
                f"--max-model-len {self.max_model_len:,} is more than --max-total-tokens {self.max_total_tokens:,}, "
                "so the cache could not hold one such request."
            )

    def of_rank(self, rank: int, ranks: int) -> Self:
        """With that rank's memory alone. A list that is shorter than the ranks is one node's, and holds for each."""
        if not self.gpu_memory:
            return self
        if ranks % len(self.gpu_memory):
            raise InputError(
                f"--gpu-memory lists {len(self.gpu_memory)} sizes for {plural(ranks, 'rank')}. "
                "Give one size, or one for each rank. A decimal has a point, as in 23.5."
            )
        return replace(self, gpu_memory=(self.gpu_memory[rank % len(self.gpu_memory)],))


@dataclass(frozen=True, kw_only=True)
class ConcurrencyOptions(Options):
    """Concurrency"""

    max_num_seqs: int | None = option(count, "N", "requests answered at once (16; on GPUs up to 256, as fit)")
