"""The dtypes of an update. A graph computes a new tensor and casts it, which succeeds even where eager would refuse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...runtime.torch_api import pytree
from ..torch_api import fakes, fx, schemas, symbolic

aten = torch.ops.aten
_SUM_AS_OUT = aten.sum, aten.nansum, aten.prod, aten.cumsum, aten.cumprod, aten.mean


def options(op: Any, form: Any, given: dict[str, Any]) -> dict[str, Any]:
    """What the operator takes from ``out=``, and its functional ``form`` must be told."""
    if not (outs := schemas.out_parameters(op)) or given.get("dtype"):
        return {}
    missing = set(schemas.parameters(form)).difference(schemas.parameters(op))
    names = ["dtype"] if op.overloadpacket in _SUM_AS_OUT else sorted(missing & {"dtype", "device"})
    return {name: getattr(given[outs[0]], name) for name in names}


def check(op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Any], new: list[Any]) -> None:
    """Raise if eager does. Fake kernels are more lenient, so where there is a cast the real kernel is asked."""
    casts = [(value.dtype, tensor.dtype) for tensor, value in zip(written, new) if tensor.dtype != value.dtype]
    if op.overloadpacket in _SUM_AS_OUT and args[0].dtype != written[0].dtype:
        casts.append((args[0].dtype, written[0].dtype))
    if not casts:
        return
    if fx.is_random(op):  # a trace must draw nothing
        raise NotImplementedError(f"{op} draws numbers into a tensor of another dtype")
    # Dtypes alone decide, so one success is enough. Zeros are valid indices, and ones are valid divisors.
    errors = []
    for make in (functools.partial(_made_up, fill, is_small) for is_small in (True, False) for fill in (0, 1)):
        try:
            return _run(op, args, kwargs, make)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            errors.append(error)
    raise errors[-1]


def _made_up(fill: int, is_small: bool, fake: torch.Tensor) -> torch.Tensor:
    size = [min(n, 1) if is_small else n for n in symbolic.hints(fake.shape)]
    return torch.full(size, fill, dtype=fake.dtype, device=fake.device)


def _run(op: Any, args: Sequence[Any], kwargs: dict[str, Any], make: Callable[[Any], torch.Tensor]) -> None:
    with fakes.without_modes():
        args, kwargs = pytree.tree_map(lambda v: make(v) if torch.is_tensor(v) else symbolic.hint(v), (args, kwargs))
        outs = {name: kwargs[name] for name in schemas.out_parameters(op)}
        op(*args, **kwargs | pytree.tree_map(lambda out: out.new_empty(0), outs))  # others warn when they are resized
