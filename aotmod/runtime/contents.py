"""Goes through all that a value holds."""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..plan.constants import is_constant
from ..plan.paths import MODULE_STORES, raw_state


def walk(value: Any, path: str, seen: dict[int, Any], into_modules: bool = True) -> Iterator[tuple[str, Any]]:
    """Every tensor and constant that a value holds, and the class of everything else, by path."""
    if is_constant(value) or isinstance(value, (torch.Tensor, enum.Enum, *[nn.Module] * (not into_modules))):
        yield path, value
    elif id(value) not in seen and not isinstance(
        value, (type, types.ModuleType, types.FunctionType, types.MethodType)
    ):
        seen[id(value)] = value
        yield f"type({path})", type(value).__qualname__
        if isinstance(value, dict):
            for index, (key, item) in enumerate(dict.items(value)):
                yield from walk(
                    item, f"{path}[{key!r}]" if is_constant(key) else f"{path}[entry {index}]", seen, into_modules
                )
        elif isinstance(value, (list, tuple, collections.deque)):
            for index, item in enumerate(value):
                yield from walk(item, f"{path}[{index}]", seen, into_modules)
        state = raw_state(value)
        for store in MODULE_STORES if isinstance(value, nn.Module) else ():
            state |= state.pop(store)
        for name, item in state.items():
            yield from walk(item, f"{path}.{name}", seen, into_modules)
