"""Copies of a module and its arguments, for the tools to run without touching the user's own."""

from __future__ import annotations

import collections
import copy
import enum
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import api, twin
from ..plan.constants import is_constant
from ..plan.paths import raw_state


def walk(value: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Every tensor and constant that a value holds, and the class of everything else, by path."""
    if is_constant(value) or isinstance(value, (torch.Tensor, enum.Enum)):
        yield path, value
    elif id(value) not in seen and not isinstance(
        value, (type, types.ModuleType, types.FunctionType, types.MethodType)
    ):
        seen[id(value)] = value
        yield f"type({path})", type(value).__qualname__
        if isinstance(value, dict):
            for index, (key, item) in enumerate(dict.items(value)):
                yield from walk(item, f"{path}[{key!r}]" if is_constant(key) else f"{path}[entry {index}]", seen)
        elif isinstance(value, (list, tuple, collections.deque)):
            for index, item in enumerate(value):
                yield from walk(item, f"{path}[{index}]", seen)
        state = raw_state(value)
        for store in ("_parameters", "_buffers", "_modules") if isinstance(value, nn.Module) else ():
            state |= state.pop(store)
        for name, item in state.items():
            yield from walk(item, f"{path}.{name}", seen)


def _copy(value: Any) -> Any:
    """``deepcopy``, which also takes tensors that are in the middle of an autograd graph."""
    memo: dict[int, Any] = {}
    for _, leaf in walk(value, "", {}):
        if isinstance(leaf, torch.Tensor) and not leaf.is_leaf:
            memo[id(leaf)] = copy.deepcopy(leaf.detach()).requires_grad_().clone()
    return copy.deepcopy(value, memo)


class Subject:
    """A copy of what a tool was given, as ``target(*args, **kwargs)``: wholly eager, or compiled as the user's is."""

    def __init__(self, target: Any, args: Any, kwargs: Any, compiled: bool) -> None:
        if not callable(target):
            raise TypeError(f"module must be an nn.Module or a function, not {target!r:.80}")
        is_module = isinstance(target, nn.Module)
        self.module, self.args, self.kwargs = _copy((target if is_module else None, args, kwargs))
        self.target = self.module if is_module else target
        if compiled and not any(api.compiled_parts(target)):
            self.target = api.compile(self.target)
        elif not compiled:
            self.target = twin.uncompiled(self.target)
            for layer in self.module.modules() if is_module else ():
                twin.revert(layer)

    def __call__(self) -> Any:
        return self.target(*self.args, **self.kwargs)

    def state(self) -> dict[str, Any]:
        seen: dict[int, Any] = {}
        roots = {"self": self.module, "args": self.args, "kwargs": self.kwargs}
        return {path: leaf for name, root in roots.items() for path, leaf in walk(root, name, seen)}
