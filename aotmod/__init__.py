"""A module compiler for PyTorch: one fast compiled function for every identical layer."""

from .api import compile, compile_layers, load, reset, save, stats, trace, uncompile
from .plan.errors import ArtifactError, CompileError, EagerFallbackWarning
from .scan import scan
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
    "reset",
    "save",
    "scan",
    "stats",
    "trace",
    "uncompile",
    "verify",
]
