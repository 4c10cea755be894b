"""Sends each call to the variant whose guards hold, and deals with the calls for which there is none."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import logging
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from . import library
from .options import Options
from .plan.constants import digest
from .plan.errors import SCAN_REPAIR, CompileError, EagerFallbackWarning, Fallback
from .plan.model import Plan
from .runtime import loop, torch_api
from .runtime.describe import definition
from .runtime.variant import MISS, Call, Variant

MAX_VARIANTS = 16  # traced for one layer or function; those built from example inputs are free
MAX_UNROLLED = 3  # of those, for further lengths of a Python loop
RETRY_EVERY = 256  # eager calls, once that many traces have all failed

log = logging.getLogger("aotmod")
_sites: dict[tuple[Any, ...], Site] = {}
_bypassed = contextvars.ContextVar("bypassed", default=False)


def site_for(name: str, options: Options) -> Site:
    return _sites.setdefault((name, *options.key()), Site(name, options))


def reset() -> None:
    for site in _sites.values():
        site.clear()


def run_eagerly(fn: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return fn(*args, **kwargs) if owner is None else fn(owner, *args, **kwargs)


class _MissAlways(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """In this thread, run all compiled code eagerly, uncounted."""
    token = _bypassed.set(True)
    try:
        with _MissAlways():
            yield
    finally:
        _bypassed.reset(token)


def _disabled() -> bool:
    return os.environ.get("AOTMOD_DISABLE", "0") not in ("", "0")


class Caller:
    """What a site knows of one layer, or of one function."""

    def __init__(self) -> None:
        self.variants: list[Variant] = []  # in order of first use
        self.traced: list[Plan] = []
        self.fallbacks: collections.Counter[Fallback] = collections.Counter()
        self._latest: Call = lambda *_: MISS

    def call(self, fn: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A checkpoint's recomputation must take the variant that its forward took: the earliest that fits."""
        tried = None if torch_api.saved_tensor_hooks_active() else self._latest
        if tried and (result := tried(fn, owner, args, kwargs)) is not MISS:
            return result
        for variant in self.variants:
            if variant.call is not tried and (result := variant.call(fn, owner, args, kwargs)) is not MISS:
                self._latest = variant.call
                return result
        return MISS


class Site:
    """All layers of one class, or all functions of one name, compiled with the same options."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.title = name.partition(":")[2].rpartition("<locals>.")[2]
        self.calls: dict[int, Call] = {}  # by the id of a caller: what the hit path calls
        self.callers: dict[int, Caller] = {}
        self.variants: list[Variant] = []
        self.layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def clear(self) -> None:
        self.calls.clear()
        self.callers, self.variants = {}, []

    def call(self, fn: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hit = self.calls.get(id(fn if owner is None else owner))
        if hit and (result := hit(fn, owner, args, kwargs)) is not MISS:
            return result
        return self.miss(fn, owner, args, kwargs)

    def miss(self, *call: Any) -> Any:
        if _bypassed.get() or loop.tracer.get() or torch_api.other_tracer_active():
            return run_eagerly(*call)  # to become part of that graph
        if _disabled():
            library.counts["eager_calls"] += 1
            return run_eagerly(*call)
        with library.lock:  # FX's flag is global, and another thread's trace raises it too
            found, error = (None, None) if torch_api.fx_tracing() else self._find(call, ahead=False)
        if found is None:
            return run_eagerly(*call)
        if error is not None:
            return self._after_error(found, call)
        if isinstance(found, Variant):
            if (result := found.call(*call)) is not MISS:
                return result
            found = found.fallback or Fallback(
                "reads state that another thread is changing", "Guard that state with a lock.", *definition(call[0])
            )
        self._report(found, call)
        return run_eagerly(*call)

    def prepare(self, *call: Any) -> Variant | None:
        """Build for a call without making it."""
        if _disabled():
            return None
        with library.lock:
            found, error = self._find(call, ahead=True)
        if error is not None:
            library.compiler("tracer").raise_eagers_error(call, error)
        fallback = found if isinstance(found, Fallback) else found.fallback
        if fallback:
            self._announce(fallback)
        return None if fallback else found

    def caller(self, fn: Any, owner: Any) -> Caller:
        key = fn if owner is None else owner
        if id(key) not in self.callers:
            self.callers[id(key)] = Caller()
            try:
                weakref.finalize(key, self._forget, id(key)).atexit = False
            except TypeError:  # it takes no weak references, so its entry stays
                pass
        return self.callers[id(key)]

    def _forget(self, key: int) -> None:
        self.calls.pop(key, None)
        for variant in self.callers.pop(key, Caller()).variants:
            variant.forget(key)

    def _find(self, call: tuple[Any, ...], ahead: bool) -> tuple[Any, Exception | None]:
        """A variant or a fallback, and the error that ended its trace if that may be the user's own."""
        if transform := torch_api.transform():
            return Fallback(
                f"is called under {transform}",
                "It must see each operator. Use the original module there.",
                *_caller_place(),
            ), None
        caller = self.caller(*call[:2])
        try:
            if torch_api.problem:
                raise library.UnsupportedTorch(torch_api.problem)
            variant = next((v for v in (*caller.variants, *reversed(self.variants)) if v.fits(*call)), None)
            variant = variant or self._from_library(call)
            if variant is None:
                if not ahead and (fallback := self._past_limit(caller, call)):
                    return fallback, None
                variant, error = self._trace(caller, call, ahead)
                if error is not None:
                    return variant, error
        except library.UnsupportedTorch as error:
            cause = f"needs internals that torch {torch.__version__} does not have ({error})"
            return Fallback(cause, "Install a torch from 2.11 to 2.16, or a newer aotmod.", __file__, 0), None
        self._adopt(variant, call)
        return variant, None

    def _adopt(self, variant: Variant, call: tuple[Any, ...]) -> None:
        caller = self.caller(*call[:2])
        if variant not in self.variants:
            variant.changes = variant.plan.changes_since([v.plan for v in caller.variants or self.variants[-8:]])
            log.info("%s has a new variant: %s", self.title, "; ".join(variant.changes[:3]) or "its first")
            self.variants.append(variant)
        if variant not in caller.variants:
            caller.variants.append(variant)
        self.calls[id(call[0] if call[1] is None else call[1])] = caller.call if caller.variants[1:] else variant.call

    def _from_library(self, call: tuple[Any, ...]) -> Variant | None:
        # A plan is bound again for another thread count, or for sizes that its first build cannot take.
        bound = {id(v.plan): v for v in self.variants if v.threads == torch.get_num_threads()}
        for plan, entry in library.known_plans(self.name, self.options):
            if id(plan) in bound and bound[id(plan)].probe(*call) is MISS:
                continue
            if plan.state["grad mode"] == torch.is_grad_enabled():
                variant = Variant(plan, self.title)
                if variant.probe(*call) is not MISS and self._attach(variant, call):
                    if entry:
                        library.keep_plan(self.name, self.options, plan, entry)
                    return variant
        return None

    def _attach(self, variant: Variant, call: tuple[Any, ...], computation: Any = None) -> bool:
        plan = variant.plan
        symbols = variant.probe(*call)[: len(plan.build_symbols)]
        try:
            executable = library.executable_for(plan.build, symbols, self.options, self.title, computation)
        except library.UnsupportedTorch:
            raise
        except Exception as error:
            log.debug("a build failed", exc_info=True)
            summary = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
            fallback = Fallback(
                f"could not be built by {self.options.backend_name} ({summary})",
                'Try backend="aten".',
                *definition(call[0]),
            )
            variant.give_up(fallback, functools.partial(self._eagerly, variant))
            return True
        if executable:
            variant.attach(executable, functools.partial(self._eagerly, variant))
        return executable is not None

    def _trace(self, caller: Caller, call: tuple[Any, ...], ahead: bool) -> tuple[Variant, Exception | None]:
        tracer, owner = library.compiler("tracer"), call[1]
        family = digest([tuple(getattr(p, "shape", ())) for p in _plain_parameters(owner)])
        history = tracer.History(self.options.dynamic)
        for variant in self.variants:  # sizes of arguments carry over from siblings; a layer's own state does not
            plan, own = variant.plan, variant in caller.variants
            if own or plan.family == family:
                history.varying.update(plan.varying)
                history.seen = {
                    k: v for k, v in plan.seen.items() if own or k.startswith(("args", "kwargs"))
                } | history.seen
        traced = tracer.Traced(call, history, promote=owner is not None and len(self.layers) != 1)
        library.counts["traces"] += 1
        traced.plan.family = family
        for earlier in caller.traced:
            if earlier.fallback and earlier.fallback == traced.plan.fallback:
                traced.plan.ignore_numbers_unlike(earlier)
        variant = Variant(traced.plan, self.title)
        if not ahead and traced.error is None:
            caller.traced.append(traced.plan)
        if traced.computation is None:
            variant.give_up(traced.plan.fallback, functools.partial(self._eagerly, variant))
        elif variant.probe(*call) is MISS:
            variant.give_up(
                Fallback("reads state that changes by itself", "Pass it as an argument.", *definition(call[0])),
                functools.partial(self._eagerly, variant),
            )
        else:
            self._attach(variant, call, traced.computation)
            library.keep_plan(self.name, self.options, traced.plan)
        return variant, traced.error

    def _past_limit(self, caller: Caller, call: tuple[Any, ...]) -> Fallback | None:
        unrolled = list(
            {
                plan.unrolled[2]: plan.unrolled[:2] for plan in caller.traced if plan.unrolled and not plan.fallback
            }.values()
        )
        built, failed = ([plan for plan in caller.traced if bool(plan.fallback) is kind] for kind in (False, True))
        if len(failed) >= MAX_VARIANTS and caller.traced[-1].fallback and caller.fallbacks.total() % RETRY_EVERY:
            return caller.traced[-1].fallback
        if len(built) < MAX_VARIANTS and len(unrolled) < MAX_UNROLLED:
            return None
        changes = "; ".join(built[-1].changes_since(built[:-1])[:2]) or "its inputs"
        if len(unrolled) >= MAX_UNROLLED:
            return Fallback(f"loops over a length that keeps changing ({changes})", SCAN_REPAIR, *unrolled[-1])
        cause = f"has reached the limit of {MAX_VARIANTS} variants, because this keeps changing: {changes}"
        return Fallback(cause, "Pass a changing number as a tensor, or pad to fewer shapes.", *definition(call[0]))

    def _after_error(self, variant: Variant, call: tuple[Any, ...]) -> Any:
        """If eager raises too, the mistake is the user's, and they get eager's exception and no more."""
        result = run_eagerly(*call)
        with library.lock:
            self.caller(*call[:2]).traced.append(variant.plan)
            self._adopt(variant, call)
        self._report(variant.fallback, call)
        return result

    def _eagerly(self, variant: Variant, error: Exception | None, *call: Any) -> Any:
        if error is None:
            self._report(variant.fallback, call)
            return run_eagerly(*call)
        if variant.plan.mutated:  # the kernels may have updated some tensors, so running again is not safe
            if "index out of bounds" in str(error):
                raise IndexError(str(error)) from error
            raise error
        try:
            result = run_eagerly(*call)
        except Exception as eagers:
            raise eagers from eagers.__cause__
        cause = f"failed in its kernels ({type(error).__name__}: {str(error)[:200]})"
        self._report(Fallback(cause, 'Try backend="aten".', *definition(call[0])), call, error)
        return result

    def _report(self, fallback: Any, call: tuple[Any, ...], error: Exception | None = None) -> None:
        self._announce(fallback, error)
        library.counts["eager_calls"] += 1
        self.caller(*call[:2]).fallbacks[fallback] += 1

    def _announce(self, fallback: Fallback, error: Exception | None = None) -> None:
        message = _message(fallback, self.title if fallback.line else "Every compiled call")
        if self.options.strict:
            raise CompileError(message) from error
        library.warn_once(message, EagerFallbackWarning)


_message = functools.lru_cache(maxsize=256)(Fallback.message)


def _plain_parameters(owner: Any) -> list[Any]:
    return [p for p in owner.parameters() if not torch.nn.parameter.is_lazy(p)] if owner is not None else []


def _caller_place() -> tuple[str, int]:
    frame = library.users_frame()[0]
    return frame.f_code.co_filename, frame.f_lineno
