"""Finds the variant for a call that has missed: among those of its site, in the catalog, or by tracing."""

import copy
import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..options import Options
from ..plan import wording
from ..plan.collector import collector_paused
from ..plan.constants import digest
from ..plan.errors import Fallback, log
from ..plan.ir import Computation
from ..plan.paths import Call
from ..plan.plans import Plan
from ..runtime.call.thread_state import CURRENT_GPU, device_state, settle_device
from ..runtime.call.variant import MISS, Variant
from ..runtime.run.randomness import same_random_state
from . import catalog, fallbacks, process
from .callee import Callee

SIBLINGS = 8  # layers from each end of a stack, whose numbers a trace compares with its own


class Found(NamedTuple):
    variant: Any = None  # a Variant, if there is one for the call
    fallback: Fallback | None = None  # why the call must run eagerly: the variant's reason, or why there is no variant
    error: Exception | None = None  # what ended the variant's trace, if that may be the user's own mistake


class Finder:
    """Holds a site's variants. ``eagerly(variant, error, *call)`` runs a call that one admits but cannot serve."""

    def __init__(self, name: str, title: str, options: Options, eagerly: Callable[..., object]) -> None:
        self._name, self._title, self.options, self._eagerly = name, title, options, eagerly
        self.variants: list[Variant] = []
        self.layers: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._candidates: dict[tuple[int, int], Variant] = {}  # of known plans, with no build attached yet

    def clear(self) -> None:
        self.variants, self._candidates = [], {}

    def find(self, callee: Callee, call: Call, ahead: bool, may_trace: bool, may_build: bool) -> Found:
        """Find a variant among the existing plans, or else trace one. With ``ahead``, ignore the limits."""
        variant, failed_variants = self._known(callee, call)
        limit = None if variant or ahead else callee.past_limit(call, failed_variants)
        if limit and may_trace:
            return Found(fallback=limit)
        if variant := variant or self._from_catalog(call, failed_variants, may_build and not limit):
            return Found(variant, variant.fallback)
        if not may_trace:
            return Found(fallback=None if process.mode() == "raise" else limit)
        with process.progress(f"building {self._title}"):
            variant, error = self._trace(callee, call)
        if not ahead and error is None:
            callee.count(variant.plan, call, bool(failed_variants))
        return Found(variant, variant.fallback, error)

    def adopt(self, callee: Callee, variant: Variant) -> None:
        if variant not in self.variants:
            variant.earlier = [v.plan for v in callee.variants or self.variants[-8:]]
            if log.isEnabledFor(logging.INFO):
                changes = "; ".join(wording.changes(variant.plan, variant.earlier)[:3])
                log.info("%s has a new variant: %s", self._title, changes or "its first")
            self.variants.append(variant)
        if variant not in callee.variants:
            callee.variants.append(variant)

    def add(self, plan: Plan) -> None:
        """Register a plan that the background worker has traced."""
        if plan.fallback:
            self._give_up(variant := self._variant(plan), plan.fallback)
            self.variants.append(variant)
        else:
            catalog.add_plan(self._name, self.options, plan)

    def _variant(self, plan: Plan) -> Variant:
        return Variant(plan, self._title, uses_extension=self.options.makes_kernels)

    def _known(self, callee: Callee, call: Call) -> tuple[Variant | None, list[Variant]]:
        """Return the variant that fits, or else those that the call fails only by a guard on a value."""
        known = dict.fromkeys((*callee.variants, *reversed(self.variants)))
        variant = next((v for v in known if callee.may_try(v) and v.fits(call)), None)
        return variant, [v for v in known if v.failed_at and variant is None and v.inputs(*call) is not MISS]

    @collector_paused()
    def _from_catalog(self, call: Call, failed_variants: list[Variant], may_build: bool) -> Variant | None:
        """Make a variant of a known plan. It gets another for a new thread count, or sizes that its build refuses."""
        for plan in catalog.known_plans(self._name, self.options, call):
            may_fit = not plan.salt and plan.state["grad mode"] == torch.is_grad_enabled()
            if may_fit and all(plan is not v.plan for v in failed_variants):
                settle_device(plan)
                key = id(plan), torch.get_num_threads()
                variant = self._candidates[key] = self._candidates.get(key) or self._variant(plan)
                if (inputs := variant.probe(*call)) is not MISS and self._attach(variant, call, inputs, {}, may_build):
                    catalog.note_use(self._candidates.pop(key).plan)
                    if variant.fits(call):
                        return variant
                    self.variants.append(variant)
        return None

    def _attach(
        self, variant: Variant, call: Call, inputs: list[object], computations: dict[str, Computation], may_build: bool
    ) -> bool:
        try:
            chain = catalog.chain_for(variant.plan, inputs, self.options, self._title, computations, may_build)
        except process.UnsupportedTorch:
            raise
        except Exception as error:
            log.debug("a build failed", exc_info=True)
            cause = f"could not be built by {self.options.backend_name}"
            self._give_up(variant, fallbacks.backend_failed(cause, error, call))
            return True
        if chain:
            variant.attach(chain, functools.partial(self._eagerly, variant))
        return chain is not None

    def _give_up(self, variant: Variant, fallback: Fallback) -> None:
        variant.fallback = fallback
        variant.attach(None, functools.partial(self._eagerly, variant))

    @collector_paused()
    def _trace(self, callee: Callee, call: Call) -> tuple[Variant, Exception | None]:
        with process.importing_compiler():
            from ..compiler.trace import tracer
        owner = call.owner
        family, others = _family(owner), [layer for layer in self.layers.values() if layer is not owner]
        siblings = [layer for layer in (*others[:SIBLINGS], *others[-SIBLINGS:]) if _family(layer) == family]
        history = tracer.History(self.options.dynamic, siblings, process.failures)
        for plan in callee.traced:  # a plan from the worker may have no variant yet
            history.learn(plan, True)
        for variant in self.variants:
            if (own := variant in callee.variants) or variant.plan.family == family:
                history.learn(variant.plan, own)
        traced = tracer.trace(call, history, promote=owner is not None and len(self.layers) != 1)
        process.counts["traces"] += 1
        plan = traced.plan
        plan.family = family
        plan.state |= device_state(traced.computations.values())
        if CURRENT_GPU in plan.state and self.options.makes_kernels and not plan.fallback:
            from ..compiler.graph import uploads

            uploads.take_out_host_work(plan, traced.computations)
        for earlier in (known.plan for known in self.variants):  # a sibling's too, so that the others share this
            if earlier.fallback and earlier.fallback == plan.fallback:
                plan.ignore_numbers_unlike(earlier)
        variant = self._variant(plan)
        if plan.fallback or (inputs := variant.probe(*call)) is MISS:
            self._give_up(variant, plan.fallback or fallbacks.unsteady(call))
        else:
            self._attach(variant, call, inputs, traced.computations, may_build=True)
            catalog.keep_plan(self._name, self.options, plan)
        return variant, traced.error


def raise_eagers_error(call: Call, error: Exception) -> None:
    """Where ``forward`` must not run for real, run it on copies, to learn whether the mistake is the user's."""
    try:
        copies = Call(call.fn, *copy.deepcopy((call.owner, call.args, call.kwargs)))
    except Exception:
        raise error from None
    with same_random_state():
        copies.run_eagerly()


def _family(owner: torch.nn.Module | None) -> str:
    parameters = () if owner is None else owner.parameters()
    return digest([tuple(p.shape) for p in parameters if not torch.nn.parameter.is_lazy(p)])
