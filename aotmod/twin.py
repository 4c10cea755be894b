"""Compiled functions, and twins: modules whose class is a generated subclass with a compiled ``forward``."""

from __future__ import annotations

import abc
import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .dispatch import Site, site_for
from .options import Options
from .plan.paths import cell
from .runtime import torch_api
from .runtime.variant import MISS

_classes: weakref.WeakValueDictionary[tuple[Any, ...], type] = weakref.WeakValueDictionary()
_originals: dict[int, weakref.ref[nn.Module]] = {}  # by the id of a twin


def site_of(compiled: Any) -> Site | None:
    holder = type(compiled) if isinstance(compiled, nn.Module) else compiled
    return getattr(holder, "__aotmod_site__", None)


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get("__aotmod_base__", type(module))


def _name(target: Any, suffix: str = "") -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}{suffix}"


def compile_function(function: Callable[..., Any], options: Options, site: Site | None = None) -> Any:
    """If the first argument is a module, as for a decorated ``forward``, each module holds its own references."""
    call = (site := site or site_for(_name(function), options)).call

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        if args and isinstance(args[0], nn.Module):
            return call(function, args[0], args[1:], kwargs)
        return call(function, None, args, kwargs)

    compiled.__aotmod_site__ = site  # type: ignore[attr-defined]
    compiled.__aotmod_compiled__ = compiled  # type: ignore[attr-defined]
    return compiled


def uncompiled(function: Any) -> Any:
    """``functools.wraps`` copies attributes, so a decorator around a compiled function has them too."""
    return function.__wrapped__ if getattr(function, "__aotmod_compiled__", None) is function else function


def _leads_to_compiled(function: Any, depth: int = 4) -> bool:
    if hasattr(function, "__aotmod_site__"):
        return True
    inner = [getattr(function, name, None) for name in ("__wrapped__", "__func__", "func")]
    inner += [cell(item) for item in getattr(function, "__closure__", None) or ()]
    return depth > 0 and any(callable(item) and not isinstance(item, nn.Module) and _leads_to_compiled(item, depth - 1) for item in inner)


class _Forward:
    """``twin.forward``. On the class it stays the original function, which libraries inspect and compare."""

    def __init__(self, base: Any, site: Site) -> None:
        self.base, self.site = base, site
        self._compiled: Any = None

    def __get__(self, twin: Any, cls: Any = None) -> Any:
        if twin is None:
            return self.base.forward
        own = twin.__dict__.get("forward")
        if is_dynamo_compiling():
            return own or types.MethodType(self.base.forward, twin)
        if own is not None:  # one that wraps the compiled forward, as an offloading hook does, stays Python
            return own if _leads_to_compiled(own) else _compile_own(own, twin, self.site)
        function = uncompiled(self.base.forward)
        if self._compiled is None or self._compiled.__wrapped__ is not function:
            self._compiled = compile_function(function, self.site.options, self.site)
        return types.MethodType(self._compiled, twin)

    def __set__(self, twin: Any, function: Any) -> None:
        twin.__dict__["forward"] = function

    def __delete__(self, twin: Any) -> None:
        if twin.__dict__.pop("forward", None) is None:
            raise AttributeError("forward")


def _compile_own(own: Any, twin: nn.Module, site: Site) -> Any:
    """Compile a ``forward`` that was set on the instance."""

    @functools.wraps(own)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return site.call(own, None, args, kwargs)

    compiled.__aotmod_site__ = site  # type: ignore[attr-defined]
    return compiled


class _Quiet:
    def __init_subclass__(cls) -> None:
        """Keeps the generated subclass from the original's ``__init_subclass__``, which may wrap or register it."""


def _twin_class(base: Any, options: Options) -> type:
    key = (id(base), *options.key())
    if cls := _classes.get(key):
        return cls
    site = site_for(_name(base, ".forward"), options)
    calls, module_call = site.calls, nn.Module.__call__
    hooks_0, hooks_1, hooks_2, hooks_3 = torch_api.GLOBAL_HOOKS

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            state = self.__dict__
            if not (
                state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
                or state["_backward_pre_hooks"] or hooks_0 or hooks_1 or hooks_2 or hooks_3 or "forward" in state
            ):  # fmt: skip
                hit = calls.get(id(self))
                if hit and (result := hit(base.forward, self, args, kwargs)) is not MISS:
                    return result
        return super(cls, self).__call__(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        make, arguments, *rest = super(cls, self).__reduce_ex__(max(protocol, 2))
        return (_restore, (base, dict(vars(options))), *rest) if arguments[:1] in ((base,), (cls,)) else (make, arguments, *rest)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if hasattr(base, "__deepcopy__"):
            return convert(base.__deepcopy__(self, memo), options)
        replica = memo[id(self)] = _restore(base, vars(options))
        replica.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return replica

    def set_class(self: Any, new: type) -> None:
        """Parametrizations, lazy modules and sharding change a module's class. A twin stays one, and a pair."""
        if original := _originals.get(id(self), lambda: None)():
            original.__class__ = new
        _set_class(self, _twin_class(vars(new).get("__aotmod_base__", new), options))

    namespace = {
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
        **{"__aotmod_base__": base, "__aotmod_site__": site, "forward": _Forward(base, site)},
        **{"__reduce_ex__": __reduce_ex__, "__deepcopy__": __deepcopy__, "__class__": property(lambda _: base, set_class)},
    }
    if base.__call__ is module_call:
        namespace["__call__"] = __call__
    meta = type(base)
    cls = (abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type).__new__(meta, base.__name__, (_Quiet, base), namespace)
    _classes[key] = cls
    return cls


_set_class = object.__dict__["__class__"].__set__


def _restore(base: type, options: dict[str, Any]) -> Any:
    """Pickles name this function and pass these arguments, so neither may change."""
    return convert(object.__new__(base), Options(**options))


def convert(module: Any, options: Options) -> Any:
    """Compile a module in place."""
    _set_class(module, _twin_class(original_class(module), options))
    type(module).__aotmod_site__.layers[id(module)] = module
    return module


def revert(module: Any) -> None:
    """Make a module eager in place, even if its class has a decorated ``forward``."""
    _set_class(module, original_class(module))
    if (forward := uncompiled(type(module).forward)) is not type(module).forward:
        vars(module).setdefault("forward", types.MethodType(forward, module))


def share_state(module: nn.Module) -> Any:
    """An eager module of the same class, with the very same ``__dict__``."""
    other: Any = object.__new__(original_class(module))
    object.__setattr__(other, "__dict__", module.__dict__)
    return other


def make_twin(module: nn.Module, options: Options) -> Any:
    twin = convert(share_state(module), options)
    _originals[id(twin)] = weakref.ref(module)
    weakref.finalize(twin, _originals.pop, id(twin), None).atexit = False
    return twin
