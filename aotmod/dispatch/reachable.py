"""Finds the modules that an eager call may call, without running any of the user's code."""

import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..plan.errors import is_installed
from ..plan.paths import Call

MAX_OBJECTS = 4096  # that one search looks into
MAX_WIDTH = 256  # of the objects that one holds


def modules_near(call: Call) -> Iterator[nn.Module]:
    """Yield the modules that the arguments and the function lead to, nearest first. It does not look into them."""
    pending, names = [call.fn, *call.args, *call.kwargs.values()], set[str]()
    seen = set(map(id, pending))
    for obj in itertools.islice(pending, MAX_OBJECTS):
        if issubclass(type(obj), nn.Module):
            yield obj
        elif not issubclass(type(obj), (torch.Tensor, types.FrameType, types.CodeType)):
            for held in filter(gc.is_tracked, itertools.islice(_held_by(obj, names), MAX_WIDTH)):
                if id(held) not in seen:
                    seen.add(id(held))
                    pending.append(held)


def _held_by(obj: Any, names: set[str]) -> Iterable[object]:
    """Of a Python module's globals, follow only the ``names`` that the user's functions mention."""
    if type(obj) is types.FunctionType:
        own = [] if is_installed(obj.__code__.co_filename) else list(_names_in(obj.__code__))
        names.update(own)
        return [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, *map(obj.__globals__.get, own)]
    if issubclass(type(obj), types.ModuleType):
        return map(vars(obj).get, sorted(names) if _is_users(obj) else ())
    if issubclass(type(obj), type):
        return [*vars(obj).values(), *obj.__bases__] if _is_users(sys.modules.get(obj.__module__)) else ()
    return gc.get_referents(obj)


def _is_users(module: types.ModuleType | None) -> bool:
    entries = vars(module) if module else {}
    return entries.get("__name__") == "__main__" or not is_installed(entries.get("__file__") or "<frozen>")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if type(constant) is types.CodeType else ()
