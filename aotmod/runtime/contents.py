"""Walks everything that a value holds."""

import collections
import enum
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..plan.constants import is_constant
from ..plan.paths import MODULE_STORES, raw_state
from .torch_api import is_wrapper

_SKIPPED = (type, types.ModuleType, types.FunctionType, types.MethodType)


def walk(value: Any, path: str, seen: dict[int, Any], into_modules: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each tensor and constant inside a value, and the class name of everything else."""
    is_tensor = isinstance(value, torch.Tensor) and not is_wrapper(value)  # a wrapper's values are in its attributes
    is_leaf = is_tensor or is_constant(value) or isinstance(value, enum.Enum)
    if is_leaf or (not into_modules and isinstance(value, nn.Module)):
        yield path, value
    elif id(value) not in seen and not isinstance(value, _SKIPPED):
        seen[id(value)] = value
        yield f"type({path})", type(value).__qualname__
        if isinstance(value, dict):
            for index, (key, item) in enumerate(dict.items(value)):
                subscript = repr(key) if is_constant(key) else f"entry {index}"
                yield from walk(item, f"{path}[{subscript}]", seen, into_modules)
        elif isinstance(value, (list, tuple, collections.deque)):
            for index, item in enumerate(value):
                yield from walk(item, f"{path}[{index}]", seen, into_modules)
        state = raw_state(value)
        for store in MODULE_STORES if isinstance(value, nn.Module) else ():
            state |= state.pop(store)
        for name, item in state.items():
            yield from walk(item, f"{path}.{name}", seen, into_modules)
