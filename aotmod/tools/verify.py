"""``verify``: compiled against eager, on copies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from .. import api
from ..dispatch import site as dispatch
from ..runtime.run.randomness import same_random_state
from .copies import Subject, walk
from .report import Report, count, table

# The largest error allowed, as a share of the largest magnitude in eager's tensor.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
KINDS = ("output", "gradient", "side effect")


@dataclass
class Comparison:
    kind: str
    path: str
    error: float  # as a multiple of what is allowed
    detail: str


@dataclass(repr=False)
class Verification(Report):
    comparisons: list[Comparison]
    eager_calls: int

    @property
    def worst(self) -> Comparison | None:
        return max(self.comparisons, key=lambda comparison: comparison.error, default=None)

    def __bool__(self) -> bool:
        return all(comparison.error <= 1 for comparison in self.comparisons)

    def __str__(self) -> str:
        rows = [["", "compared", "differ"]]
        for kind in KINDS:
            errors = [comparison.error for comparison in self.comparisons if comparison.kind == kind]
            rows.append([f"{kind}s", str(len(errors)), str(sum(error > 1 for error in errors))])
        lines = ["compiled agrees with eager" if self else "compiled DIFFERS from eager", table(rows)]
        for kind in KINDS if not self else [self.worst.kind] if self.worst and self.worst.error else ():
            worst = max((c for c in self.comparisons if c.kind == kind), key=lambda c: c.error, default=None)
            if worst and (self or worst.error > 1):
                lines.append(f"worst {kind}: {worst.path} {worst.detail}")
        if self.eager_calls:
            lines.append(f"{count(self.eager_calls, 'call')} ran eagerly, so that part compared eager with itself")
        return "\n".join(lines)


def verify(module: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Compare outputs, gradients and side effects. A compiled module is run with its own options."""
    with same_random_state(), dispatch.bypassed():
        eager = Subject(module, args, kwargs, compiled=False)
        before = _snapshot(eager.state())
        wanted = _observe(eager)
    start = api.stats().eager_calls
    with same_random_state():
        got = _observe(Subject(module, args, kwargs, compiled=True))
    comparisons = []
    for kind, expected, actual in zip(KINDS, wanted, got):
        # A gradient that is zero in theory is all rounding, so its error is judged against the others' size too.
        floor = 1e-2 * max(map(_magnitude, expected.values()), default=0) if kind == "gradient" else 0
        for path in expected | actual:
            a, b = expected.get(path, _ABSENT), actual.get(path, _ABSENT)
            untouched = kind == "side effect" and not any(
                _compare(before.get(path, _ABSENT), value, 0)[0] for value in (a, b)
            )
            if not untouched and not (path.startswith("type(") and a == b):
                comparisons.append(Comparison(kind, path, *_compare(a, b, floor)))
    return Verification(comparisons, api.stats().eager_calls - start)


_ABSENT = type("Absent", (), {"__repr__": lambda _: "absent"})()


def _snapshot(values: dict[str, Any]) -> dict[str, Any]:
    return {
        path: value.detach().clone() if isinstance(value, torch.Tensor) else value for path, value in values.items()
    }


def _observe(subject: Subject) -> tuple[dict[str, Any], ...]:
    inputs = {
        path: leaf for path, leaf in subject.state().items() if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    }
    outputs = dict(walk(subject(), "result", {}))
    state = subject.state()
    observed = _snapshot(outputs), _snapshot(state)
    ends = [leaf for leaf in (*outputs.values(), *state.values()) if isinstance(leaf, torch.Tensor) and leaf.grad_fn]
    if not (ends and inputs and torch.is_grad_enabled()):
        return observed[0], {}, observed[1]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(end.shape, generator=generator).to(end) for end in ends]
    gradients = torch.autograd.grad(ends, list(inputs.values()), weights, allow_unused=True)
    return observed[0], dict(zip(inputs, gradients)), observed[1]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = (tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()).cpu()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.double() if tensor.is_floating_point() else tensor


def _magnitude(value: Any) -> float:
    return (
        float(_dense(value).double().nan_to_num(0, 0, 0).abs().max())
        if isinstance(value, torch.Tensor) and value.numel()
        else 0
    )


def _compare(wanted: Any, got: Any, floor: float) -> tuple[float, str]:
    def summary(value: Any) -> str:
        return (
            f"a {value.dtype} tensor of shape {tuple(_dense(value).shape)}"
            if isinstance(value, torch.Tensor)
            else repr(value)
        )

    if summary(wanted) != summary(got):
        return math.inf, f"is {summary(got):.80}, and in eager {summary(wanted):.80}"
    if not isinstance(wanted, torch.Tensor) or not wanted.numel():
        return 0, "is equal"
    a, b = _dense(wanted), _dense(got)
    if not (wanted.is_floating_point() or wanted.is_complex()):
        wrong = int((a != b).sum())
        return math.inf if wrong else 0, f"differs in {count(wrong, 'element')}"
    error = float(
        torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(math.inf, math.inf)).max()
    )
    autocast = torch.is_autocast_enabled(wanted.device.type) and wanted.is_floating_point()
    dtype = torch.get_autocast_dtype(wanted.device.type) if autocast else wanted.dtype.to_real()
    allowed = TOLERANCE.get(dtype, 0) * max(_magnitude(wanted), floor)
    return error / allowed if allowed else math.inf if error else 0, f"is off by {error:.3g} ({allowed:.3g} is allowed)"
