"""Built-in functions that would tell a stand-in from the real thing, redefined to answer as they do in eager.

They go into the globals of the modules whose code uses them, until the trace ends. In any other thread they only
pass through.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ...plan.constants import MISSING
from ..torch_api import fakes as fakes_api
from ..torch_api import symbolic as symbolic_api
from .containers import StandIn
from .failure import MOVE_OUT
from .namespaces import is_namespace

if TYPE_CHECKING:
    from .observer import Observer


class Builtins:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.ids: dict[int, int] = {}  # the reads of objects whose id forward asked for, by that id
        self._installed: list[tuple[dict[str, Any], str]] = []
        self._patched: list[tuple[type, str, Any]] = []
        overrides: dict[Any, Any] = {isinstance: self._isinstance, len: self._len, id: self._id, print: self._print}
        overrides |= {
            getattr: functools.partial(self._attribute, getattr),
            hasattr: functools.partial(self._attribute, hasattr),
        }
        self._overrides = {real.__name__: self._when_watching(real, fake) for real, fake in overrides.items()}
        self._overrides["type"] = _type_override(self._when_watching(type, self._type))
        observer.reads.hidden.update(dict.fromkeys(map(id, self._overrides.values()), MISSING))

    def _when_watching(self, real: Any, override: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (override if self.observer.watching() else real)(*args, **kwargs)

    def install(self, frame: types.FrameType) -> None:
        for name in self._overrides.keys() & set(frame.f_code.co_names) - frame.f_globals.keys():
            frame.f_globals[name] = self._overrides[name]
            self._installed.append((frame.f_globals, name))

    def patch_types(self) -> None:
        """A symbolic size that is hashed or printed becomes a constant. A fake shows its tensor's own attributes."""
        for cls, plain in symbolic_api.SYMBOLIC.items():
            for name in ("__hash__", "__repr__", "__format__"):
                as_plain = functools.partial(_as_plain, plain, name)
                self._patch(cls, name, self._when_watching(getattr(cls, name), as_plain))
        rounded = lambda value, digits=None: round(int(value), digits) if (digits or 0) < 0 else value
        self._patch(
            torch.SymInt, "__round__", self._when_watching(torch.SymInt.__round__, rounded)
        )  # torch's ignores digits
        for cls in fakes_api.TRACED_TENSORS:
            self._patch(
                cls, "__getattr__", self._when_watching(object.__getattribute__, self.observer.tensors.attribute)
            )

        native_apply = vars(torch.autograd.Function)["apply"]
        if not isinstance(native_apply, classmethod):  # in later versions of torch it has no frame to be watched

            def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
                return native_apply.__get__(None, cls)(*args, **kwargs)

            self._patch(torch.autograd.Function, "apply", classmethod(apply))

    def _patch(self, cls: type, name: str, method: Any) -> None:
        self._patched.append((cls, name, vars(cls).get(name, MISSING)))
        self.observer.reads.hidden[id(method)] = self._patched[-1][2]
        setattr(cls, name, method)

    def remove(self) -> None:
        for scope, name in self._installed:
            scope.pop(name, None)
        for cls, name, original in self._patched:
            delattr(cls, name) if original is MISSING else setattr(cls, name, original)

    def is_replacement(self, value: Any) -> bool:
        return any(value is override for override in self._overrides.values())

    def _type(self, value: Any) -> type:
        cls = self.observer.real_type(value)
        if id(cls) in self.observer.reads.first:
            self.observer.see(self.observer.reads.first[id(cls)])
        return cls

    def _isinstance(self, value: Any, classes: Any) -> bool:
        if type(value) in symbolic_api.SYMBOLIC:
            return isinstance(symbolic_api.hint(value), classes) or isinstance(value, classes)
        if classes is fakes_api.FakeTensor:  # libraries ask this before they branch on a tensor's values
            return isinstance(value, fakes_api.TRACED_TENSORS)
        return isinstance(value, classes)

    def _len(self, value: Any) -> Any:
        """``len`` must return an int, which would fix a symbolic size."""
        if isinstance(value, StandIn):
            return value.length()
        return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)

    def _id(self, value: Any) -> int:
        read = self.observer.read_of(value)
        if read is None:
            return id(value)
        address = id(self.observer.reads.values[read])
        self.ids[address] = read
        return address

    def _print(self, *_: Any, **__: Any) -> None:
        self.observer.refuse("prints", MOVE_OUT)

    def _attribute(self, real: Callable[..., Any], value: Any, name: str, *default: Any) -> Any:
        observer = self.observer
        if isinstance(value, StandIn) and not hasattr(value.real, name):
            value = value.real
        elif is_namespace(value) and id(value) in observer.reads.first or isinstance(value, (type, types.ModuleType)):
            with observer.quiet():
                if (read := observer.locate(value, or_fail=False)) is not None and type(
                    value
                ) is not types.SimpleNamespace:
                    observer.see(observer.namespaces.attribute(read, name), raw=True)
        return real(value, name, *default)


def _as_plain(plain: type, method: str, value: Any, *args: Any) -> Any:
    return getattr(plain(value), method)(*args)


def _type_override(type_of: Callable[[Any], type]) -> type:
    """Something that can be used wherever ``type`` can, and whose one-argument call is ``type_of``."""

    class Meta(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return type_of(*args) if len(args) == 1 else type(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, type)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, type)

        def __getitem__(cls, item: Any) -> Any:
            return types.GenericAlias(type, item)

    return Meta("type", (type,), {"__module__": "builtins"})
