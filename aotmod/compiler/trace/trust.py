"""Which code is taken on trust, and which native code is known to have effects.

Trusted code is part of torch, NumPy or Python, whose versions are in every cache key, and keeps no settings in its
globals. What it reads of the user's objects is still recorded.
"""

from __future__ import annotations

import functools
import os
import types
from typing import Any

_TRUSTED = frozenset(
    """aotmod torch functorch numpy sympy abc builtins collections _collections_abc contextlib copy copyreg dataclasses
    enum functools importlib _frozen_importlib _frozen_importlib_external inspect numbers operator re reprlib textwrap
    types typing typing_extensions weakref _weakrefset sre_compile sre_parse""".split()
)
_WATCHED = ("torch.nn.modules.", "torch.nn.utils.", "torch.nn.attention", "torch.backends", "torch.ao.")

_IMPURE_MODULES = frozenset(
    "time posix nt io _io _socket select gc _warnings _signal _ctypes _uuid _heapq _bisect".split()
)
_IMPURE_NAMES = frozenset(
    """builtins.print builtins.input builtins.open builtins.eval builtins.exec builtins.globals builtins.breakpoint
    builtins.datetime.now builtins.datetime.utcnow builtins.date.today builtins.datetime.today _thread.get_ident
    _thread.start_new_thread torch.set_num_threads""".split()
)
# Functions of torch, written in Python, that read or change state which no guard covers.
IMPURE_IN_TORCH = frozenset(
    """manual_seed seed initial_seed set_rng_state fork_rng set_default_dtype set_default_device synchronize
    use_deterministic_algorithms set_float32_matmul_precision save load""".split()
)


@functools.cache
def is_trusted(module: str | None) -> bool:
    name = module or ""
    return name.partition(".")[0] in _TRUSTED and (not name.startswith(_WATCHED) or name == "torch.nn.modules.module")


def is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _TRUSTED


def is_impure(function: Any, name: str) -> bool:
    return (
        getattr(function, "__module__", None) in _IMPURE_MODULES
        or name in _IMPURE_NAMES
        or name.endswith(".from_numpy")
    )


def is_setting(function: Any) -> bool:
    """Whether this is one of torch's native getters, whose answer can be guarded by asking again."""
    name = getattr(function, "__name__", "")
    is_getter = name.startswith(("_get_", "get_")) and name != "_get_tracing_state"
    return is_getter and (getattr(function, "__module__", None) or "").startswith("torch")


def is_standard_or_generated(code: types.CodeType) -> bool:
    """Code whose lines mean nothing to the user: Python's own, or a method that a dataclass wrote."""
    file = code.co_filename
    is_standard = file.startswith(("<frozen", os.path.dirname(os.__file__))) and "-packages" not in file
    return is_standard or (file == "<string>" and code.co_name.startswith(("__", "<lambda>")))
