"""Checks the guards that do not depend on the arguments, and lets each instance skip them while nothing has changed.

``gather(fn, self)`` returns the *references*, which are the values that the rest of the call needs, or None if a guard
fails. The generated call first tries ``cached_references``, and then ``gather_again``.

The cache repeats the plan's reads natively and compares pointers. It knows nothing of guards: on any difference,
``gather`` decides. It owns no tensor and no module. runtime/native/ has it as guard_cache.h and llvm_guard_cache.py.
"""

import itertools
from collections.abc import Callable
from types import ModuleType

from ...plan.collector import collector_paused
from ...plan.constants import decode
from ...plan.paths import ACCESSORS, FN, SELF, Read, label
from ...plan.plans import Plan
from ...plan.recipes import Effect, Leaf
from ..native import loader
from ..native.llvm_guard_cache import Access, LlvmGuardCache
from ..source import as_tuple, function_source, or_miss, run_source
from .guard_source import GuardWriter
from .read_walker import LASTING, ReadWalker

# Compiling the source costs as much as WALKED_CALLS walks of the reads. Above WALKED_READS reads it would slow the
# start, and mostly for nothing, since the guard cache takes over.
WALKED_CALLS, WALKED_READS = 64, 2048

# In the order of `enum Kind` in runtime/native/guard_cache.h.
_KINDS = "fn self module type vars field lookup item index len keys cell declared code".split()

References = tuple[object, ...] | None


def stable_reads(plan: Plan) -> set[int]:
    """Return the reads that do not depend on the arguments, and that can be taken without running Python."""
    stable = {FN, SELF}
    for index, read in enumerate(plan.reads):
        if read.accessor in ACCESSORS and ACCESSORS[read.accessor].native and read.parent in stable:
            if read.accessor == "keys" and plan.reads[read.parent].expect != "dict":
                continue
            is_number = read.guard == "kind" and read.expect in ("int", "float")
            if is_number and plan.mutated and label(plan.reads, index) in plan.varying:  # such as a learning rate
                continue
            if read.guard != "same" or read.expect in stable:
                stable.add(index)
    return stable


def _kind(read: Read) -> str:
    if read.accessor == "field" and read.arg == "__code__":
        return "code"
    return ACCESSORS[read.accessor].native if read.accessor in ACCESSORS else read.accessor


def _invalidates(effect: Effect, stable: set[int]) -> bool:
    """Tell whether a write could change a cached read each time. None goes to a tensor's field, and a flag settles."""
    is_flag = effect.action == "setitem" and effect.values[1] in (Leaf("const", True), Leaf("const", None))
    is_flag |= effect.action == "setclass" and getattr(effect.values[1], "kind", "") == "const"
    if is_flag or (effect.action == "setslot" and effect.values[0] in (Leaf("const", "grad"), Leaf("const", "data"))):
        return False
    return isinstance(effect.target, Leaf) and effect.target.kind == "read" and effect.target.value in stable


class Gather:
    """Checks the ``stable`` reads. Those that the ``writer`` has named so far are ``exported``, as the references."""

    def __init__(self, writer: GuardWriter, title: str, stable: set[int]) -> None:
        self._writer, self._title = writer, title
        self.stable, self._order = stable, sorted(stable)
        self.exported = [index for index in self._order if index in writer.names and index > SELF]
        self._groups = list(filter(stable.issuperset, writer.plan.distinct))
        self._calls = itertools.count()
        self._passed: dict[int, object] = {}
        self.function: Callable[[object, object], References] = self._walk
        self.forget: Callable[[int], None] = lambda key: None  # takes the id of a layer
        writer.namespace.update(cached_references=self._walk, gather_again=lambda fn, owner: None)
        if len(stable) <= WALKED_READS:
            self._compile()

    def source(self) -> str:
        writer = self._writer
        guards = [*writer.reads(self._order, "return None"), *writer.distinct(self._groups, "return None")]
        references = as_tuple(writer.names[index] for index in self.exported)
        return function_source("gather(fn, self)", [*or_miss(guards, "return None"), f"return {references}"])

    @collector_paused()
    def cache(self, extension: ModuleType | None) -> None:
        """Put a new cache in front of ``gather``, unless the plan's own writes would keep it from ever hitting."""
        plan, gather, order = self._writer.plan, self.function, self._order
        if loader.IS_FREE_THREADED or any(_invalidates(effect, self.stable) for effect in plan.effects):
            return
        position = {index: i for i, index in enumerate(order)}
        reads, places = [plan.reads[index] for index in order], [position[index] for index in self.exported]
        accesses = [(_kind(r), position.get(r.parent, 0), decode(r.arg), r.guard in LASTING) for r in reads]
        if extension:
            numbered = [(_KINDS.index(kind), parent, arg, owned) for kind, parent, arg, owned in accesses]
            get, refresh, self.forget = extension.guard_cache(numbered, places)
        else:
            values = lambda *roots: [*map(ReadWalker(plan.reads, roots).__getitem__, order)]
            cache = LlvmGuardCache(list(map(Access._make, accesses)), places, values)
            get, refresh, self.forget = cache.get, cache.refresh, cache.forget
        self._writer.namespace.update(cached_references=get, gather_again=lambda fn, owner: refresh(fn, owner, gather))

    def _compile(self) -> None:
        namespace = self._writer.namespace
        slow, self.function = self.function, run_source(self.source(), self._title, namespace)["gather"]
        if namespace["cached_references"] == slow:
            namespace["cached_references"] = self.function

    def _walk(self, fn: object, owner: object) -> References:
        if next(self._calls) == WALKED_CALLS:
            self._compile()
        if self.function != self._walk:
            return self.function(fn, owner)
        values = ReadWalker(self._writer.plan.reads, (fn, owner))
        try:
            if values.first_failure(self._order, self._passed) is not None:
                return None
        except Exception:
            return None
        if any(len({id(values[index]) for index in group}) < len(group) for group in self._groups):
            return None
        return tuple(values[index] for index in self.exported)
