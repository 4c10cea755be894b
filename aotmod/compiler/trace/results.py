"""Turns what a pass returned and wrote into recipes: data that says how to make the same from a graph's outputs."""

from __future__ import annotations

import collections
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from ...plan.constants import encode, is_constant
from ...plan.paths import builtin_base, contents, raw_state, slot, slot_names
from ...runtime.call.describe import qualified_name
from ..torch_api import fakes as fakes_api
from ..torch_api import symbolic as symbolic_api
from .attributes import Namespace
from .failure import MOVE_OUT
from .raw import CONTAINERS

if TYPE_CHECKING:
    from .observer import Observer


def _users_attributes(tensor: torch.Tensor) -> list[str]:
    names = sorted(vars(tensor).keys() - fakes_api.FAKE_FIELDS)
    return [name for name in names if not name.endswith(fakes_api.FAKE_FIELD_ENDINGS)]


class Results:
    """``["tensor", n]`` stands for ``tensors[n]``, and ``["expr", e]`` holds a sympy expression."""

    def __init__(self, observer: Observer, result: Any) -> None:
        self.observer = observer
        self.tensors: list[torch.Tensor] = []
        self.made: list[list[Any]] = []
        self.effects: list[list[Any]] = []
        self._recipes: dict[int, tuple[list[Any], Any]] = {}
        with fakes_api.without_function_modes():
            for fake in list(observer.tensors.fakes.values()):
                if _users_attributes(fake):
                    self._recipe(fake)
            writes = [
                [action, ["read", read], *map(self._recipe, values)] for action, read, *values in observer.effects
            ]
            self.result = self._recipe(result)
        self.effects += writes  # after the effects that fill the new objects

    def structure(self) -> Any:
        return self.made, self.effects, self.result

    def _recipe(self, value: Any) -> list[Any]:
        kind = type(value)
        if is_constant(value):
            return ["const", encode(value)]
        if kind in symbolic_api.SYMBOLIC:
            return ["expr", symbolic_api.expression(value)]
        if id(value) in self._recipes:
            return self._recipes[id(value)][0]
        if issubclass(kind, torch.Tensor):
            return self._tensor(self.observer.tensors.convert(value))
        if (read := self.observer.read_of(value)) is not None:
            return ["read", read]
        if issubclass(kind, tuple):
            items = ["tuple", *map(self._recipe, value)]
            return (
                items
                if kind is tuple
                else ["size", items]
                if kind is torch.Size
                else ["subtuple", self._recipe(kind), items]
            )
        if kind is slice:
            return ["slice", *map(self._recipe, (value.start, value.stop, value.step))]
        if kind is weakref.ref:
            return ["weakref", self._recipe(value())]
        if builtin_base(kind) in (object, types.SimpleNamespace, *CONTAINERS) and kind is not Namespace:
            return self._made(value)
        if (read := self.observer.locate(value, or_fail=isinstance(value, type))) is not None:
            return ["read", read]
        self.observer.refuse(
            f"returns or stores a {qualified_name(kind)}, which cannot be rebuilt", "Return tensors and plain objects."
        )

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if id(tensor) not in self._recipes:
            recipe = ["tensor", len(self.tensors)]
            self._recipes[id(tensor)] = recipe, tensor
            self.tensors.append(tensor)
            for name in _users_attributes(tensor):
                self.effects.append(["setitem", ["vars", recipe], ["const", name], self._recipe(vars(tensor)[name])])
        return self._recipes[id(tensor)][0]

    def _made(self, value: Any) -> list[Any]:
        """New objects are all made empty before any is filled, so that they can refer to each other."""
        kind, base = type(value), builtin_base(type(value))
        if hasattr(kind, "__del__"):
            self.observer.refuse(f"makes a {kind.__name__}, which has a __del__", MOVE_OUT)
        arguments = {
            collections.deque: lambda: [(), value.maxlen],
            collections.defaultdict: lambda: [value.default_factory],
        }
        parts = [] if kind in (list, dict) else [kind, *arguments.get(base, list)()]
        made = [kind.__name__ if kind in (list, dict) else "object", *map(self._recipe, parts)]
        recipe = ["made", len(self.made)]
        self.made.append(made)
        self._recipes[id(value)] = recipe, value
        slots = [*slot_names(kind), "__dict__"]
        for name, item in ({"__dict__": value} if slot(value, "__dict__") is value else raw_state(value)).items():
            target = ["setslot", recipe] if name in slots else ["setitem", ["vars", recipe]]
            self.effects.append([*target, ["const", name], self._recipe(item)])
        if base in CONTAINERS and (items := contents(value)):
            self.effects.append(["extend" if kind is list else "fill", recipe, ["tuple", *map(self._recipe, items)]])
        return recipe
