"""Lets each instance hold its gathered references, and skip the guards on them while nothing has changed.

The native ``Held`` takes the plan's steps again and compares pointers. It knows nothing of guards: on any
difference, the generated ``gather`` decides. It owns no reference to a tensor or a module.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...plan.collector import collector_paused
from ...plan.constants import decode
from ...plan.model import Plan
from ...plan.paths import FN, SELF, STEPS, Read, label
from ..native import loader

# In the order of `enum Kind` in native/held.h.
_KINDS = "fn self module type vars field lookup item has index len keys cell declared code".split()


def stable_reads(plan: Plan) -> list[int]:
    """The reads that do not depend on the arguments and that can be taken without running Python."""
    stable = {FN, SELF}
    for index, read in enumerate(plan.reads):
        if read.step in STEPS and STEPS[read.step].native and read.parent in stable:
            if read.step == "keys" and plan.reads[read.parent].expect != "dict":
                continue
            is_number = read.guard == "kind" and read.expect in ("int", "float")
            if is_number and plan.mutated and label(plan.reads, index) in plan.varying:  # such as a learning rate
                continue
            if read.guard != "same" or read.expect in stable:
                stable.add(index)
    return sorted(stable)


def _kind(read: Read) -> str:
    if (read.step, read.arg) == ("field", "__code__"):
        return "code"
    return STEPS[read.step].native if read.step in STEPS else read.step


def _may_show(effect: list[Any]) -> bool:
    """Whether each call's write could be a change to what is held. No step goes to a gradient, and a flag settles."""
    is_flag = effect[0] == "setitem" and effect[3] in (["const", True], ["const", None])
    return not (is_flag or (effect[0], effect[2:3]) == ("setslot", [["const", "grad"]]))


@collector_paused()
def install(
    namespace: dict[str, Any], plan: Plan, gather: Any, stable: list[int], exported: list[int]
) -> Callable[[int], None]:
    """Define ``held`` and ``gather_again`` for a generated call. Returns a function that forgets one owner."""
    position = {index: i for i, index in enumerate(stable)}
    rewrites_itself = any(
        effect[1][0] == "read" and effect[1][1] in position for effect in filter(_may_show, plan.effects)
    )
    if loader.support is None or rewrites_itself:
        namespace.update(held=gather, gather_again=lambda fn, self: None)
        return lambda owner: None
    steps = [
        (
            _KINDS.index(_kind(read)),
            position.get(read.parent, 0),
            decode(read.arg),
            read.guard in ("const", "pin"),
        )
        for read in map(plan.reads.__getitem__, stable)
    ]
    get, refresh, forget = loader.support.hold(steps, [position[index] for index in exported])
    namespace.update(held=get, gather_again=lambda fn, self: refresh(fn, self, gather))
    return forget
