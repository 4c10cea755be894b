"""Tells the inline cache, runtime/native/inline_cache.h, which plans it may run without Python, and how.

That cache knows nothing of guards. It compares a call with one that the generated guards have admitted: the thread's
state, the cached references, the type and layout of each tensor, and the identity of every other argument. So it serves
the plans whose guards look at nothing else, and which only run kernels and return their outputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...plan.constants import decode
from ...plan.paths import ARGS, KWARGS, ROOTS, Read
from ...plan.plans import Plan
from ...plan.recipes import Construct, Leaf, Recipe
from .. import torch_api
from ..chain.chain import Chain
from ..native import loader
from ..run.graphs import Kernels
from ..run.randomness import States
from .guard_cache import Gather


class CacheEntry(NamedTuple):
    """inline_cache.h reads these fields by position."""

    guard_cache: object  # the native `get` of the variant's guard cache
    kernels: Kernels
    is_single: bool  # the result is the sole output, not the tuple of all
    watched: list[tuple[dict[str, Any], str]]  # dict entries that must keep their values
    getters: list[tuple[int, bool]]  # the place of each among the references, and what it must return
    random_state: Callable[[], States] | None  # if the kernels draw
    recover: Callable[..., object]  # (error, that state, *call) -> the call's result, or `miss`
    miss: object


def entry_for(plan: Plan, chain: Chain, namespace: dict[str, Any], gather: Gather) -> CacheEntry | None:
    """Return what the inline cache needs in order to run a plan, or None if it may not run it."""
    outputs: list[Recipe] = [Leaf("out", index) for index in range(chain.output_count)]
    is_single, guard_cache = [plan.result] == outputs, namespace["cached_references"]
    if not (is_single or plan.result == Construct("tuple", outputs)):
        return None
    has_writes = plan.effects or plan.made or plan.mutated or plan.copied
    if has_writes or not (loader.is_native(guard_cache) and chain.is_native):
        return None
    if plan.state["autocast"] or plan.state["default device"] or not all(map(gather.stable.issuperset, plan.distinct)):
        return None
    if any(isinstance(read, int) and plan.reads[read].guard not in ("kind", "const") for read in plan.scalars):
        return None  # an array or a generator is among the inputs
    getters = []
    for index, read in enumerate(plan.reads):
        if read.accessor == "call" and read.parent in gather.stable and type(read.expect) is bool:
            getters.append((gather.exported.index(read.parent), decode(read.expect)))
        elif index not in gather.stable and read.accessor not in ROOTS and not _is_compared(read):
            return None
    watched, random_state = [(namespace, "kernels"), *torch_api.FLAGS], chain.random_state if chain.is_random else None
    recover, miss = namespace["recover"], namespace["MISS"]
    return CacheEntry(guard_cache, chain.run, is_single, watched, getters, random_state, recover, miss)


def _is_compared(read: Read) -> bool:
    is_value = read.guard == "kind" and read.expect in ("int", "float", "str")
    return read.parent in (ARGS, KWARGS) and (read.guard in ("const", "tensor") or is_value)
