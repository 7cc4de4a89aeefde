"""Every option, declared once. The command line, the Python API and batch rows all fill these in."""

from tpinfer.options.base import Options, flag, option, refuse_unknown, suggestion, switch
from tpinfer.options.engine import ConcurrencyOptions, EngineOptions, HubAccess, ModelOptions, PretrainedOptions
from tpinfer.options.parallel import ParallelOptions
from tpinfer.options.request import (
    CallOptions,
    MediaOptions,
    PartOptions,
    RequestOptions,
    Sampling,
    StructuredOutput,
    TaskAnswerOptions,
    TemplateOptions,
)
from tpinfer.options.server import ServerOptions, VllmOptions

__all__ = [
    "CallOptions",
    "ConcurrencyOptions",
    "EngineOptions",
    "HubAccess",
    "MediaOptions",
    "ModelOptions",
    "Options",
    "ParallelOptions",
    "PartOptions",
    "PretrainedOptions",
    "RequestOptions",
    "Sampling",
    "ServerOptions",
    "StructuredOutput",
    "TaskAnswerOptions",
    "TemplateOptions",
    "VllmOptions",
    "flag",
    "option",
    "refuse_unknown",
    "suggestion",
    "switch",
]
