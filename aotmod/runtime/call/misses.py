"""Says why a plan does not fit a call, with no trace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...plan import paths, wording
from ...plan.constants import decode, is_constant
from ...plan.model import Plan, TensorRead
from ...plan.paths import Call
from ..source import evaluate
from .checks import current_state
from .describe import describe
from .gather import passes
from .guard_source import stepper


def differences(plan: Plan, call: Call) -> list[str]:
    """As ``path: wanted -> found``. Empty if it is only the call's values, or the builds, that do not fit."""
    state = current_state()
    found = [f"{name}: {old} -> {state[name]}" for name, old in plan.state.items() if state.get(name, old) != old]
    values: dict[int, Any] = dict(enumerate(call))
    found += _of_reads(plan, values)
    found += (text for tensor in plan.tensors if tensor.read in values for text in _of_tensor(plan, tensor, values))
    return wording.for_all_layers(map(wording.plainly, found or _of_sizes(plan, values)))


def _of_reads(plan: Plan, values: dict[int, Any]) -> Iterator[str]:
    """Those that fail are left out of the values, and so is all that lies beyond them."""
    for index, read in enumerate(plan.reads):
        try:
            if read.step not in paths.ROOTS:
                key = values[read.arg] if paths.keyed_by_read(read.step) else decode(read.arg)
                values[index] = stepper(read.step)(values[read.parent], key, plan.objects)
            value = values[index]
            fits = torch.is_tensor(value) if read.guard == "tensor" else passes(read, value)
            if fits and (read.guard != "same" or value is values[read.expect]):
                continue
        except Exception:
            continue
        shown = repr(decode(read.expect)) if read.guard == "const" else f"<{read.expect or read.guard}>"
        wanted = paths.label(plan.reads, read.expect) if read.guard == "same" else shown
        got = repr(value) if is_constant(value) else f"<{describe(value)}>"
        yield f"{paths.label(plan.reads, index)}: {wanted:.60} -> {got:.60}"
        del values[index]


def _of_tensor(plan: Plan, read: TensorRead, values: dict[int, Any]) -> Iterator[str]:
    tensor, spec, path = values[read.read], read.spec, paths.label(plan.reads, read.read)
    facts = {"dtype": (spec.dtype, str(tensor.dtype)), "device": (spec.device, str(tensor.device))}
    facts["requires_grad"] = (
        str(tensor.requires_grad if read.requires_grad is None else read.requires_grad),
        str(tensor.requires_grad),
    )
    yield from (f"{path}.{name}: {old} -> {new}" for name, (old, new) in facts.items() if old != new)
    for name, old, new in (("shape", spec.size, tensor.shape), ("stride()", spec.stride, tensor.stride())):
        if len(old) != len(new) or any(type(a) is int and a != b for a, b in zip(old, new)):
            yield f"{path}.{name}: ({', '.join(map(str, old))}) -> ({', '.join(map(str, new))})"
            break


def _of_sizes(plan: Plan, values: dict[int, Any]) -> Iterator[str]:
    scope: dict[str, Any] = {}
    for name, (read, source, dim) in plan.symbols.items():
        scope[name] = values[read] if source == "value" else getattr(values[read], source)(dim)
    for index, scalar in enumerate(plan.scalars):
        scope[f"n{index}"] = values[scalar] if isinstance(scalar, int) else evaluate(scalar, scope)
    for tensor in plan.tensors:
        if (wanted := tuple(evaluate(n, scope) for n in tensor.spec.size)) != (got := tuple(values[tensor.read].shape)):
            yield f"{paths.label(plan.reads, tensor.read)}.shape: {wanted} -> {got}"
    yield from (
        f"{wording.by_path(plan, text)}: True -> False" for text in plan.conditions if not evaluate(text, scope)
    )
