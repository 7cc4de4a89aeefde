"""Tensor-parallel inference for Transformers vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tpinfer.errors import ContextTooLong, DoesNotFit, InputError, OutOfMemory, OutOfResources, Stopped, TpinferError
from tpinfer.recording.results import Chapter, Match, Timeline, Window
from tpinfer.spinning import spin_briefly

if TYPE_CHECKING:
    from tpinfer.engine.engine import Engine
    from tpinfer.engine.load_model import load_model
    from tpinfer.engine.outputs.results import Answer, Delta, Result, Score

__all__ = [
    "Answer",
    "Chapter",
    "ContextTooLong",
    "Delta",
    "DoesNotFit",
    "Engine",
    "InputError",
    "Match",
    "OutOfMemory",
    "OutOfResources",
    "Result",
    "Score",
    "Stopped",
    "Timeline",
    "TpinferError",
    "Window",
    "load_model",
]

_LAZY = {
    "Engine": "engine",
    "load_model": "load_model",
    "Answer": "outputs.results",
    "Delta": "outputs.results",
    "Result": "outputs.results",
    "Score": "outputs.results",
}


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, and `--help` has no use for it.
    if name not in _LAZY:
        raise AttributeError(f"module 'tpinfer' has no attribute {name!r}")
    spin_briefly()
    return getattr(import_module(f"tpinfer.engine.{_LAZY[name]}"), name)
