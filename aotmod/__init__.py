"""A module compiler for PyTorch: one fast compiled function for every identical layer."""

from .api import compile, compile_layers, load, reset, save, stats, trace
from .plan.errors import ArtifactError, CompileError, EagerFallbackWarning
from .scan import scan
