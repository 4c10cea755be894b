"""While a module or a function runs eagerly, sends the calls that it makes of other modules to compiled code.

Those keep their identity. For the length of the call each is lent a ``_compiled_call_impl``, the attribute through
which torch lets a compiler take over ``Module.__call__``. In any other thread, that runs the module eagerly.

Now and then a call is a *survey*, which lends to every module within reach. The calls in between leave out those
that could not be compiled or that a compiled module contains, since each loan costs time.
"""

from __future__ import annotations

import contextvars
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from torch import nn

from ..plan.paths import Call, lookup
from ..runtime import torch_api
from .callee import Borrowers, Callee
from .finder import Finder
from .reachable import modules_near

SURVEYS, SURVEY_EVERY = (1, 8, 64), 512  # in eager calls
MAX_RECORDS = 64  # of borrowers, for one callee


class _Site(Protocol):
    callees: dict[int, Callee]
    finder: Finder

    def call(self, fn: object, owner: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object: ...

    def callee(self, call: Call) -> Callee: ...

    def child_site(self, cls: type) -> _Site: ...


class _Scope(NamedTuple):
    sites: dict[int, _Site | None]  # by the id of a module; None if it is running eagerly
    warned: bool  # whether the user has been warned of the eager call
    called: set[int] | None  # during a survey, the ids of the borrowers that have been called
    again: Callable[[Callable[[], object]], object]  # runs a function in the same scope


_NO_SCOPE = _Scope({}, False, None, lambda function: function())
_scope = contextvars.ContextVar("children", default=_NO_SCOPE)
_loans: dict[tuple[int, str], int] = {}
_lock = threading.RLock()


def run_inside(call: Call, site: _Site, warned: bool) -> object:
    """Run a call eagerly, with the modules that it calls compiled."""
    key: tuple[int, ...] = (id(call.fn),)
    records = site.callee(call).borrowers
    for arg in (*call.args, *call.kwargs.values()):
        if issubclass(type(arg), nn.Module):
            key += (id(arg),)
    if (record := records.get(key)) is None:
        if len(records) >= MAX_RECORDS:
            records.clear()
        record = records[key] = Borrowers()
    number, sites, modules = record.calls, record.sites, [*map(weakref.ref.__call__, record.modules)]
    record.calls += 1
    is_due = number in SURVEYS or number % SURVEY_EVERY == 0
    if (is_due and not (number and torch_api.in_backward())) or id(None) in map(id, modules):
        return _survey(call, site, warned, record)
    return _run(sites, modules, warned, None, call.run_eagerly) if modules else call.run_eagerly()


def _run(sites: Any, modules: list[Any], warned: bool, called: set[int] | None, run: Callable[[], object]) -> object:
    around = _scope.get()

    def again(later: Callable[[], object]) -> object:
        return around.again(lambda: _run(sites, modules, warned, None, later))

    joined = around.sites | sites if around.sites else sites
    token = _scope.set(_Scope(joined, warned or around.warned, around.called if called is None else called, again))
    _lend(modules, torch_api.COMPILED_CALL, _call)
    try:
        return run()
    finally:
        _take_back(modules, torch_api.COMPILED_CALL)
        _scope.reset(token)


def _survey(call: Call, site: _Site, warned: bool, record: Borrowers) -> object:
    roots = [*(() if call.owner is None else call.owner._modules.values()), *modules_near(call)]
    sites, modules = _candidates(roots, call.owner, site)
    called = set[int]() if (outer := _scope.get().called) is None else outer
    try:
        return _run(sites, modules, warned, called, call.run_eagerly)
    finally:
        useful = {id(m): m for m in modules if (own := sites[id(m)]) and not _only_falls_back(own.callees.get(id(m)))}
        inner = {id(each) for module in useful.values() for each in module.modules() if each is not module}
        kept = [module for key, module in useful.items() if key in called or key in record.sites or key not in inner]
        record.sites = {id(call.owner): None} | {id(module): sites[id(module)] for module in kept}
        record.modules = list(map(weakref.ref, kept))


def _only_falls_back(callee: Callee | None) -> bool:
    return bool(callee and callee.fallbacks and all(variant.fallback for variant in callee.variants))


def is_inside(module: nn.Module) -> bool:
    return id(module) in _scope.get().sites


def is_excused(module: nn.Module | None) -> bool:
    """Tell whether it is compiled only because an ancestor runs eagerly, and the user has been warned of that."""
    scope = _scope.get()
    return scope.warned and scope.sites.get(id(module)) is not None


def _candidates(roots: list[Any], owner: object, site: _Site) -> tuple[dict[int, _Site | None], list[nn.Module]]:
    """Return those of the roots and their descendants that may gain by being compiled alone, with their sites."""
    sites: dict[int, _Site | None] = {id(owner): None}
    classes: dict[type, tuple[bool, bool]] = {}  # a model has many modules, but of few classes
    modules, seen = [], {id(None), id(owner)}
    for module in roots:
        if id(module) in seen:
            continue
        seen.add(id(module))
        if (cls := type(module)) not in classes:
            classes[cls] = _is_compiled_by_aotmod(cls), _has_python_forward(cls)
        is_ours, has_forward = classes[cls]
        if is_ours or "_modules" not in vars(module) or _is_compiled_by_torch(module):
            continue
        roots += module._modules.values()
        if has_forward and any(map(_gains, module.modules())):
            sites[id(module)] = own = site.child_site(cls)
            modules.append(module)
            if id(module) not in own.callees:
                own.finder.layers[id(module)] = module
    return sites, modules


def _gains(module: nn.Module) -> bool:
    """Tell whether compiling repays a loan. Of torch's own layers only a product does, not a norm or an activation."""
    if not module.__class__.__module__.startswith("torch.nn."):
        return True
    is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
    return not is_table and any(
        p is not None and (nn.parameter.is_lazy(p) or p.ndim > 1) for p in module._parameters.values()
    )


def _is_compiled_by_aotmod(cls: type[nn.Module]) -> bool:
    scope = getattr(lookup(cls, "forward"), "__globals__", {})  # a scripted class's `forward` raises if it is got
    return hasattr(cls, "__aotmod_site__") or scope.get("__name__") == "aotmod.twin"


def _is_compiled_by_torch(module: nn.Module) -> bool:
    return vars(module).get(torch_api.COMPILED_CALL) not in (None, _call) or torch_api.COMPILED_CHILD in module._modules


def _has_python_forward(cls: type) -> bool:
    forward = lookup(cls, "forward")
    return type(forward) is types.FunctionType and forward is not nn.Module.forward


def _lend(modules: Iterable[nn.Module], name: str, function: Callable[..., object]) -> None:
    with _lock:
        for module in modules:
            _loans[id(module), name] = _loans.get((id(module), name), 0) + 1
            vars(module).setdefault(name, function)


def _take_back(modules: Iterable[nn.Module], name: str) -> None:
    with _lock:
        for module in modules:
            if left := _loans.pop((id(module), name)) - 1:
                _loans[id(module), name] = left
            elif (found := vars(module).get(name)) is _call or getattr(found, "func", None) is _forward:
                del vars(module)[name]


def _call(*args: object, **kwargs: object) -> object:
    module = torch_api.module_being_called()
    state, plainly = vars(module), getattr(module, torch_api.PLAIN_CALL)
    if id(module) not in _scope.get().sites:  # in another thread, or a twin, which shares the borrower's attributes
        return plainly(*args, **kwargs)
    is_replaced = "forward" in state or getattr(plainly, "__func__", None) is not torch_api.plain_call
    if not (is_replaced or any(torch_api.GLOBAL_HOOKS) or any(map(state.get, torch_api.OWN_HOOK_NAMES))):
        return _forward(module, *args, **kwargs)
    _lend([module], "forward", functools.partial(_forward, module))  # `_call_impl` runs the hooks around it
    try:
        return plainly(*args, **kwargs)
    finally:
        _take_back([module], "forward")


def _forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    scope = _scope.get()
    site, forward = scope.sites.get(id(module)), type(module).forward
    if scope.called is not None:
        scope.called.add(id(module))
    if site and torch_api.around_recomputation(functools.partial(_kept_in, scope)):
        return site.call(forward, module, args, kwargs)
    return forward(module, *args, **kwargs)


def _kept_in(scope: _Scope, function: Callable[..., object]) -> Callable[..., object]:
    """Have ``torch.utils.checkpoint`` recompute with the kernels that its forward ran, after the eager call is over."""
    return function if getattr(function, "func", None) is _recompute else functools.partial(_recompute, scope, function)


def _recompute(scope: _Scope, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return scope.again(functools.partial(function, *args, **kwargs))
