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

from .dispatch import eager_parent
from .dispatch.site import Site, name_of, site_for
from .options import Options
from .plan.paths import Call, cell, is_python_class, lookup, raw_state, slot_names
from .runtime import torch_api
from .runtime.call.variant import MISS
from .runtime.native import loader
from .store import migration
from .store.archive import FORMAT_VERSION

_classes: weakref.WeakValueDictionary[tuple[object, ...], type] = weakref.WeakValueDictionary()
_functions: weakref.WeakKeyDictionary[object, Site] = weakref.WeakKeyDictionary()
_originals: dict[int, weakref.ref[nn.Module]] = {}  # by the id of a twin


def site_of(compiled: object) -> Site | None:
    if isinstance(compiled, nn.Module):
        return getattr(type(compiled), "__aotmod_site__", None)
    function = type(compiled).__call__ if issubclass(type(compiled), _Proxy) else compiled
    return _functions.get(function) if type(function) is types.FunctionType else None


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("__aotmod_base__", type(module))


def compile_function(function: Callable[..., Any], options: Options, site: Site | None = None) -> Any:
    """If the first argument is a module, as for a decorated ``forward``, each module holds its own references."""
    call = (site := site or site_for(name_of(function), options)).call

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        if args and isinstance(args[0], nn.Module):
            return call(function, args[0], args[1:], kwargs)
        return call(function, None, args, kwargs)

    _functions[compiled] = site
    return compiled


class _Proxy:
    """Stands for a compiled callable object, which gets every use but a call."""

    __wrapped__: Any

    def __getattribute__(self, name: str) -> Any:
        own = type(self)
        return getattr(own if name in ("__call__", "__wrapped__") else own.__wrapped__, name)


_FORWARDED = "setattr delattr dir repr str bool len iter contains getitem setitem delitem enter exit".split()


def compile_callable(target: Any, options: Options) -> Any:
    """Compile a function, or an object such as a pipeline, which keeps its attributes and methods."""
    compiled, cls = compile_function(target, options), type(target)
    if not is_python_class(cls) or hasattr(cls, "__get__"):
        return compiled
    methods = {name: getattr(target, name) for name in map("__{}__".format, _FORWARDED) if hasattr(cls, name)}
    methods |= {"__call__": compiled, "__wrapped__": target}
    return type(cls.__name__, (_Proxy,), {name: staticmethod(method) for name, method in methods.items()})()


def uncompiled(function: Any) -> Any:
    return function.__wrapped__ if not isinstance(function, nn.Module) and site_of(function) else function


def _leads_to_compiled(function: object, depth: int = 4) -> bool:
    if site_of(function):
        return True
    inner = [getattr(function, name, None) for name in ("__wrapped__", "__func__", "func")]
    inner += [cell(item) for item in getattr(function, "__closure__", None) or ()]
    return depth > 0 and any(
        callable(item) and not isinstance(item, nn.Module) and _leads_to_compiled(item, depth - 1) for item in inner
    )


class _Method:
    """Runs a public method of a twin eagerly, with the children that it calls compiled."""

    def __init__(self, base: type[nn.Module], name: str, site: Site) -> None:
        self.base, self.name, self.site = base, name, site
        self.replaced: list[object] = []
        self._wrapper: Any = None

    def __get__(self, twin: nn.Module | None, cls: type | None = None) -> object:
        function = lookup(self.base, self.name)
        if twin is None or type(function) is not types.FunctionType or is_dynamo_compiling():
            return function.__get__(twin, self.base) if hasattr(function, "__get__") else function
        if self._wrapper is None or self._wrapper.__wrapped__ is not function:

            @functools.wraps(function)
            def method(module: nn.Module, /, *args: object, **kwargs: object) -> object:
                if eager_parent.is_inside(module):  # as for each token of `generate`
                    return function(module, *args, **kwargs)
                return eager_parent.run_inside(Call(function, module, args, kwargs), self.site, warned=False)

            self._wrapper = method
        return types.MethodType(self._wrapper, twin)


class _Forward(_Method):
    """Gives a twin its compiled ``forward``. The class keeps the original, which libraries inspect and compare."""

    def __get__(self, twin: nn.Module | None, cls: type | None = None) -> Callable[..., object]:
        if twin is None:
            return self.base.forward
        if is_dynamo_compiling():
            return twin.__dict__.get("forward") or functools.partial(self.base.forward, twin)
        if own := own_forward(twin):  # one that wraps the compiled forward, as an offloading hook does, stays Python
            return own if _leads_to_compiled(own) else _compile_own(own, self.site)
        function = uncompiled(self.base.forward)
        if self._wrapper is None or self._wrapper.__wrapped__ is not function:
            self._wrapper = compile_function(function, self.site.options, self.site)
        return types.MethodType(self._wrapper, twin)

    def __set__(self, twin: nn.Module, function: object) -> None:
        twin.__dict__["forward"] = function

    def __delete__(self, twin: nn.Module) -> None:
        if twin.__dict__.pop("forward", None) is None:
            raise AttributeError("forward")


def _own_methods(cls: type) -> list[str]:
    names = (name for base in cls.__mro__ for name in vars(base) if name[0] != "_" and not hasattr(nn.Module, name))
    functions = ((name, lookup(cls, name)) for name in names)
    return [name for name, f in functions if type(f) is types.FunctionType and f.__module__ != nn.ModuleList.__module__]


def own_forward(module: nn.Module) -> Callable[..., object] | None:
    """Return ``forward`` if it is called without the module: one set on the instance, a static method or the like."""
    if "forward" in module.__dict__:
        return module.__dict__["forward"]
    cls = original_class(module)
    stored = lookup(cls, "forward")
    if type(stored) is types.FunctionType:
        return None
    return stored.__get__(module, cls) if hasattr(stored, "__get__") else stored


def _compile_own(own: Callable[..., object], site: Site) -> Callable[..., object]:
    @functools.wraps(own)
    def compiled(*args: object, **kwargs: object) -> object:
        return site.call(own, None, args, kwargs)

    _functions[compiled] = site
    return compiled


class _Quiet:
    def __init_subclass__(cls) -> None:
        """Hide the generated subclass from the original's ``__init_subclass__``, which may wrap or register it."""


# A call must go through `Module.__call__` if any of these is set: hooks, or methods that the instance overrides.
_OWN_DETOURS = (*torch_api.OWN_HOOK_NAMES, "forward", torch_api.PLAIN_CALL)
_DETOURS = (*torch_api.GLOBAL_HOOKS, *_OWN_DETOURS)


def _twin_class(base: Any, options: Options) -> type:
    key = (id(base), *options.key())
    cls: Any = _classes.get(key)
    if cls:
        return cls
    site, uses_extension = site_for(name_of(base, ".forward"), options), options.makes_kernels

    def __call__(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        """Skip ``Module.__call__`` on a hit with no hook to run. runtime/native/twin.h does the same."""
        if is_dynamo_compiling() or type(self) is not cls or cls.__call__ is not __call__:
            return slowly(self, *args, **kwargs)
        if loader.support and uses_extension:
            loader.support.take_over_call(cls, slowly, base, site.calls, _DETOURS, torch_api.CALL_METHODS, MISS)
            return self(*args, **kwargs)
        hit = site.calls.get(id(self))
        has_detour = any(torch_api.GLOBAL_HOOKS) or any(map(self.__dict__.get, _OWN_DETOURS))
        if hit and not has_detour and torch_api.calls_plainly(base):
            if (result := hit(base.forward, self, args, kwargs)) is not MISS:
                return result
        return slowly(self, *args, **kwargs)

    def slowly(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        original = None if is_dynamo_compiling() else _original(self)
        if original is not None and original_class(original) is not base:
            set_class(self, original_class(original))
            return self(*args, **kwargs)
        return super(cls, self).__call__(*args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[object, ...]:
        make, arguments, *rest = share_state(self).__reduce_ex__(max(protocol, 2))
        return _restore, (_new if arguments == (base,) else make, arguments, dict(vars(options)), FORMAT_VERSION), *rest

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if hasattr(base, "__deepcopy__"):
            memo[-id(self)] = eager = share_state(self)  # kept alive, since the memo goes by ids
            return convert(eager.__deepcopy__(memo), options)
        _, (make, arguments, *_), *rest = self.__reduce_ex__(4)
        replica = memo[id(self)] = convert(make(*copy.deepcopy(arguments, memo)), options)
        original = _original(self)
        borrowed = original is not None and memo.setdefault(id(original), replica) is replica  # for bound methods
        if rest and rest[0] is not None:
            replica.__setstate__(copy.deepcopy(rest[0], memo))
        if borrowed:
            del memo[id(original)]
        return replica

    def set_class(self: nn.Module, new: type) -> None:
        """Change the class of both the twin and its original, as parametrizations, lazy modules and sharding do."""
        new = vars(new).get("__aotmod_base__", new)
        if (original := _original(self)) is not None and original_class(original) is not new:
            original.__class__ = new
        _set_class(self, _twin_class(new, options))

    namespace = {
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
        **{name: _Method(base, name, site) for name in _own_methods(base)},
        "__aotmod_base__": base,
        "__aotmod_site__": site,
        "forward": _Forward(base, "forward", site),
        "__reduce_ex__": __reduce_ex__,
        "__deepcopy__": __deepcopy__,
        "__class__": property(lambda _: base, set_class),
    }
    if base.__call__ is torch_api.module_call:
        namespace["__call__"] = __call__
    meta, bases = _forwarding(base.__class__), (base,) if issubclass(base, _Quiet) else (_Quiet, base)
    cls = (abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type).__new__(meta, base.__name__, bases, namespace)
    _classes[key] = cls
    return cls


_set_class = object.__dict__["__class__"].__set__


def _original(twin: nn.Module) -> nn.Module | None:
    return _originals[id(twin)]() if id(twin) in _originals else None


@functools.cache
def _forwarding(meta: Any) -> Any:
    """Return a metaclass under which ``type(twin).count += 1`` changes the original class."""

    def owner(cls: type, name: str) -> type:
        return cls if name.startswith(("__", "_abc_")) else vars(cls).get("__aotmod_base__", cls)

    def __setattr__(cls: type, name: str, value: object) -> None:
        if isinstance(own := vars(cls).get(name), _Method):
            if value is not own:
                own.replaced.append(lookup(own.base, name))
            elif own.replaced:  # mock.patch puts back what it found in the twin's class
                value = own.replaced.pop()
            else:
                return
        meta.__setattr__(owner(cls, name), name, value)

    def __delattr__(cls: type, name: str) -> None:
        meta.__delattr__(owner(cls, name), name)

    return type(meta.__name__, (meta,), {"__setattr__": __setattr__, "__delattr__": __delattr__})


# Pickles name these two functions, so they keep their names, their module and their arguments.


def _new(cls: type) -> object:
    return object.__new__(cls)


def _restore(make: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any], version: int = 2) -> Any:
    return convert(make(*arguments), Options(**migration.options(options, version)))


def convert(module: Any, options: Options) -> Any:
    """Compile a module in place."""
    _set_class(module, _twin_class(original_class(module), options))
    type(module).__aotmod_site__.finder.layers[id(module)] = module
    return module


def restore(module: nn.Module) -> None:
    """Undo ``convert``."""
    if site := site_of(module):
        site.finder.layers.pop(id(module), None)
        _set_class(module, original_class(module))


def revert(module: nn.Module) -> None:
    """Make a module eager in place, even if its class has a decorated ``forward``."""
    restore(module)
    if (forward := uncompiled(type(module).forward)) is not type(module).forward:
        vars(module).setdefault("forward", types.MethodType(forward, module))


def share_state(module: nn.Module) -> Any:
    """Return an eager module of the same class, with the very same ``__dict__``."""
    other = object.__new__(original_class(module))
    object.__setattr__(other, "__dict__", module.__dict__)
    for name in slot_names(type(other)) and raw_state(module).keys() & slot_names(type(other)):
        object.__setattr__(other, name, getattr(module, name))
    return other


def make_twin(module: nn.Module, options: Options) -> nn.Module:
    twin = convert(share_state(module), options)
    _originals[id(twin)] = weakref.ref(module)
    weakref.finalize(twin, _originals.pop, id(twin), None).atexit = False
    return twin
