"""Convolutions, pooling, resizing and their gradients against float64, at each vector width and in both layouts."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from test_products import COUNT, check
from test_products import cases as seeded

import rig
from aotmod.compiler.cpu import bands, scheduling
from aotmod.compiler.cpu.operators import windows
from aotmod.compiler.cpu.primitives import Product, Winograd

aten = torch.ops.aten
pytestmark = pytest.mark.parametrize("cpu", rig.TARGETS.values(), ids=rig.TARGETS)


@pytest.fixture(autouse=True)
def gaps_between_pixels(monkeypatch):
    """Only wide images get gaps in their padded copies. Here some narrow ones do."""
    monkeypatch.setattr(windows, "SAME_SETS", 128)


def cases(cpu, *dtypes):
    return itertools.islice(seeded(cpu, *dtypes), COUNT // 3)


def image(r, shape, dtype, chance=0.3):
    x = torch.randn(shape).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if r.random() < chance and len(shape) > 3 else x


def convolution_case(r, dtype):
    """An input, a weight, a bias, and the other arguments of ``aten.convolution``."""
    count, groups = r.choice([1, 2, 2, 2, 3]), r.choice([1, 1, 1, 2, 5, 16, 20])
    window, steps, gaps = ([r.choice(of) for _ in range(count)] for of in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2]))
    is_transposed, padding = r.random() < 0.3, [r.randrange(3) for _ in range(count)]
    size = [(k - 1) * gap + r.choice([1, 2, 6, 20][: 5 - count]) for k, gap in zip(window, gaps)]
    size = [n + 6 for n in size] if is_transposed else [max(n, step) for n, step in zip(size, steps)]
    choices = [1, 1, 1, 2] if groups > 5 else [1, 3, 9, 16, 20, 33][: 2 if dtype.itemsize == 2 else 7 - count]
    channels, filters = r.choice(choices), r.choice(choices)
    weight = (groups * channels, filters) if is_transposed else (groups * filters, channels)
    inputs = [image(r, (r.choice([1, 1, 3]), groups * channels, *size), dtype), image(r, (*weight, *window), dtype)]
    extra = [r.randrange(step) * is_transposed for step in steps]
    return *inputs, torch.randn(groups * filters).to(dtype), (steps, padding, gaps, is_transposed, extra, groups)


def is_ours(x, weight, y):
    """Large 16-bit convolutions may go to oneDNN."""
    return x.itemsize > 2 or max(x.numel(), y.numel()) * weight[0].numel() < 1 << 20


def test_convolutions(cpu):
    for r, dtype in cases(cpu):
        x, weight, bias, options = convolution_case(r, dtype)
        function = lambda x, weight, bias=None, options=options: aten.convolution(x, weight, bias, *options)
        if is_ours(x, weight, function(x.double(), weight.double())):
            check(function, [x, weight, bias][: r.choice([2, 3])], cpu, scale=math.sqrt(weight.numel() / len(bias)))


def test_gradients_of_convolutions(cpu, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN corrupts the heap on some of these
    for r, dtype in cases(cpu):
        x, weight, bias, options = convolution_case(r, dtype)
        gradient = image(r, aten.convolution(x.double(), weight.double(), None, *options).shape, dtype)
        function = lambda *given, b=bias, o=options: aten.convolution_backward(*given, b.shape, *o, [True] * 3)
        if is_ours(x, weight, gradient):
            terms = max(gradient.numel() / len(bias), weight.numel())
            check(function, [gradient, x, weight], cpu, scale=math.sqrt(terms))


def test_winograd_gives_the_direct_convolutions_infinities_and_nans(cpu):
    spy = mock.Mock(wraps=scheduling._EMITTERS[Winograd])
    for count, (r, _) in enumerate(list(cases(cpu))[::2], 1):
        batch, height, width = r.choice([(1, 13, 12), (1, 31, 20), (3, 7, 9), (40, 2, 3)])
        channels, filters, padding = r.choice([16, 35, 80]), r.choice([32, 48, 128]), r.randrange(3)
        x = image(r, (batch, channels, height + 2, width + 2), torch.float32)
        inputs = [x, image(r, (filters, channels, 3, 3), torch.float32), torch.randn(filters)][: r.choice([2, 3])]
        x[-1, 3, r.randrange(height), r.randrange(width)] = [0, math.inf, 0, math.nan][count % 4]
        with mock.patch.dict(scheduling._EMITTERS, {Winograd: spy}):
            (got,) = rig.natively(lambda *given, padding=padding: F.conv2d(*given, padding=padding), inputs, cpu)
        wanted = F.conv2d(*(each.double() for each in inputs), padding=padding)
        torch.testing.assert_close(got.double(), wanted, rtol=2e-5, atol=4e-4, equal_nan=True)
        assert spy.call_count == count


def pooled_with_gradient(r, x):
    window = r.choice([2, 2, 3])
    geometry = [window], [r.choice([window, 2])], [r.choice([0, 0, 1])], [1], r.random() < 0.3
    y, indices = aten.max_pool2d_with_indices(x, *geometry)
    return aten.max_pool2d_with_indices_backward(y, x, *geometry, indices)


def normalised_with_gradient(r, x):
    sizes, weight = (*x.shape[:2], math.prod(x.shape[2:]), r.choice([1, 4])), x[0, :, 0, 0].clone()
    y, centre, scale = aten.native_group_norm(x, weight, weight, *sizes, 1.0)
    return y + aten.native_group_norm_backward(y, x, centre, scale, weight, *sizes, [True] * 3)[0]


def resized_with_gradient(r, x, name="bilinear2d"):
    size, scale = r.choice([([3, 5], None), ([29, 31], None), ([2 * n for n in x.shape[2:]], 2.0)])
    options = [r.random() < 0.5] if name == "bilinear2d" else []
    y = getattr(aten, f"upsample_{name}")(x, size, *options, scale, scale)
    return getattr(aten, f"upsample_{name}_backward")(y, size, x.shape, *options, scale, scale)


FOLLOWERS = [
    pooled_with_gradient,
    normalised_with_gradient,
    resized_with_gradient,
    lambda r, x: F.pad(x.relu(), [r.randrange(3) for _ in range(4)], value=0.5),
    lambda r, x: torch.cat([x, x * 2], r.randrange(2)),
    lambda r, x: x + x.mean([2, 3], keepdim=True),
    lambda r, x: F.avg_pool2d(x, 3, 1, 1),
    lambda r, x: (x.unsqueeze(r.randint(2, 4)) * 2).view(x.shape) + x,
    lambda r, x: x.flatten(2).softmax(-1).view(x.shape) + x,
    lambda r, x: F.conv2d(x, x.new_ones(x.shape[1], 1, 3, 3) / 9, padding=1, groups=x.shape[1]),
    lambda r, x: aten._native_batch_norm_legit.no_stats(x, None, None, True, 0.1, 1.0)[0],
]


def test_what_follows_a_convolution_takes_its_layout(cpu):
    for r, dtype in cases(cpu, [torch.float32, torch.float64]):
        nearest = [functools.partial(resized_with_gradient, name="nearest2d")] if dtype is torch.float32 else []
        steps, state = r.choices(FOLLOWERS + nearest, k=3), r.getstate()
        x = torch.randn(r.choice([1, 2]), 3, r.choice([8, 11]), r.choice([6, 20]), dtype=dtype)
        weight = torch.randn(r.choice([4, 32, 48]), 3, 3, 3, dtype=dtype) / 5

        def function(x, weight, r=r, steps=steps, state=state):
            r.setstate(state)
            results = [F.conv2d(x, weight, padding=1)]
            for step in steps:
                results.append(step(r, results[-1]))
            return results[r.randrange(3)], results[-1]

        check(function, [x, weight], cpu, scale=100)


EPILOGUES = [
    lambda y, scale, other: (y * scale + 1).clamp(0, 6),
    lambda y, scale, other: F.silu(y),
    lambda y, scale, other: F.leaky_relu(y + other) - scale,
    lambda y, scale, other: F.pad(y.relu(), [1, 1, 2, 0]),
    lambda y, scale, other: torch.cat([y * scale, other], 1),
]


def test_epilogues(cpu):
    spy = mock.Mock(wraps=scheduling._EMITTERS[Product])
    for r, dtype in cases(cpu, [torch.float32, torch.float32, torch.float64]):
        filters, taps, finish = r.choice([32, 48, 63, 80]), r.choice([1, 3]), r.choice(EPILOGUES)
        x = image(r, (r.choice([1, 3]), r.choice([3, 12]), 29, r.choice([24, 31])), dtype, 1)
        weight, scale = torch.randn(filters, x.shape[1], taps, taps, dtype=dtype), torch.randn(filters, 1, 1).to(dtype)
        other = image(r, (len(x), filters, *x.shape[2:]), dtype, 1)
        function = lambda x, weight, *rest, f=finish: f(F.conv2d(x, weight, padding="same"), *rest)
        with mock.patch.dict(scheduling._EMITTERS, {Product: spy}):
            check(function, [x, weight, scale, other], cpu, scale=30)
        assert spy.call_args.args[0].epilogue


def stages(r, channels, dtype):
    """Random layers, each with its weight. None of them changes the number of channels."""
    taps, step, gap = r.choice([1, 3, 3, 5]), r.choice([1, 1, 2]), r.choice([1, 1, 2])
    weight = lambda *size: torch.randn(channels, *size, dtype=dtype) / math.sqrt(math.prod(size))
    return [
        (lambda x, w: F.conv2d(x, w, None, step, taps // 2 * gap, gap, channels), weight(1, taps, taps)),
        (lambda x, w: F.conv2d(F.pad(x, [0, 2, taps, 1], value=0.5), w, groups=channels), weight(1, 3, 3)),
        (lambda x, w: F.conv2d(x, w).clamp(-1, 6), weight(channels, 1, 1)),
        (lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0]) + x, weight(channels, 1, 1)),
        (lambda x, w: F.max_pool2d(x * w, 3, step, 1), weight(1, 1)),
        (lambda x, w: F.gelu(x.flip(2) + w), weight(1, 1)),
        (lambda x, w: torch.cat([x, x[:, :, :3] * w], 2), weight(1, 1)),
        (lambda x, w: x.softmax(1) * w, weight(1, 1)),
    ]


def test_bands(cpu, monkeypatch):
    monkeypatch.setattr(bands, "MIN_BYTES", 4 << 10)
    monkeypatch.setattr(bands, "MAX_WORK", 3)
    monkeypatch.setattr(bands, "_rebased", spy := mock.Mock(wraps=bands._rebased))
    for index, (r, dtype) in enumerate(cases(cpu, [torch.float32, torch.float32, torch.float64])):
        monkeypatch.setattr(bands, "BAND_BYTES", r.choice([4, 40]) << 10)
        channels, taps = r.choice([32, 40, 48]), r.choice([1, 3])
        x = image(r, (r.choice([1, 1, 3]), 5, r.choice([29, 40]), r.choice([24, 31])), dtype, 1)
        first = [stages(r, channels, dtype)[1]] if index % 2 else []  # a padded window, which is nearly always banded
        layers, weights = zip(*first, *(r.choice(stages(r, channels, dtype)) for _ in range(r.randint(1, 2))))

        def function(x, filters, *weights, layers=layers):
            x = F.conv2d(x, filters, padding="same").relu()
            return functools.reduce(lambda x, stage: stage[0](x, stage[1]), zip(layers, weights), x)

        check(function, [x, torch.randn(channels, 5, taps, taps, dtype=dtype) / 3, *weights], cpu, scale=100)
    assert spy.called
