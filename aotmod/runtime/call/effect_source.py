"""Generates the Python that replays a plan's writes and rebuilds its result."""

import collections
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ...plan.paths import ACCESSORS, builtin_base
from ...plan.recipes import Construct, Effect, Recipe
from .. import torch_api
from ..run.layout import share, view_of
from ..source import as_tuple, identifier
from . import output, wrapper_versions
from .guard_source import GuardWriter


def make(cls: type, *args: object) -> object:
    """Create an empty instance, without running any of the class's own code."""
    base = builtin_base(cls)
    instance = base.__new__(cls)
    if args:
        base.__init__(instance, *args)
    return instance


def fill(container: object, items: tuple[object, ...]) -> None:
    """Replace a container's contents. This is the inverse of ``paths.contents``."""
    base = builtin_base(type(container))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2]):
            base.__setitem__(container, key, value)
    else:
        (base.update if isinstance(container, set) else base.extend)(container, items)


def make_function(outer: Any, places: tuple[int, ...], cells: tuple[types.CellType, ...]) -> types.FunctionType:
    """Create a function that ``outer`` defines. ``places`` lead to its code, through each code object's constants."""
    code = functools.reduce(lambda code, place: code.co_consts[place], places, outer.__code__)
    return types.FunctionType(code, outer.__globals__, closure=cells)


def hook_id() -> int:
    return torch.utils.hooks.RemovableHandle(collections.OrderedDict()).id


HELPERS: dict[str, Any] = {helper.__name__: helper for helper in (make, fill, view_of, share, builtin_base)}
HELPERS |= {"make_function": make_function, "hook_id": hook_id, "set_on_class": type.__setattr__}
HELPERS |= {"make_cell": types.CellType, "make_method": types.MethodType, "make_partial": functools.partial}
HELPERS |= {
    "weak": weakref.ref,
    "read_only": types.MappingProxyType,
    "say": output.say,
    "text": output.text,
    "with_freed_graph": torch_api.with_freed_graph,
}
HELPERS |= {"make_wrapper": torch_api.make_wrapper, "bump": wrapper_versions.bump, "watch": wrapper_versions.watch}
HELPERS |= {"mark_as_view": wrapper_versions.mark_as_view}

# {0} is the object written to. The rest are the effect's values.
_EFFECTS = {
    "setitem": "{0}[{1}] = {2}",
    "delitem": "del {0}[{1}]",
    "setslot": "object.__setattr__({0}, {1}, {2})",
    "delslot": "object.__delattr__({0}, {1})",
    "setclass": "set_on_class({0}, {1}, {2})",
    "fill": "fill({0}, {1})",
    "say": "say({0}, {1}, {2}, {3}, {4})",
    "copy": "{0}.copy_({1})",
    "bump": "bump({0})",
    "watch": "watch({0}, {1})",
    "mark_as_view": "mark_as_view({0}, {1})",
}
# {0}, {1} and so on are the source of each of the recipe's parts, and {all} is all of them.
_CONSTRUCTS = {
    **{accessor: ACCESSORS[accessor].source for accessor in ("vars", "state")},
    "size": "torch.Size({0})",
    "subtuple": "builtin_base({0}).__new__({0}, {1})",
    "weakref": "weak({0})",
    "proxy": "read_only({0})",
    "slice": "slice({all})",
    "text": "text({all})",
    "detach": "{0}.detach()",
    "spent": "with_freed_graph({0})",
    "view": "view_of({all})",
    "share": "share({all})",
    "list": "[]",
    "dict": "{{}}",
    "object": "make({all})",
    "wrapper": "make_wrapper({0}, {1}, {2}, {3}, dtype={4}, device={5})",
    "cell": "make_cell()",
    "function": "make_function({all})",
    "method": "make_method({all})",
    "partial": "make_partial({0}, *{1}, **dict({2}))",
    "hook id": "hook_id()",
}


def _source(writer: GuardWriter, recipe: Recipe) -> str:
    if isinstance(recipe, Construct):
        parts = [_source(writer, part) for part in recipe.parts]
        if recipe.kind == "tuple":
            return as_tuple(parts)
        return _CONSTRUCTS[recipe.kind].format(*parts, all=", ".join(parts))
    if recipe.kind == "const":
        return writer.constant(recipe.value)
    if recipe.kind == "read":
        return writer.names[recipe.value]
    return f"({recipe.value})" if recipe.kind == "expr" else f"{recipe.kind}{recipe.value}"


def _statement(writer: GuardWriter, effect: Effect) -> str:
    target, *values = (_source(writer, recipe) for recipe in (effect.target, *effect.values))
    if effect.action in _EFFECTS:
        return _EFFECTS[effect.action].format(target, *values)
    return f"{target}.{identifier(effect.action)}({', '.join(values)})"


def effect_lines(writer: GuardWriter) -> Iterator[str]:
    """Yield the end of a generated call. The copies into inputs come first, since views are made of their results."""
    plan = writer.plan
    yield from (_statement(writer, effect) for effect in plan.effects if effect.action == "copy")
    yield from (f"made{index} = {_source(writer, recipe)}" for index, recipe in enumerate(plan.made))
    yield from (_statement(writer, effect) for effect in plan.effects if effect.action != "copy")
    yield f"return {_source(writer, plan.result)}"
