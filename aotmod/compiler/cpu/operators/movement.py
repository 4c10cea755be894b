"""Translates the operators that make, copy, join and pad tensors."""

from collections.abc import Mapping, Sequence

import torch

from ..algebra import Polynomial, Size, floor_divide, hint, minimum, product
from ..expressions import Number, Real
from ..primitives import View
from .translator import Translator, require, rule

MIN_BORDERED = 4096  # elements of an image of which only the border is worth filling


def _fill(t: Translator, out: View, value: Number) -> None:
    if isinstance(value, Real):
        require(out.dtype is torch.float64)
    elif isinstance(value, Polynomial):
        require(out.dtype in (torch.float64, torch.int64, torch.float32))
    else:
        try:  # ATen refuses a value that the dtype cannot hold
            value = torch.full((), value, dtype=out.dtype, device="cpu").item()
        except (RuntimeError, TypeError):
            require(False)
    t.write(out, value)


rule("clone _to_copy lift_fresh_copy")(lambda t, out, x, *_: t.copy(out, x))
rule("copy")(lambda t, out, _, source, *__: t.copy(out, source))
rule("zeros zeros_like new_zeros zero")(lambda t, out, *_: t.write(out, 0))
rule("ones ones_like new_ones")(lambda t, out, *_: t.write(out, 1))
rule("scalar_tensor")(lambda t, out, value, *_: _fill(t, out, value))
rule("full full_like fill.Scalar")(lambda t, out, _, value, *__: _fill(t, out, value))
rule("new_full")(lambda t, out, _, __, value, *___: _fill(t, out, value))


@rule("empty.memory_format empty_like new_empty empty_strided new_empty_strided")
def _empty(t: Translator, out: View, *_: object) -> None:
    require(not torch.are_deterministic_algorithms_enabled())  # under which ATen fills it


@rule("arange.start_step")
def _arange(t: Translator, out: View, start: Size, _: object, step: Size, *__: object) -> None:
    require(all(type(each) in (int, Polynomial) for each in (start, step)))
    require(out.dtype in (torch.int64, torch.int32, torch.float32, torch.float64))
    t.write(out, t.position(out.size, {0: step}, start))


rule("arange")(lambda t, out, *_: _arange(t, out, 0, None, 1))
rule("arange.start")(lambda t, out, start, *_: _arange(t, out, start, None, 1))


@rule("cat")
def _cat(t: Translator, out: View, parts: list[View], dim: int) -> None:
    start: Size = 0
    for part in (part for part in parts if 0 not in part.size):
        t.copy(out.narrow(dim, start, part.size[dim]), part)
        start += part.size[dim]
    t.assume_equal(start, out.size[dim])


rule("stack")(lambda t, out, parts, dim: _cat(t, out, [part.unsqueeze(dim % out.rank) for part in parts], dim))


def _from_start(t: Translator, place: Size, length: Size) -> Size:
    if hint(place) < 0:
        t.assume_at_least(-1, place)
        place += length
    t.assume_at_least(place, 0)
    return place


@rule("slice_scatter")
def _slice_scatter(
    t: Translator, out: View, x: View | None, part: View, dim: int, start: Size | None, end: Size | None, step: int
) -> None:
    """Write ``part`` into a slice of a copy of ``x``, or of zeros if there is no ``x``."""
    require(part.rank == out.rank and type(step) is int and step > 0)
    length, start = out.size[dim], _from_start(t, start or 0, out.size[dim])
    is_huge = isinstance(end, int) and end >= 2**62
    end = length if end is None or is_huge else minimum(_from_start(t, end, length), length)
    place = out.narrow(dim, start, floor_divide(end - start + step - 1, step), step)
    for wanted, given in zip(place.size, part.size):
        t.assume_equal(wanted, given)
    if part.size[dim] != length:
        t.copy(out, x or 0)
    t.copy(place._replace(size=part.size), part)


@rule("select_scatter")
def _select_scatter(t: Translator, out: View, x: View | None, part: View, dim: int, index: Size) -> None:
    index = _from_start(t, index, out.size[dim])
    _slice_scatter(t, out, x, part.unsqueeze(dim % out.rank), dim, index, index + 1, 1)


rule("slice_backward")(lambda t, out, gradient, _, *args: _slice_scatter(t, out, None, gradient, *args))
rule("select_backward")(lambda t, out, gradient, _, *args: _select_scatter(t, out, None, gradient, *args))


def surround(t: Translator, whole: View, spans: Mapping[int, tuple[Size, Size]], value: Number) -> View:
    """Fill a view outside a start and a length in some dimensions, and return the inside, which may be filled too."""
    inside, borders = whole, []
    for dim, (start, length) in spans.items():
        parts = inside.narrow(dim, 0, start), inside.narrow(dim, start + length, inside.size[dim] - start - length)
        borders += [(dim, part) for part in parts if part.size[dim] != 0]
        inside = inside.narrow(dim, start, length)
    are_runs = all(type(part.size[dim]) is int and part.stride[dim] != 1 for dim, part in borders)
    is_worth_parts = not borders or (are_runs and hint(product(whole.size)) >= MIN_BORDERED)
    for part in [part for _, part in borders] if is_worth_parts else [whole]:
        _fill(t, part, value)
    return inside


@rule("constant_pad_nd")
def _pad(t: Translator, out: View, x: View, amounts: Sequence[Size], value: Number) -> None:
    for amount in amounts:
        t.assume_at_least(amount, 0)
    _fill(t, t.temporary([], out.dtype), value)  # which is refused even where there is no border
    spans = {dim: (before, x.size[dim]) for dim, before in zip(reversed(range(x.rank)), amounts[::2])}
    t.copy(surround(t, out, spans, value), x)


@rule("flip")
def _flip(t: Translator, out: View, x: View, dims: list[int]) -> None:
    for dim in dims if x.rank else ():
        x = x.narrow(dim, x.size[dim] - 1, x.size[dim], -1)
    t.copy(out, x)


@rule("repeat")
def _repeat(t: Translator, out: View, x: View, counts: list[Size]) -> None:
    x = x.unsqueeze(*range(out.rank - x.rank))
    for dim in reversed(range(out.rank)):
        out, x = out.unflatten(dim, counts[dim], x.size[dim]), x.unsqueeze(dim)
    t.copy(out, x)
