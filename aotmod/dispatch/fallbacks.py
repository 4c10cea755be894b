"""The reasons for an eager call that do not come from a trace."""

from __future__ import annotations

from typing import Any

import torch

from ..plan.errors import Fallback
from ..plan.paths import Call
from ..runtime.call.describe import definition
from . import process


def unsteady(call: Call, turn: tuple[Any, ...] = ()) -> Fallback:
    if turn:
        return Fallback("depends on how a value is rounded", "Keep it as a tensor, or compare it with a margin.", *turn)
    cause = "reads something that changes by itself, or in another thread"
    return Fallback(cause, "Read it outside, and pass it as an argument.", *definition(call.fn))


def backend_failed(what: str, error: Exception, call: Call) -> Fallback:
    summary = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
    return Fallback(f"{what} ({summary})", 'Try backend="aten".', *definition(call.fn))


def unsupported(problem: str) -> Fallback:
    cause = f"needs internals that torch {torch.__version__} does not have ({problem})"
    return Fallback(cause, "Install a torch from 2.11 to 2.16, or a newer aotmod.", "aotmod", 0)


def caller_place() -> tuple[str, int]:
    frame = process.users_frame()[0]
    return frame.f_code.co_filename, frame.f_lineno
