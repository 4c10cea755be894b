"""Sends each call to the variant whose guards hold, and deals with the calls for which there is none."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import repeats
from ..options import Options
from ..plan.errors import CompileError, EagerFallbackWarning, Fallback, warn_once, warned
from ..plan.paths import Call
from ..plan.plans import Plan
from ..runtime import torch_api
from ..runtime.call.variant import MISS, Generated, Variant
from . import catalog, eager_parent, extensions, fallbacks, process, worker
from .callee import Callee
from .finder import Finder, Found, raise_eagers_error

LOCK_WAIT = 0.1  # seconds, after which a call that may not build runs eagerly

_sites: dict[tuple[object, ...], Site] = {}
_bypassed = contextvars.ContextVar("bypassed", default=False)


def site_for(name: str, options: Options) -> Site:
    return _sites.setdefault((name, *options.key()), Site(name, options))


def name_of(target: Any, suffix: str = "") -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}{suffix}"


def reset() -> None:
    for site in _sites.values():
        site.clear()


def _reattach() -> None:
    catalog.bind_all()
    for site in list(_sites.values()):
        for variant in site.finder.variants:
            variant.reattach()
        site.calls.update({key: callee.hit() for key, callee in list(site.callees.items()) if callee.variants})


extensions.listeners.append(_reattach)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Run all compiled code in this thread eagerly, without counting the calls."""
    token = _bypassed.set(True)
    try:
        with torch.overrides.BaseTorchFunctionMode():  # it changes no result, but every guard on the state fails
            yield
    finally:
        _bypassed.reset(token)


def _disabled() -> bool:
    return os.environ.get("AOTMOD_DISABLE", "0") not in ("", "0")


def _stored_by_layers(module: Any) -> bool:
    """Tell whether it is a Sequential of like layers for which an old artifact has only the layers' plans."""
    is_plain = isinstance(module, torch.nn.Sequential) and module.__class__.forward is torch.nn.Sequential.forward
    kinds = {repeats.layer_kind(layer) for layer in module} if is_plain else ()
    return len(kinds) == 1 and len(module) > 1 and name_of(module[0].__class__, ".forward") in catalog.by_layers


class Site:
    """Serves all layers of one class, or all functions of one name, that are compiled with the same options."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.title = name.partition(":")[2].rpartition("<locals>.")[2]
        self.calls: dict[int, Generated] = {}  # by the id of a callee: what the hit path calls
        self.callees: dict[int, Callee] = {}
        self.finder = Finder(name, self.title, options, self._eagerly)
        self._worded: dict[Fallback, Fallback] = {}  # each as the user is told it
        self._child_sites: weakref.WeakKeyDictionary[type, Site] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self.calls.clear()
        self.callees, self._worded = {}, {}
        self.finder.clear()

    def call(self, fn: object, owner: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        hit = self.calls.get(id(fn if owner is None else owner))
        if hit and (result := hit(fn, owner, args, kwargs)) is not MISS:
            return result
        return self.miss(Call(fn, owner, args, kwargs))

    def miss(self, call: Call) -> object:
        if torch_api.problem:
            self._report(fallbacks.unsupported(torch_api.problem), call)
            return call.run_eagerly()
        if _bypassed.get() or torch_api.other_tracer_active() or torch_api.fx_tracing():
            return call.run_eagerly()  # so that another tracer sees the plain operators
        if _disabled():
            process.counts["eager_calls"] += 1
            return call.run_eagerly()
        if catalog.by_layers and _stored_by_layers(call.owner) and not eager_parent.is_inside(call.owner):
            return eager_parent.run_inside(call, self, warned=False)
        if (mode := process.mode()) != "build" or self.callee(call).checkpoints:
            return self._without_building(call, mode)
        for last_try in (False, True):  # another thread may change what was read, between the trace and the call
            # Past its limit a callee needs no trace, so it does not wait for another thread's.
            limit = self.callee(call).limit
            if not process.lock.acquire(blocking=limit is None):
                self._report(limit, call)
                break
            try:
                variant, fallback, error = self.find(call)
            finally:
                process.lock.release()
            if error is not None:
                return self._after_error(variant, call)
            if not fallback and (result := variant.call(*call)) is not MISS:
                return result
            if fallback or last_try:
                self._report(fallback or fallbacks.unsteady(call, variant.failed_at), call)
                break
        return call.run_eagerly() if torch_api.transform() else self._around_children(call)

    def _without_building(self, call: Call, mode: str) -> object:
        callee, found = self.callee(call), Found()
        if not callee.checkpoints and process.lock.acquire(timeout=-1 if mode == "raise" else LOCK_WAIT):
            try:
                found = self.find(call, may_trace=False, may_build=False)
                if not (found.variant or found.fallback) and mode == "raise":
                    plans = catalog.known_plans(self.name, self.options, call)
                    raise CompileError(fallbacks.why_none_fits(self.title, self.finder.variants, plans, call))
            finally:
                process.lock.release()
        if found.variant and not found.fallback and (result := found.variant.call(*call)) is not MISS:
            return result
        job = found.fallback or (worker.job_for(self, call) if mode == "background" else None)
        if isinstance(job, Fallback):
            self._report(job, call)
            return call.run_eagerly() if torch_api.transform() else self._around_children(call)
        if frame := torch_api.checkpoint_frame():
            callee.checkpoints.add(frame)
        process.counts["eager_calls"] += 1
        result = call.run_eagerly()
        if job:  # a call that raises is not worth a build
            worker.submit(job)
        return result

    def receive(self, call: Call, plan: Plan | None, is_branch: bool) -> None:
        """Take the plan, if any, that the worker has traced for a call, and prepare its variant for the next call."""
        callee = self.callee(call)
        if plan:
            process.counts["traces"] += 1
            callee.count(plan, call, is_branch)
            self.finder.add(plan)
        if not callee.checkpoints:
            self.find(call, may_trace=False, may_build=callable(self.options.backend))

    def _around_children(self, call: Call) -> object:
        """Run a call eagerly, with the modules that it calls compiled."""
        return call.run_eagerly() if self.options.strict else eager_parent.run_inside(call, self, warned=True)

    def child_site(self, cls: type) -> Site:
        if (site := self._child_sites.get(cls)) is None:
            options = dataclasses.replace(self.options, strict=False)
            site = self._child_sites[cls] = site_for(name_of(cls, ".forward"), options)
        return site

    def prepare(self, call: Call) -> Variant | None:
        """Build the variant for a call without running the call."""
        if _disabled() or torch_api.problem:
            return None
        with process.lock:
            variant, fallback, error = self.find(call, ahead=True)
        if error is not None:
            raise_eagers_error(call, error)
        if fallback:
            self._announce(fallback.for_user())
        return None if fallback else variant

    def callee(self, call: Call) -> Callee:
        key = call.callee
        if id(key) not in self.callees:
            self.callees[id(key)] = Callee()
            with contextlib.suppress(TypeError):  # if it takes no weak references, its entry stays
                weakref.finalize(key, self._forget, id(key)).atexit = False
        return self.callees[id(key)]

    def _forget(self, key: int) -> None:
        self.calls.pop(key, None)
        for variant in self.callees.pop(key, Callee()).variants:
            variant.gather.forget(key)

    def find(self, call: Call, ahead: bool = False, may_trace: bool = True, may_build: bool = True) -> Found:
        """Find a variant, and give it to the callee. Only without ``may_trace`` can the result be empty."""
        if transform := torch_api.transform():
            return Found(fallback=fallbacks.under_transform(transform))
        try:
            found = self.finder.find(self.callee(call), call, ahead, may_trace, may_build)
        except process.UnsupportedTorch as problem:
            return Found(fallback=fallbacks.unsupported(str(problem)))
        if found.variant and found.error is None:
            self._adopt(found.variant, call)
        return found

    def _adopt(self, variant: Variant, call: Call) -> None:
        self.finder.adopt(callee := self.callee(call), variant)
        self.calls[id(call.callee)] = callee.hit()

    def _after_error(self, variant: Variant, call: Call) -> object:
        """Run a call whose trace raised. If eager raises too, the user gets that exception alone, with no warning."""
        result = self._around_children(call)
        with process.lock:
            self.callee(call).count(variant.plan, call)
            self._adopt(variant, call)
        self._report(variant.fallback, call)
        return result

    def _eagerly(self, variant: Variant, error: Exception | None, *fields: Any) -> object:
        call = Call(*fields)
        if error is None:
            self._report(variant.fallback, call)
            return self._around_children(call)
        try:
            result = call.run_eagerly()
        except Exception as eager_error:
            raise eager_error from eager_error.__cause__
        self._report(fallbacks.backend_failed("failed in its kernels", error, call), call, error)
        return result

    def _report(self, fallback: Any, call: Call, error: Exception | None = None) -> None:
        if (worded := self._worded.get(fallback)) is None:
            worded = self._worded[fallback] = fallback.for_user()
        is_news = self.options.strict or fallback.key not in warned
        if is_news and (error is not None or not eager_parent.is_excused(call.owner)):
            self._announce(worded, error)
        process.counts["eager_calls"] += 1
        self.callee(call).fallbacks[worded] += 1

    def _announce(self, fallback: Fallback, error: Exception | None = None) -> None:
        message = fallback.message(self.title if fallback.line else "Every compiled call")
        if self.options.strict:
            raise CompileError(message) from error
        warn_once(message, EagerFallbackWarning, fallback.key)
