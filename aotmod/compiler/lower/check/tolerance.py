"""Judges whether two results differ by more than rounding."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from .trials import is_inexact, sample

# An element may always be off by this share of its own magnitude plus a typical element's.
TOLERANCE = {8: 1e-9, 4: 1e-4, 2: 1e-2, 1: 0.1}  # by the bytes of a float
SLACK = 4  # kernels may be this many times as far off as rounding alone has moved the reference
# Where ATen's own float32 is this far from float64 on average, much of it is rounding, as the gradient of a bias before
# a batch norm is. An optimizer squares that, so the slack is wider. A wrong formula is off by a million times there.
MUCH_ROUNDING, WIDE_SLACK = 0.01, 100

Results = dict[Any, Any]


def differences(wanted: Results, got: Results, alternatives: Iterable[Results]) -> dict[Any, str]:
    """Describe what is wrong, by key. ``alternatives`` are as right as ``wanted``, and are used only while in doubt.

    Near a tie or a kink, or after a cancellation, they lie far apart, and so the kernels may too.
    """
    kinds = ((key, _kind(got.get(key)), _kind(wanted.get(key))) for key in wanted | got)
    unlike = {key: f"{actual} for {expected}" for key, actual, expected in kinds if actual != expected}
    doubts = {
        key: _Doubt(value, got[key])
        for key, value in wanted.items()
        if key not in unlike and value is not None and not torch.equal(*map(_comparable, (value, got[key])))
    }
    pending = iter(() if unlike else alternatives)
    while (doubts := {key: doubt for key, doubt in doubts.items() if not doubt.is_settled()}) and (
        other := next(pending, None)
    ):
        for key, doubt in doubts.items():
            doubt.widen(other.get(key))
    return unlike or {key: doubt.describe() for key, doubt in doubts.items()}


def _kind(value: torch.Tensor | None) -> str:
    return "None" if value is None else f"a {value.dtype} tensor of shape {tuple(value.shape)}"


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _typical(tensor: torch.Tensor) -> float:
    """Return the lower quartile of the magnitudes, which masks do not raise."""
    sizes = sample(tensor).abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    if not len(sizes):
        return torch.finfo(tensor.dtype).eps
    # The floor is there because 1 - sigmoid(x) is only as exact as 1 is.
    return max(float(sizes.kthvalue(len(sizes) // 4 + 1).values), 0.01 * min(float(sizes.max()), 1))


class _Doubt:
    """Holds the errors of one tensor's elements, and how large the worst and the mean may be."""

    def __init__(self, wanted: torch.Tensor, got: torch.Tensor) -> None:
        self._shape, self._wanted, self._got = wanted.shape, _comparable(wanted), _comparable(got)
        self._tolerance = TOLERANCE[wanted.dtype.to_real().itemsize] if is_inexact(wanted) else 0
        self._worst = self._mean = 0.0
        self._slack = SLACK
        self._errors = self._errors_of(self._got)

    def _errors_of(self, other: torch.Tensor) -> torch.Tensor:
        """Return the relative errors, which are infinite where only one side is NaN or infinite."""
        wanted = self._wanted
        if not wanted.is_floating_point():
            return (wanted != other).float()
        errors = (other - wanted).abs_().div_(wanted.abs().add_(_typical(wanted))).nan_to_num_(math.inf, math.inf)
        return errors.masked_fill_((other == wanted) | (other.isnan() & wanted.isnan()), 0)

    def is_settled(self) -> bool:
        found = (self._errors.max(), self._worst), (self._errors.mean(), self._mean)
        return all(float(error) <= self._tolerance + self._slack * rounding for error, rounding in found)

    def widen(self, other: torch.Tensor | None) -> None:
        if other is not None and other.shape == self._shape:
            errors = self._errors_of(_comparable(other))
            unsteady = errors.isinf()  # an overflow, the edge of a domain, or memory that was never written
            self._errors.masked_fill_(unsteady, 0)
            errors.masked_fill_(unsteady, 0)
            self._worst, self._mean = max(self._worst, float(errors.max())), max(self._mean, float(errors.mean()))
            if (self._wanted.dtype, other.dtype) == (torch.float32, torch.float64) and errors.mean() > MUCH_ROUNDING:
                self._slack = WIDE_SLACK

    def describe(self) -> str:
        place = int(self._errors.reshape(-1).argmax())
        got, wanted = (tensor.reshape(-1)[place].item() for tensor in (self._got, self._wanted))
        return f"{got:.6g} for {wanted:.6g}"
