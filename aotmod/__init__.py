"""A module compiler for PyTorch: one fast compiled function for every identical layer."""

from .api import compile, compile_layers, on_miss, reset, stats, trace, uncompile, wait
from .plan.errors import ArtifactError, CompileError, EagerFallbackWarning
from .scan import scan
from .tools.artifacts import load, save
from .tools.benchmark import benchmark
from .tools.explain import explain
from .tools.verify import verify

__all__ = [
    "ArtifactError",
    "CompileError",
    "EagerFallbackWarning",
    "benchmark",
    "compile",
    "compile_layers",
    "explain",
    "load",
    "on_miss",
    "reset",
    "save",
    "scan",
    "stats",
    "trace",
    "uncompile",
    "verify",
    "wait",
]
