import copy
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotmod
from aotmod.dispatch.callee import MAX_VARIANTS
from aotmod.dispatch.catalog import MAX_BUILDS
from helpers import close, compile, counts, lenient, same_training
from layers import Block


@pytest.mark.parametrize("dynamic, backend, builds", [(None, "aten", 2), (True, "aten", 1), (True, "auto", 1)])
def test_a_stack_trains_over_sixty_shapes(dynamic, backend, builds):
    eager = nn.Sequential(*(Block(16, 2) for _ in range(3)))
    compiled = compile(copy.deepcopy(eager), dynamic=dynamic, backend=backend)
    for batch in range(2, 8):
        for length in range(2, 12):
            same_training(compiled, eager, torch.randn(batch, length, 16), tolerance=1e-3)
    assert counts() == (builds, builds)


def test_each_of_several_tensors_with_one_symbolic_layout_is_guarded(backend, monkeypatch):
    if backend == "aten":
        monkeypatch.setattr(aotmod.runtime.native.loader, "support", None)

    def total(a, b, c):
        return a + b + c

    compiled, new = compile(total, dynamic=True, backend=backend), torch.randn
    for last, traces in (
        (new(1, 3, 5), 1),
        (new(1, 4, 6), 1),
        (new(4, 1, 6).transpose(0, 1), 1),  # only the stride of the size 1 differs
        (new(1, 4, 9)[..., :6], 2),
    ):
        first, second = new(last.shape), new(last.shape)
        close(compiled(first, second, last), total(first, second, last))
        assert counts()[0] == traces
    with pytest.raises(RuntimeError, match="must match"):
        compiled(new(1, 4, 6), new(1, 4, 6), new(1, 2, 6))


def test_a_position_becomes_symbolic(backend):
    def window(x, position):
        return x[position : position + 2] * position

    compiled, x = compile(window, backend=backend), torch.randn(12)
    for position in range(10):
        close(compiled(x, position), window(x, position))
    assert counts() == (2, 2)


@pytest.mark.parametrize("dynamic", [None, False])
def test_a_counter_needs_no_new_build(dynamic):
    class Counted(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    layer = compile(Counted(2, 2), dynamic=dynamic)
    for _ in range(30):
        layer(torch.randn(2))
    assert layer.calls == 30 and counts()[1] == 1


def test_convolution_and_pooling_keep_the_length_symbolic():
    layer = nn.Sequential(nn.Conv1d(2, 2, 3), nn.MaxPool1d(3, 2, padding=1))
    compiled = compile(layer, dynamic=True)
    for length in (11, 13, 23):  # all odd, since torch 2.11 guards on whether the pool divides the length
        same_training(compiled, layer, torch.randn(2, 2, length))
    assert counts() == (1, 1)


def test_a_backend_that_needs_a_build_for_each_size_hands_over_to_aten():
    def fixing(graph_module, example_inputs):
        int(example_inputs[0])
        return graph_module

    compiled = compile(lambda x: x + 1, backend=fixing, dynamic=True)
    with pytest.warns(RuntimeWarning, match="further sizes use aten"):
        for length in range(2, 20):
            close(compiled(torch.zeros(length)), torch.ones(length))
    assert counts() == (1, MAX_BUILDS + 1)


def test_a_size_passes_for_an_int():
    def describe(x):
        n = x.shape[0]
        return x * len(x), isinstance(n, int), type(n) is int, n + 1, x.shape, x.shape == (2 * x).shape

    compiled = compile(describe, dynamic=True)
    for n in (2, 3, 4):
        x = torch.ones(n)
        assert repr(compiled(x)) == repr(describe(x))
    assert counts() == (1, 1)


def test_arithmetic_on_a_changing_int_stays_symbolic():
    def compute(x, n):
        numbers = 1 / n, n**2, n**0.5, -n % 5, n // -2, abs(n - 9), n * 0.1, math.ceil(n / 2), n << 1
        return [x * number for number in numbers]

    compiled, x = compile(compute), torch.ones(2)
    for n in (2, 3, 4, 7):
        close(compiled(x, n), compute(x, n))
    assert counts() == (2, 2)


def test_a_size_that_is_printed_or_hashed_is_specialised():
    table = {2: 0.5, 3: 0.25}
    compiled = compile(lambda x: (x * table[x.shape[0]], f"{x.shape[0]} rows"), dynamic=True)
    for n in (2, 3):
        out, text = compiled(torch.ones(n))
        assert (out[0].item(), text) == (table[n], f"{n} rows")
    assert counts()[0] == 2


def test_buckets_are_built_ahead_and_beyond_the_limit():
    layer, sizes = nn.Linear(4, 4), range(2, MAX_VARIANTS + 5)
    twins = [compile(layer, dynamic=False, example_inputs=(torch.randn(n, 4),)) for n in sizes]
    assert counts() == (len(sizes), len(sizes))
    for n in sizes:
        x = torch.randn(n, 4)
        close(twins[0](x), layer(x))
    assert counts() == (len(sizes), len(sizes))


def test_past_the_limit_old_variants_run_and_new_ones_warn_once():
    compiled, x = lenient(lambda x, scale: x * float(scale)), torch.ones(2)
    with pytest.warns(aotmod.EagerFallbackWarning, match=rf"limit of {MAX_VARIANTS} variants.*args\[1\]") as caught:
        for step in range(MAX_VARIANTS + 5):
            close(compiled(x, f"{step}.5"), x * (step + 0.5))
    close(compiled(x, "0.5"), x * 0.5)
    assert len(caught) == 1 and (aotmod.stats().builds, aotmod.stats().eager_calls) == (MAX_VARIANTS, 5)


def test_layers_do_not_use_up_each_others_allowance():
    x = torch.randn(4)
    layers = [nn.LeakyReLU(slope / 100) for slope in range(MAX_VARIANTS + 5)]
    for layer, twin in zip(layers, [compile(layer) for layer in layers]):
        close(twin(x), layer(x))
    assert counts()[1] == len(layers)


def running_sum(xs):
    total, count = xs[0] * 0, 0
    for x in xs:
        total = total.tanh() + x / (count := count + 1)
    return total


LOOP_LINE = rf"test_shapes.py:{running_sum.__code__.co_firstlineno + 2}"


def test_a_loop_whose_steps_differ_is_unrolled_a_few_times_and_then_points_to_scan():
    compiled = lenient(running_sum)
    with pytest.warns(aotmod.EagerFallbackWarning, match=rf"(?s){LOOP_LINE}.*for x in xs.*aotmod.scan") as caught:
        for length in range(2, 12):
            xs = torch.randn(length, 3)
            close(compiled(xs), running_sum(xs))
    assert len(caught) == 1 and aotmod.stats().builds == 4


@pytest.mark.parametrize("length", [900, 50_000])
def test_a_very_long_loop_is_not_built(length):
    xs = torch.randn(length, 3)
    with pytest.warns(aotmod.EagerFallbackWarning, match=rf"(?s){LOOP_LINE}.*limit of 2000 operations.*aotmod.scan"):
        close(lenient(running_sum)(xs), running_sum(xs))
    assert aotmod.stats().builds == 0


def mixed(x, y):
    if x.shape[0] % 2:
        x = x.flip(0)
    return (x * y).sum(-1), x.transpose(0, 1).reshape(-1)[::2] + 1, torch.cat([x, y.expand_as(x)])


def random_layout(rng, shape, dtype):
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    whole = (torch.randn([shape[dim] * steps[dim] + rng.choice([0, 0, 1]) for dim in order]) * 3).to(dtype)
    view = whole.permute([order.index(dim) for dim in range(len(shape))])
    return view[tuple(slice(view.shape[d] - shape[d] * steps[d], None, steps[d]) for d in range(len(shape)))]


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([None, True]))
def test_random_shapes_strides_and_dtypes_agree_with_eager(seed, dynamic):
    aotmod.reset()
    rng, compiled = random.Random(seed), compile(mixed, dynamic=dynamic)
    dtypes = rng.sample([torch.float32, torch.float64, torch.int64, torch.bfloat16], 2)
    for _ in range(6):
        shape, dtype = [rng.choice([0, 1, 2, 3, 4, 5, 6]) for _ in range(2)], rng.choice(dtypes)
        x, y = random_layout(rng, shape, dtype), random_layout(rng, [rng.choice([1, n]) for n in shape], dtype)
        close(compiled(x, y), mixed(x, y))
    assert counts()[1] > 0


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("labels", [[1, 2, -1, 0], [[3, -1, 2, 2], [0, 1, 2, -1]]])
def test_the_margin_loss_counts_only_the_labels(reduction, labels):
    loss, labels = torch.nn.MultiLabelMarginLoss(reduction=reduction), torch.tensor(labels)
    same_training(compile(loss), loss, torch.randn(labels.shape, requires_grad=True), labels)
    assert counts() == (1, 1)


def test_a_new_argument_does_not_specialise_a_length_that_changes():
    def masked(tokens, mask=None):
        return tokens * 2 if mask is None else tokens * mask

    compiled = compile(masked, backend="aten")
    for length, masks in (3, 0), (4, 0), (5, 1), (6, 1):
        given = torch.randn(1 + masks, 2, length)
        close(compiled(*given), masked(*given))
    assert counts() == (3, 3)
