"""Every option, declared once. The command line, the Python API and batch rows all fill these in."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from tpinfer.errors import InputError

#: Takes a value, typed or as text, and returns it checked. Its ValueError says what was wanted.
Parser = Callable[[Any], Any]


def option(parse: Parser, metavar: str, help: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


def switch(help: str) -> Any:
    return option(boolean, "", help, False)


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "1")


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("text")
    return str(value)


def name(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("a name or path")
    return text(value)


def number(wanted: str, accepts: Callable[[float], bool], whole: bool = False) -> Parser:
    def parse(value: Any) -> float:
        try:
            result = int(value) if whole and re.fullmatch(r"\s*-?\d+\s*", str(value)) else float(value)
            usable = math.isfinite(result) and accepts(result) and not isinstance(value, bool)
        except (TypeError, ValueError, OverflowError):
            usable = False
        # In much of the world 1.000 is a thousand.
        if not usable or (whole and (result != int(result) or re.fullmatch(r"[1-9]\d{0,2}\.000", str(value)))):
            raise ValueError(wanted)
        return int(result) if whole else result

    return parse


def choice(*words: str) -> Parser:
    def parse(value: Any) -> str:
        word = str(value).removeprefix("torch.")
        if word not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return word

    return parse


def clock(value: Any) -> float:
    if not re.fullmatch(r"(\d+:([0-5]?\d:)?(?=[0-5]?\d(\.|$)))?(\d+\.?\d*|\.\d+)", str(value).strip()):
        raise ValueError("seconds or h:mm:ss")
    return sum(float(part) * 60**power for power, part in enumerate(reversed(str(value).split(":"))))


count = number("a whole number from 1 up", lambda n: n >= 1, whole=True)
positive = number("a number above 0", lambda n: n > 0)
fraction = number("a number above 0, at most 1", lambda n: 0 < n <= 1)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def suggestion(word: str, known: list[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, known, n=1))


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            try:
                object.__setattr__(self, field.name, field.default if value is None else field.metadata["parse"](value))
            except ValueError as wanted:
                raise InputError(f"{flag(field.name)} takes {wanted}, not {value!r}.") from None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        return cls().updated(values)

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy that takes from `values` the keys that are its own and are set."""
        return dataclasses.replace(self, **{key: values[key] for key in self.names() if values.get(key) is not None})


def refuse_unknown(values: Mapping[str, Any], *groups: type[Options]) -> None:
    known = [field for group in groups for field in group.names()]
    for key in values:
        if key not in known:
            raise InputError(f"Unknown option {key!r}.{suggestion(key, known)}")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Model"""

    model: str | None = option(name, "ID_OR_DIR", "hub id or folder; else TPINFER_MODEL, else one to suit the machine")
    revision: str | None = option(name, "R", "branch, tag or commit on the hub")
    trust_remote_code: bool = switch("allow Python code that comes with the model")
    dtype: str = option(
        choice("auto", "bfloat16", "float16", "float32"),
        "auto|bfloat16|float16|float32",
        "auto follows the checkpoint",
        "auto",
    )
    device: str = option(choice("auto", "cuda", "cpu"), "auto|cuda|cpu", "auto takes GPUs if there are any", "auto")
    kernels: str = option(choice("auto", "torch"), "auto|torch", "torch avoids tpinfer's own kernels", "auto")
    timeout: float | None = option(positive, "SECONDS", "how long a rank may stall (300) or take to join (90)")


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """Memory and speed"""

    gpu_memory: float | None = option(positive, "GIB", "the most memory that a rank may use, on CPU too")
    gpu_memory_utilization: float | None = option(fraction, "F", "the same, as a fraction of the card's total")
    skip_memory_check: bool = switch("run although the plan says that the job does not fit")
    max_model_len: int | None = option(count, "TOKENS", "limit on prompt plus answer, and what the plan reserves")
    max_total_tokens: int | None = option(count, "TOKENS", "most tokens in the KV cache, over all requests")
    max_num_batched_tokens: int | None = option(count, "N", "tokens in a prefill step (2048 on GPU, 512 on CPU)")
    enforce_eager: bool = switch("use no CUDA graphs, nor their counterpart on CPU")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_total_tokens and (self.max_model_len or 0) > self.max_total_tokens:
            raise InputError(
                f"--max-model-len {self.max_model_len:,} is more than --max-total-tokens {self.max_total_tokens:,}, "
                "so the cache could not hold one such request."
            )


@dataclass(frozen=True, kw_only=True)
class ConcurrencyOptions(Options):
    """Concurrency"""

    max_num_seqs: int = option(count, "N", "requests answered at once (16)", 16)


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """Sampling (defaults come from the checkpoint)"""

    max_tokens: int | None = option(count, "N", "longest answer (1024, or 8192 for a thinking model)")
    temperature: float | None = option(number("a number from 0 up", lambda n: n >= 0), "T", "0 is greedy")
    top_p: float | None = option(fraction, "P", "keep the likeliest tokens up to this probability")
    top_k: int | None = option(number("a whole number", lambda n: n >= -1, whole=True), "K", "0 keeps every token")
    seed: int | None = option(number("a whole number", lambda n: True, whole=True), "S", "makes a sample repeatable")
    ignore_eos: bool = switch("go on past the end token")


@dataclass(frozen=True, kw_only=True)
class MediaOptions(Options):
    """Media (defaults come from the checkpoint's processor)"""

    fps: float | None = option(positive, "F", "frames to take for each second of video")
    max_frames: int | None = option(count, "N", "most frames from one video")
    max_pixels: int | None = option(count, "N", "most pixels in one frame or picture")
    video_start: float | None = option(clock, "TIME", "seconds or h:mm:ss")
    video_end: float | None = option(clock, "TIME", "seconds or h:mm:ss")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.video_end is not None and self.video_end <= (self.video_start or 0):
            raise InputError(
                f"--video-end ({self.video_end:g} s) must come after the start ({self.video_start or 0:g} s)."
            )


@dataclass(frozen=True, kw_only=True)
class PartOptions(MediaOptions):
    """One picture or video in a message, which may carry these further keys of qwen-vl-utils."""

    nframes: int | None = option(count, "N", "an exact number of frames")
    min_frames: int | None = option(count, "N", "fewest frames")
    min_pixels: int | None = option(count, "N", "fewest pixels in one frame or picture")
    total_pixels: int | None = option(count, "N", "most pixels in the whole video, counting a pair of frames once")
    resized_height: int | None = option(count, "N", "an exact height")
    resized_width: int | None = option(count, "N", "an exact width")
    sample_fps: float | None = option(positive, "F", "the rate of a list or folder of frames")
