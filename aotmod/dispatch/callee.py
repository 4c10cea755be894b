"""Keeps the variants of one layer or function, and limits how many are traced for it."""

import collections
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..plan import wording
from ..plan.errors import SCAN_REPAIR, Fallback
from ..plan.paths import Call
from ..plan.plans import Plan
from ..runtime import torch_api
from ..runtime.call.describe import definition
from ..runtime.call.inline_cache import CacheEntry
from ..runtime.call.variant import MISS, Generated, Variant
from ..runtime.native import loader

MAX_VARIANTS = 16  # traced for one layer or function and one signature; those built from example inputs are free
MAX_IN_ALL = 64  # over all signatures
MAX_UNROLLED = 3  # of those, for further lengths of a Python loop
MAX_BRANCHES = 32  # further variants, for calls that differ only in the values of their tensors
MAX_BRANCH_LINKS = 4096  # summed over those, since each branch through a whole model is slow to trace
RETRY_EVERY = 256  # eager calls between traces, once MAX_VARIANTS traces have failed


@dataclass
class Borrowers:
    """Holds the modules that the eager calls of one function run compiled. See eager_parent.py."""

    calls: int = 0
    modules: list[weakref.ref[Any]] = field(default_factory=list)
    sites: dict[int, Any] = field(default_factory=dict)  # by the id of a module


class Callee:
    def __init__(self) -> None:
        self.variants: list[Variant] = []  # in order of first use
        self.traced: list[Plan] = []
        self._signatures: collections.Counter[tuple[str, ...]] = collections.Counter()  # of the plans that were built
        self.branches: list[Plan] = []
        self._too_many_branches = False
        self.fallbacks: collections.Counter[Fallback] = collections.Counter()
        self.limit: Fallback | None = None
        self.checkpoints: weakref.WeakSet[object] = weakref.WeakSet()  # those that must recompute it eagerly
        self.borrowers: dict[tuple[int, ...], Borrowers] = {}  # by the ids of a function and its module arguments
        self._latest: Generated = lambda *_: MISS

    def call(self, fn: object, owner: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Run a variant that fits. Under a checkpoint that is the earliest, so that recomputation takes it too."""
        tried = None if torch_api.saved_tensor_hooks_active() else self._latest
        if tried and (result := tried(fn, owner, args, kwargs)) is not MISS:
            return result
        for variant in self.variants:
            if variant.call is tried or not self.may_try(variant):
                continue
            if (result := variant.call(fn, owner, args, kwargs)) is not MISS:
                if not variant.fallback:  # a fallback's guards also admit the branches that are compiled
                    self._latest = variant.call
                return result
        return MISS

    def may_try(self, variant: Variant) -> bool:
        """Past the branch limit, skip variants with value guards, unless a checkpoint may have to rerun one."""
        is_branch = self._too_many_branches and variant.chain and variant.chain.speculation
        return not is_branch or torch_api.saved_tensor_hooks_active()

    def hit(self) -> Generated:
        """Return the function that the hit path calls."""
        generated = self.call if self.variants[1:] else self.variants[0].call
        is_cacheable = any(variant.has_cache_entry for variant in self.variants)
        return loader.support.inline_cache(generated, self._populate) if is_cacheable else generated

    def _populate(self, *call: object) -> tuple[CacheEntry, Callable[..., object]] | None:
        fitting = [variant for variant in self.variants if variant.inputs(*call) is not MISS]
        if not fitting or (fitting[1:] and fitting[0].plan.guarded_links()):
            return None
        return (cache_entry, fitting[0].inputs) if (cache_entry := fitting[0].cache_entry()) else None

    def count(self, plan: Plan, call: Call, is_branch: bool = False) -> None:
        (self.branches if is_branch else self.traced).append(plan)
        if not (is_branch or plan.fallback):
            self._signatures[_signature(call)] += 1

    def past_limit(self, call: Call, failed_variants: list[Variant]) -> Fallback | None:
        """Return why there will be no further trace, if so. The call has failed a value guard of each variant given."""
        links = sum(len(plan.links) for plan in self.branches)
        if failed_variants and not self.limit and (len(self.branches) >= MAX_BRANCHES or links >= MAX_BRANCH_LINKS):
            [(place, _)] = collections.Counter(v.failed_at for v in failed_variants if v.failed_at).most_common(1)
            cause = f"has taken {len(self.branches) + 1} branches by the values of tensors, which is the limit"
            self.limit, self._too_many_branches = Fallback(cause, "Use torch.where or a mask there.", *place), True
        if self.limit:
            return self.limit
        built = [plan for plan in self.traced if not plan.fallback]
        failures = len(self.traced) - len(built)
        if failures >= MAX_VARIANTS and self.traced[-1].fallback and self.fallbacks.total() % RETRY_EVERY:
            return self.traced[-1].fallback
        loops = {plan.unrolled.length: plan.unrolled for plan in built if plan.unrolled}
        is_full = len(built) >= MAX_IN_ALL
        if is_full or self._signatures[_signature(call)] >= MAX_VARIANTS or len(loops) >= MAX_UNROLLED:
            changes = "; ".join(wording.changes(built[-1], built[:-1])[:2]) or "its inputs"
            if len(loops) >= MAX_UNROLLED:
                file, line, _ = loops.popitem()[1]
                self.limit = Fallback(f"loops over a length that keeps changing ({changes})", SCAN_REPAIR, file, line)
            else:
                most = MAX_IN_ALL if is_full else MAX_VARIANTS
                cause = f"has reached the limit of {most} variants, because this keeps changing: {changes}"
                repair = "Pass a changing number as a tensor, or pad to fewer shapes."
                self.limit = Fallback(cause, repair, *definition(call.fn))
        return self.limit


def _signature(call: Call) -> tuple[str, ...]:
    return *call.kwargs, *(type(value).__qualname__ for value in (*call.args, *call.kwargs.values()))
