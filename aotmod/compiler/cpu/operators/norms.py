"""Translates layer, group and batch normalisation, and their gradients."""

from collections.abc import Sequence
from typing import Any

from ..algebra import Size, floor_divide, product
from ..expressions import FLOATS, Expr, apply, opmath
from ..primitives import View
from .reductions import mean, total
from .translator import Translator, kept, require, require_same_dtype, rule

Results = Sequence[Any]  # views, and None for a gradient that is not wanted


def _require_dtypes(x: View, *parameters: View | None) -> None:
    """Require parameters of the input's dtype or, as ATen allows for a 16-bit input, all of float32."""
    require({each.dtype for each in parameters if each} in (set(), {x.dtype}, {opmath(x.dtype)}))


def _affine(t: Translator, value: Expr, size: Sequence[Size], weight: View | None, bias: View | None) -> Expr:
    value = value * t.read(weight, size) if weight else value
    return value + t.read(bias, size) if bias else value


def _average(t: Translator, value: Expr, x: View, dims: Sequence[int]) -> View:
    """Take a mean over ``dims``. A group with channels last is first summed for each channel, along whole vectors."""
    if not (dims[1:] and x.stride[dims[0]] == 1):
        return mean(t, value, x.size, dims)
    sums = total(t, total(t, value, x.size, dims[1:]), kept(x.size, dims[1:]), dims[:1])
    return t.computed(kept(x.size, dims), sums / product(x.size[dim] for dim in dims))


def _read_statistic(t: Translator, statistic: View, x: View, dims: Sequence[int]) -> Expr:
    """Read what ``_average`` gave for a loop over ``x``. With channels last, it is first repeated for each channel."""
    if dims[1:] and x.stride[dims[0]] == 1:
        statistic = t.copy(t.temporary(kept(x.size, dims[1:]), statistic.dtype, stays=True), statistic)
    return t.read(statistic, x.size)


def _normalise(t: Translator, out: Results, x: View, dims: Sequence[int], weight: Any, bias: Any, eps: Any) -> Any:
    """Write the result, the mean and the inverse deviation. Return the mean and the variance."""
    _require_dtypes(x, weight, bias)
    centre = _average(t, t.read(x, x.size), x, dims)
    deviation = t.read(x, x.size) - _read_statistic(t, centre, x, dims)
    variance = _average(t, deviation * deviation, x, dims)
    scale = t.computed(centre.size, _inverse_deviation(t, variance, eps))
    t.write(out[0], _affine(t, deviation * _read_statistic(t, scale, x, dims), x.size, weight, bias))
    t.copy(out[1], centre)
    t.copy(out[2], scale)
    return centre, variance


def _differentiate(t: Translator, out: Results, views: Sequence[Any], dims: Sequence[int], shared: Any) -> None:
    """Write the gradients. The statistics span ``dims``, if any, and the weight is broadcast along ``shared``."""
    require_same_dtype(*views[:2])
    _require_dtypes(views[1], views[4])
    size = views[0].size
    g, x, weight = (view and t.read(view, size) for view in (*views[:2], views[4]))
    centre, scale = (_read_statistic(t, view, views[1], dims) for view in views[2:4])
    normal, slope = (x - centre) * scale, g * weight if weight else g
    if out[0] and dims:
        level, tilt = (
            _read_statistic(t, _average(t, each, views[1], dims), views[1], dims) for each in (slope, slope * normal)
        )
        slope = slope - level - normal * tilt
    for result, value in zip(out[1:], (g * normal, g)):
        if result:
            t.write(result, total(t, value, size, shared))
    if out[0]:
        t.write(out[0], slope * scale)


@rule("native_layer_norm", FLOATS)
def _layer_norm(t: Translator, out: Results, x: View, shape: list[Size], weight: Any, bias: Any, eps: Any) -> None:
    require(all(each.size == tuple(shape) for each in (weight, bias) if each))
    _normalise(t, out, x, range(x.rank - len(shape), x.rank), weight, bias, eps)


@rule("native_layer_norm_backward", FLOATS)
def _layer_norm_backward(t: Translator, out: Results, g: View, x: View, shape: list[Size], *args: Any) -> None:
    centre, scale, weight, _, wanted = args
    require(all(bool(result) is flag for result, flag in zip(out, wanted)))
    rows = range(x.rank - len(shape))
    out = [out[0], *(each and each.unsqueeze(*rows) for each in out[1:])]
    _differentiate(t, out, (g, x, centre, scale, weight), range(len(rows), x.rank), rows)


def _per_channel(t: Translator, view: View | None, x: View) -> Any:
    """View a vector so that it broadcasts along the channels of ``x``."""
    if view:
        require(view.rank == 1)
        t.assume_equal(view.size[0], x.size[1])
    return view and view.unsqueeze(0, *range(2, x.rank))


def _grouped(view: View | None, groups: int) -> Any:
    return view and view.unflatten(1, groups, floor_divide(view.size[1], groups))


@rule("native_group_norm", FLOATS)
def _group_norm(t: Translator, out: Results, x: View, weight: Any, bias: Any, *args: Any) -> None:
    *_, groups, eps = args
    dims = range(2, x.rank + 1)
    weight, bias = (_grouped(_per_channel(t, each, x), groups) for each in (weight, bias))
    out = [_grouped(out[0], groups), *(each.unsqueeze(*dims) for each in out[1:])]
    _normalise(t, out, _grouped(x, groups), dims, weight, bias, eps)


@rule("native_group_norm_backward", FLOATS)
def _group_norm_backward(t: Translator, out: Results, g: View, x: View, centre: View, scale: View, *args: Any) -> None:
    weight, *_, groups, wanted = args
    require(all(bool(result) is flag for result, flag in zip(out, wanted)))
    dims = range(2, x.rank + 1)
    out = [_grouped(each, groups) for each in (out[0], *(_per_channel(t, each, x) for each in out[1:]))]
    views = [_grouped(g, groups), _grouped(x, groups), centre.unsqueeze(*dims), scale.unsqueeze(*dims)]
    _differentiate(t, out, [*views, _grouped(_per_channel(t, weight, x), groups)], dims, [0, *dims[1:]])


def _inverse_deviation(t: Translator, variance: View, eps: float) -> Expr:
    return 1 / apply("sqrt", t.read(variance, variance.size) + eps)


@rule("_native_batch_norm_legit_no_training", FLOATS)
def _batch_norm_by_averages(t: Translator, out: Results, x: View, *args: Any) -> None:
    """Fold the four vectors into a factor and a term for each channel, as ATen does."""
    weight, bias, centre, variance = (_per_channel(t, each, x) for each in args[:4])
    _require_dtypes(x, weight, bias, centre, variance)
    require(all(0 in each.size for each in out[1:]))
    size = centre.size
    factor = t.computed(size, _affine(t, _inverse_deviation(t, variance, args[5]), size, weight, None))
    term = t.computed(size, _affine(t, -t.read(centre, size), size, factor, bias))
    t.write(out[0], apply("fma", *(t.read(each, x.size) for each in (x, factor, term))))


@rule("_native_batch_norm_legit.no_stats", FLOATS)
def _batch_norm_without_averages(t: Translator, out: Results, x: View, *args: Any) -> None:
    training, _, eps = args[2:]
    require(training)
    weight, bias, *stats = (_per_channel(t, each, x) for each in (*args[:2], *out[1:]))
    _normalise(t, [out[0], *stats], x, [0, *range(2, x.rank)], weight, bias, eps)


@rule("_native_batch_norm_legit_functional", FLOATS)
def _batch_norm(t: Translator, out: Results, x: View, *args: Any) -> None:
    training, momentum, eps = args[4:]
    weight, bias, old_centre, old_variance, *stats = (_per_channel(t, each, x) for each in (*args[:4], *out[1:]))
    require(training and type(momentum) is float)
    _require_dtypes(x, weight, bias, old_centre, old_variance)
    dims = [0, *range(2, x.rank)]
    size, count = kept(x.size, dims), product(x.size[dim] for dim in dims)
    centre, variance = _normalise(t, [out[0], *stats[:2]], x, dims, weight, bias, eps)
    unbiased = t.read(variance, size) * count / (count - 1)
    for result, old, new in zip(stats[2:], (old_centre, old_variance), (t.read(centre, size), unbiased)):
        t.write(result, momentum * new + (1 - momentum) * t.read(old, size))


@rule("native_batch_norm_backward", FLOATS)
def _batch_norm_backward(t: Translator, out: Results, g: View, x: View, *args: Any) -> None:
    training, eps, wanted = args[5:]
    statistics = args[3:5] if training else args[1:3]
    require(all(statistics) and all(bool(result) >= flag for result, flag in zip(out, wanted)))
    weight, centre, scale, *sums = (_per_channel(t, each, x) for each in (args[0], *statistics, *out[1:]))
    if not training:
        scale = t.computed(scale.size, _inverse_deviation(t, scale, eps))
    dims = [0, *range(2, x.rank)]
    _differentiate(t, [out[0], *sums], (g, x, centre, scale, weight), dims if training else [], dims)
