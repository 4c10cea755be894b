"""Compares tensors with their specs and with each other."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...plan.ir import Size
from ...plan.plans import TensorRead
from ..run.layout import span


class Mismatch(NamedTuple):
    attribute: str
    wanted: object
    found: object


def _equal_if_static(number: int, wanted: Size) -> bool:
    return isinstance(wanted, str) or number == wanted


def mismatches(
    read: TensorRead, tensor: torch.Tensor, cls: type, equal: Callable[[int, Size], bool] = _equal_if_static
) -> Iterator[Mismatch]:
    """Yield each way in which a real or fake tensor of class ``cls`` fails its guard. ``equal`` compares sizes."""
    spec, wanted_class = read.spec, torch.nn.Parameter if read.parameter else torch.Tensor
    if cls is not wanted_class and not read.wrapper:
        yield Mismatch("__class__", wanted_class.__name__, cls.__name__)
    for attribute, wanted in (("dtype", spec.dtype), ("device", spec.device), ("requires_grad", read.requires_grad)):
        if wanted is not None and str(found := getattr(tensor, attribute)) != str(wanted):
            yield Mismatch(attribute, wanted, found)
    if tensor.dim() != len(spec.size) or not all(map(equal, tensor.shape, spec.size)):
        yield Mismatch("shape", spec.size, tensor.shape)
    elif tensor.layout is not torch.strided:
        yield Mismatch("layout", torch.strided, tensor.layout)
    elif not all(n == 1 or equal(stride, wanted) for n, stride, wanted in zip(spec.size, tensor.stride(), spec.stride)):
        yield Mismatch("stride()", spec.stride, tensor.stride())


def alike(*tensors: torch.Tensor) -> bool:
    """Tell whether all have the same sizes, and the same strides where a size is not 1. support.cpp has this too."""
    return len({tuple((n, n != 1 and stride) for n, stride in zip(t.shape, t.stride())) for t in tensors}) == 1


def overlap(written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """Tell whether a tensor that is updated in place may share memory with another. support.cpp has this too."""
    any_end = written_end = 0
    extents = ((*_extent(tensor), side is written) for side in (written, others) for tensor in side)
    for start, end, is_written in sorted(extents):
        if start < (any_end if is_written else written_end):
            return True
        any_end, written_end = max(any_end, end), max(written_end, end if is_written else 0)
    return False


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    length = tensor.element_size() * span(tensor.shape, tensor.stride())
    return (tensor.data_ptr(), tensor.data_ptr() + length) if length else (0, 0)
