"""Clocks, NumPy and the user's own generators run in links, and give what eager gives."""

import math
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import aotmod
from helpers import close, compile, counts, lenient

X = torch.arange(24.0).reshape(6, 4)


def world():
    """Seeds the global generators, and returns fresh ones of the user's, with some arrays."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    generators = dict(torch=torch.Generator().manual_seed(1), python=random.Random(2), numpy=np.random.default_rng(3))
    table = np.arange(30.0).reshape(10, 3)
    return types.SimpleNamespace(**generators, legacy=np.random.RandomState(4), table=table, step=0, kept=[])


def play(function, calls=5):
    """Everything that some calls return and leave behind, with the next draw of each generator."""
    w, seen = world(), []
    for w.step in range(calls):
        seen.append(function(w, X))
        w.table += 1
    following = [each.random() for each in (w.python, w.numpy, w.legacy, random, np.random)]
    return seen, w.kept, w.table, following, torch.rand(2), torch.rand(2, generator=w.torch)


def same(function, traces=2, calls=5, **options):
    wanted, got = play(function, calls), play(compile(function, **{"backend": "aten", **options}), calls)
    close(got, wanted, 1e-6)
    assert list(map(type, got[0])) == list(map(type, wanted[0])) and counts()[0] <= traces


DRAWS = [
    lambda w, x: x[torch.randint(6, (3,), generator=w.torch)] + torch.randn(4, generator=w.torch),
    lambda w, x: torch.rand(4) + torch.rand(4, generator=w.torch) * torch.rand(4),
    lambda w, x: torch.multinomial(x.softmax(-1), 2, generator=w.torch) + torch.randperm(2, generator=w.torch),
    lambda w, x: torch.empty_like(x).t().normal_(0, w.step + 0.5, generator=w.torch) + x.t(),
    lambda w, x: nn.init.uniform_(x.clone(), generator=w.torch),
    lambda w, x: x + torch.rand(4, generator=w.torch.manual_seed(w.step)),
    lambda w, x: x + torch.rand(4, generator=torch.Generator(x.device).manual_seed(w.step)),
    lambda w, x: torch.rand(4) * torch.rand(4, generator=torch.default_generator) - torch.rand(4),
    lambda w, x: x * w.python.gauss(0, 1) + w.python.choice([1.0, 2.0]) + random.random(),
    lambda w, x: x[random.sample(range(6), 2)[0]],
    lambda w, x: x[w.numpy.integers(6, size=2)] * w.numpy.uniform() + w.legacy.randn(),
    lambda w, x: x[np.random.permutation(6)[:2], 1:] * np.random.randint(4) * np.random.rand(2)[0],
    lambda w, x: x[torch.from_numpy(np.random.choice(np.arange(3), 2, p=[0.2, 0.3, 0.5]))],
    lambda w, x: torch.tensor(np.random.default_rng(w.step).normal(size=4), dtype=torch.float32) + x,
]
ARRAYS = [
    lambda w, x: torch.from_numpy(w.table).sum() + torch.as_tensor(w.table, dtype=torch.float32).mean(),
    lambda w, x: torch.from_numpy(w.table).mul_(2).sum() + w.table.sum(),
    lambda w, x: torch.FloatTensor(w.table[np.random.randint(len(w.table), size=4), :]).add_(1),
    lambda w, x: torch.from_numpy(w.table[:, 1]) * torch.tensor(w.table.T[0].astype(np.float32)),
    lambda w, x: torch.from_numpy(np.arange(4)) + x,
    lambda w, x: torch.from_numpy((x * w.step).t().numpy().cumsum(0)) + x.numpy(force=True).max(),
    lambda w, x: w.kept.append((x + w.step).sum().numpy()) or x[1:].numpy(),
    lambda w, x: (torch.tensor((w.table.max(), w.table.min())), torch.FloatTensor([w.table[0], w.table[2]])),
    lambda w, x: x * np.exp(-w.step / 10) - np.cos(w.step) * x + math.sqrt(w.table.max()),
    lambda w, x: np.mean([x.sum().item() + w.step, 1.0]),
    lambda w, x: w.kept.append(w.table.mean(axis=0) / 2) or [float(row.max()) for row in w.table[:2]],
    lambda w, x: torch.tensor(w.table.std()) + sum(np.divmod(w.table[0], 2)[1].tolist()),
]


@pytest.mark.parametrize("function", [*DRAWS, *ARRAYS])
def test_it_compiles_and_every_generator_ends_as_in_eager(function):
    same(function, traces=3)


@pytest.mark.parametrize("function", [DRAWS[0], DRAWS[3], DRAWS[10], ARRAYS[2]])
@pytest.mark.usefixtures("hit_path")
def test_with_kernels_and_from_the_cache(function, cache):
    same(function, backend="auto")
    aotmod.reset()
    same(function, traces=0, backend="auto")


def test_a_numpy_number_may_follow_a_schedule():
    def function(w, x):
        w.rate = getattr(w, "rate", 1.0) * np.exp(-0.1)
        return torch.add(x, x, alpha=-w.rate) if w.rate > 0 else x

    same(function, traces=4, calls=12)


def test_a_numpy_number_is_printed_as_in_eager(capsys):
    function = lambda w, x: print(f"{w.table.mean():.2f}", w.table[0], str.__mod__("%.1f", w.table.min())) or x + 1
    same(function)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:5] == lines[5:] and len(set(lines)) == 5


@pytest.mark.parametrize("has_thread", [False, True])
def test_a_branch_on_a_draw_draws_once(has_thread):
    def function(w, x):
        x = x + torch.rand(4, generator=w.torch)
        if torch.rand((), generator=w.torch) > 0.5:
            x = x * w.python.random()
        return x * w.legacy.rand() if w.numpy.random(2).sum() > 1 else x

    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    if has_thread:
        thread.start()
    try:
        same(function, traces=4, calls=12)
    finally:
        done.set()


def test_a_module_may_get_another_generator_or_array():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.rand(4, generator=self.generator) * self.scales.max()

    layer = Noisy(4, 4)
    compiled = compile(layer)
    for seed in (1, 2, 3):
        seen = []
        for run in (layer, compiled):
            layer.generator, layer.scales = torch.Generator().manual_seed(seed), np.full(seed, seed)
            seen.append([torch.autograd.grad(run(X).square().sum(), layer.weight) for _ in range(3)])
        close(*seen)
    assert counts()[0] == 1


def test_repeated_layers_may_be_given_arrays_and_hold_numpy_numbers():
    class Layer(nn.Linear):
        def forward(self, x, rows):
            return super().forward(x) * self.rate * len(rows)

    layers = nn.ModuleList(Layer(4, 4) for _ in range(5))
    for layer, rate in zip(layers, np.linspace(0.5, 1, 5)):
        layer.rate = rate

    def function(w, x):
        for count, layer in enumerate(layers, 1):
            x = layer(x, w.numpy.random(count))
        return x

    same(function)


def test_a_loop_that_ends_by_a_value_may_draw():
    def function(w, x):
        while x.sum() < 290:
            x = x + torch.rand(4, generator=w.torch) * w.numpy.random()
        return x

    same(function, traces=5)


def test_two_readings_of_a_clock_time_the_work_between_them():
    def slowly(graph, _):
        return lambda *args: time.sleep(0.02) or graph(*args)

    def function(x):
        start = time.perf_counter()
        x = x.sin()
        return x, time.perf_counter() - start, time.time_ns()

    compiled = compile(function, backend=slowly)
    for _ in range(3):
        before, (x, seconds, stamp) = time.time_ns(), compiled(X)
        assert seconds >= 0.02 and before < stamp <= time.time_ns() and x.equal(X.sin())
    assert counts() == (1, 1)


def test_an_update_is_made_once_when_a_deadline_passes_after_the_dry_run(monkeypatch):
    def function(total):
        total += 1
        return clock() > 0

    clock, total = time.monotonic, torch.zeros(())
    compiled = lenient(function, backend="aten")
    assert compiled(total) and counts() == (1, 1)
    monkeypatch.setattr("aotmod.runtime.run.randomness.has_other_threads", lambda: True)  # so a dry run comes first
    readings = iter([1.0])
    monkeypatch.setattr(time, "monotonic", lambda: next(readings, -1.0))
    assert not compiled(total) and total == 2


@pytest.mark.parametrize(
    "cause, function",
    [
        ("changes a NumPy array in place", lambda w, x: w.table.__setitem__(0, 1.0) or x),
        ("changes a NumPy array in place", lambda w, x: np.add(w.table, 1, out=w.table).sum() * x),
        ("changes a NumPy array in place", lambda w, x: np.random.rand(2).sort() or x),
        ("shares with a NumPy array", lambda w, x: torch.from_numpy(w.table[0]).add_(1) * 1),
        ("shares with a NumPy array", lambda w, x: (torch.from_numpy(a := np.zeros(2)), a.fill(1))[0]),
        ("shares with a NumPy array", lambda w, x: ((y := x * 1).numpy(), y.add_(1))[0]),
        ("passes a float64", lambda w, x: torch.tensor((w.table.max(), 1.0))),
        ("cannot trace", lambda w, x: x * {0: 1, 1: 2}[w.numpy.integers(2)]),
        ("cannot draw again", lambda w, x: np.random.shuffle(order := np.arange(6)) or x[order]),
        ("cannot draw again", lambda w, x: random.choice(lists := [[], []]).append(1) or lists),
        ("cannot draw again", lambda w, x: w.python.sample([(0, w.kept)], k=1)[0][1].append(1) or x),
        ("cannot draw again", lambda w, x: random.choice([x.shape, x.t().shape]).numel() * x),
        ("a new object", lambda w, x: x * (np.asarray(w.table) is w.table)),
        ("cannot draw again", lambda w, x: torch.rand(4, generator=w.torch, out=torch.empty(4))),
    ],
)
def test_what_a_link_cannot_repeat_runs_eagerly(cause, function):
    with pytest.warns(aotmod.EagerFallbackWarning, match=cause):
        close(play(lenient(function, backend="aten")), play(function))
