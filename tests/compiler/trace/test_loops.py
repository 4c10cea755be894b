"""A plain Python loop becomes one loop for every length, or is unrolled. Either way it gives eager's results."""

import copy
import functools
import gc
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotmod
from aotmod import twin
from aotmod.runtime.native import loader
from helpers import close, compile, counts, gradients, is_fused, lenient, pair, same_training
from recurrent import Spike


class Looping(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.cell, self.head = body, nn.Linear(4, 4), nn.Linear(4, 4)
        self.decay = 0.9

    def forward(self, xs):
        return self.body(self, xs)

    def step(self, x, h):
        return (x + self.cell(h)).tanh()


def steps_of(compiled):
    """How many bodies of loops the last variant has."""
    return sum(len(build.computation.steps) for build in twin.site_of(compiled).finder.variants[-1].chain.builds)


def zeros(xs):
    return xs.new_zeros(xs.shape[1:])


def over_range(self, xs):
    h, outs = zeros(xs), []
    for t in range(len(xs)):
        h = self.step(xs[t], h)
        outs.append(h)
    return torch.stack(outs, -1), h


def from_no_state(self, xs):
    h = None
    for x in xs:
        h = x if h is None else self.step(x, h)
    for x in xs.split(1, dim=0):
        h = self.step(x[0], h)
    return h


def backwards_into_a_tensor(self, xs):
    last, out, n = 0, torch.zeros_like(xs), xs.shape[0]
    for t in reversed(range(n)):
        following = 0 if t == n - 1 else xs[t + 1]
        out[t] = last = self.cell(xs[t]) + following + self.decay * last
    return out


def inserting_at_the_front(self, xs):
    total, returns = zeros(xs), []
    for x in reversed(xs.unbind()):
        total = x + 0.5 * total
        returns.insert(0, self.head(total))
    return torch.cat(returns, 1)


def both_ways(self, xs):
    h, back, inputs = zeros(xs), [], xs.transpose(0, 1).unbind(1)
    for t in range(len(inputs) - 1, -1, -1):
        back += [h := self.step(inputs[t], h)]
    outs = []
    for x, b in zip(inputs, back[::-1]):
        outs.append(h := self.step(x * b, h))
    return torch.stack(outs), back[-1]


def summing_in_place(self, xs):
    h, loss, parts = zeros(xs), 0, []
    for t, x in enumerate(xs, 1):
        h = self.step(x, h)
        loss += h.square().mean() * self.decay**t
        parts.append(h.sum() / t)
    return loss, sum(parts)


def looking_back(self, xs):
    states = [zeros(xs), xs[0]]
    for x in xs:
        states.append(self.step(x, states[-1]) - 0.5 * states[-2])
    return torch.stack(states[1:])


def with_a_delay(self, xs):
    a, b = zeros(xs), zeros(xs)
    for x in xs:
        a, b = b, self.step(x, a)
    return a


def using_the_last_step_afterwards(self, xs):
    h = zeros(xs)
    for t in range(len(xs)):  # noqa: B007
        out = self.head(h := self.step(xs[t], h))
    return out / (t + 1)


def keeping_state_on_the_module(self, xs):
    self.h = first = self.head(xs[0])
    for x in xs:
        self.h = self.step(x, self.h) + first
    return self.h


def with_masks_and_windows(self, xs):
    h, lengths, batch = zeros(xs), torch.tensor([2, 5, 99])[:, None], xs.transpose(0, 1)
    for t in range(1, batch.size(1)):
        h = torch.where(t < lengths, self.step(batch[:, t : t + 1].squeeze(1) - batch[..., t - 1, :], h), h)
    return h


def at_every_other_step(self, xs):
    h = zeros(xs)
    for t in range(0, len(xs), 2):
        h = self.step(xs[t] + xs[t // 2] + xs[t - 1], h)
    return h


def with_no_input(self, xs):
    h = xs.mean(0)
    for _ in range(len(xs)):
        with torch.no_grad():
            scale = h.abs().mean()
        h = h + 0.1 * self.cell(h).tanh() / (1 + scale)
    return h


def with_dropout(self, xs):
    outs = [xs[0] * 0]
    for _ in range(2):
        h = zeros(xs)
        for x in xs:
            h = self.step(F.dropout(x, 0.5), h)
        outs.append(h + torch.rand(4))
    return torch.stack(outs)


def reading_a_value_afterwards(self, xs):
    h = over_range(self, xs)[1]
    return h * 2 if h.abs().max() < 5 else h


def spiking(self, xs):
    level, spikes = zeros(xs), []
    for x in xs:
        level = 0.9 * level + self.cell(x) - Spike.apply(level - 1).detach()
        spikes.append(Spike.apply(level - 1))
    return torch.stack(spikes)


def in_comprehensions(self, xs):
    h, rows = sum(x.sin() for x in xs) / 9, [self.cell(x) * sum([x[i] for i in range(2)]) for x in xs]
    return torch.stack([h := self.step(row, h) * (t + 1) / len(xs) for t, row in enumerate(rows)]), h


ROLLED = [
    *(over_range, from_no_state, backwards_into_a_tensor, inserting_at_the_front, both_ways, summing_in_place),
    *(looking_back, with_a_delay, using_the_last_step_afterwards, keeping_state_on_the_module, with_masks_and_windows),
    *(at_every_other_step, with_no_input, with_dropout, reading_a_value_afterwards, spiking, in_comprehensions),
]


def agree(compiled, eager, length, training=True):
    xs, seen = torch.randn(length, 3, 4, requires_grad=training), []
    for module in (compiled, eager):
        torch.manual_seed(length)
        with torch.set_grad_enabled(training):
            out = module(xs)
        seen.append((out, gradients(out, module, xs) if training else None, torch.rand(1)))
    close(*seen)


@pytest.mark.parametrize("body", ROLLED)
def test_one_loop_serves_every_length(body):
    compiled, eager = pair(Looping(body), dynamic=True)
    for length in (12, 9, 20, 41):
        agree(compiled, eager, length)
    assert counts()[0] <= 1 + (body is keeping_state_on_the_module) and steps_of(compiled)
    for length in (1, 2, 3):
        agree(compiled, eager, length, training=False)


@pytest.mark.parametrize("body", [over_range, summing_in_place, with_dropout, spiking])
def test_a_loop(body):
    compiled, eager = pair(Looping(body), dynamic=True)
    for length in (12, 9, 41):
        agree(compiled, eager, length)
    assert counts() == (1, 1) and is_fused(compiled) and steps_of(compiled)


def test_no_python_runs_between_two_iterations(monkeypatch):
    compiled, eager = pair(Looping(over_range))
    agree(compiled, eager, 40)
    calls, run_loop = [], loader.support.run_loop
    monkeypatch.setattr(loader.support, "run_loop", lambda *args: calls.append(1) or run_loop(*args))
    agree(compiled, eager, 40)
    assert len(calls) == 2  # forward and backward


@pytest.mark.parametrize("length, is_rolled", [(31, False), (32, True), (3000, True)])
def test_a_long_loop_of_a_fixed_length_is_rolled(length, is_rolled):
    compiled, eager = pair(Looping(from_no_state))
    agree(compiled, eager, length, training=False)
    assert bool(steps_of(compiled)) == is_rolled


def test_a_huge_loop_is_rolled():
    compiled, rows = compile(lambda rows: torch.stack([row * 2 for row in rows])), torch.randn(300_000, 2)
    close(compiled(rows), rows * 2)
    assert counts() == (1, 1) and steps_of(compiled)


def test_a_long_range_is_still_a_range():
    def body(self, xs):
        numbers, rows = range(len(xs)), xs.unbind()
        picked = [rows[t] for t in numbers if t % 7 == 0]
        match rows:
            case (first, *_):
                picked.append(first * isinstance(numbers, range))
        for t in range(40):
            xs = xs + [0.5, 0.25][t % 2]
        return torch.stack(picked), xs

    compiled, eager = pair(Looping(body))
    agree(compiled, eager, 36)
    assert counts()[0] == 1 and not steps_of(compiled)


def test_custom_functions_that_differ_only_in_their_backward_are_not_rolled():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor, None

    def body(self, xs):
        h = xs[0]
        for t in range(len(xs)):
            h = Scaled.apply(h + xs[t], 1 + t / 100)
        return h

    compiled, eager = pair(Looping(body), backend="aten")
    agree(compiled, eager, 33)
    assert counts()[0] == 1 and not steps_of(compiled)


@pytest.mark.parametrize(
    "body",
    [
        lambda self, xs: torch.stack(tuple(x * 2 for x in xs)),
        lambda self, xs: sum(xs[0] * (x > 0).sum() if t else xs[0] for t, x in enumerate(xs)),
        lambda self, xs: torch.stack(list({t: xs[t] * 2 for t in range(len(xs))}.values())),
        lambda self, xs: torch.stack([row * 2 for x in xs for row in x]),
        lambda self, xs: torch.stack([x * 2 for t, x in enumerate(xs) if t != 7]),
        lambda self, xs: torch.stack([[x * 2] for x in xs][-1]),
    ],
)
def test_other_comprehensions_are_unrolled(body):
    compiled, eager = pair(Looping(body), backend="aten")
    agree(compiled, eager, 33)
    assert counts()[0] == 1 and not steps_of(compiled)


def test_a_branch_on_the_index_is_checked_at_each_length():
    def body(self, xs):
        h = zeros(xs)
        for t in range(len(xs)):
            h = self.step(xs[t], h) * (3 if t == 14 else 1)
        return h

    compiled, eager = pair(Looping(body), dynamic=True)
    agree(compiled, eager, 9)
    assert steps_of(compiled)
    agree(compiled, eager, 20)
    assert counts()[0] == 2 and not steps_of(compiled)


def remembering_the_last_input(self, xs):
    h = last = zeros(xs)
    for x in xs:
        h, last = self.step(x - last, h), x
    return h, last, xs


def returning_the_last_state_twice(self, xs):
    h, outs = zeros(xs), []
    for x in xs:
        outs.append(h := self.step(x, h))
    return torch.stack(outs), outs[-1], h


def remembering_through_two_loops(self, xs):
    h, last, _ = remembering_the_last_input(self, xs)
    g = row = torch.zeros(4)
    for x in last:
        g, row = self.step(x - row, g), x
    return h + g, row, xs


def appending_one_tensor(self, xs):
    h, same, outs = zeros(xs), xs[0] * 2, []
    for x in xs:
        h = self.step(x, h)
        outs.append(same)
    return h, outs[0], outs[-1]


SHARING = remembering_the_last_input, returning_the_last_state_twice, remembering_through_two_loops


@pytest.mark.parametrize("body", [*SHARING, appending_one_tensor])
@torch.no_grad()
def test_results_of_a_loop_share_memory_where_eagers_do(body):
    compiled, eager = pair(Looping(body))
    xs = torch.randn(40, 36, 4)
    seen = [module(xs.clone()) for module in (compiled, eager)]
    for results in seen:
        results[1].add_(1)
    close(*seen)
    assert bool(steps_of(compiled)) == (body in SHARING)


def test_a_double_backward_passes_through_a_loop(backend):
    compiled, eager = pair(Looping(with_no_input), backend=backend)
    xs, seen = torch.randn(33, 3, 4, requires_grad=True), []
    for module in (compiled, eager):
        (slope,) = torch.autograd.grad(module(xs).square().sum(), xs, create_graph=True)
        seen.append(gradients(slope, module, xs))
    close(*seen, 1e-3)
    assert steps_of(compiled)


def test_a_training_step_holds_a_loop():
    def make(compile):
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(xs):
            optimizer.zero_grad()
            model(xs).square().mean().backward()
            optimizer.step()

        return model, compile(step)

    first = Looping(with_a_delay)
    (ours, compiled), (theirs, eager) = make(functools.partial(compile, dynamic=True)), make(lambda step: step)
    for length in (9, 14, 30):
        compiled(xs := torch.randn(length, 3, 4)), eager(xs)
    close(ours.state_dict(), theirs.state_dict())
    assert counts()[0] == 2 and steps_of(compiled)


ODDITIES = [
    "h = h * 2 if t == 0 else h",
    "h = h + 1 if t == 5 else h",
    "h = h - 1 if t % 3 == 2 else h",
    "h = -h if t == n - 1 else h",
    "if t > 6: break",
    "if t == 1: continue",
    "if t == 10: return h",
    "if h.sum() > 9: break",
    "h = torch.cat([h, h[:1]]) if t == 2 else h",
    "memory = torch.cat([memory, h[:1]])",
    "count += 1",
    "h = h * (0.5 if count > 3 else 1.0)",
    "h = h + len(outs)",
    "h = h + outs[-1].mean() if outs else h",
    "h = h + outs[0].mean() if outs else h",
    "h = h + t",
    "h = h + earlier; earlier = t",
    "outs.append(h.mean(0))",
    "outs.append(total)",
    "total += h.mean(0)",
    "total = total.detach() + 1",
    "ticks = ticks + 1; h = h * 2 if ticks > 4 else h",
    "first = h if first is None else first",
    "pair.reverse(); pair[0] = pair[0] + h.mean()",
    "rows[t] = h[0]",
    "h = h + rows[t - 1]",
    "kept = x",
    "h = h + next(numbers)",
]
ENDINGS = ["", "h = h + t", "h = h + x.sum()", "h += 1", "total += 1", "kept += 1", "h = h * count"]
PROGRAM = """
def body(self, xs):
    xs, n, count, earlier, first, outs = xs * 1, len(xs), 0, 0, None, []
    h, memory, total, ticks = xs.new_zeros(3, 4), xs[0, :1], xs.new_zeros(4), torch.tensor(0)
    pair, rows, kept = [xs.new_zeros(()), xs.new_ones(())], xs.new_zeros(n, 4), xs[0] * 1
    numbers = iter([1, 1, 1, 1, 1, *range(99)])
    for t in range(n):
        h = self.step((x := xs[t])[0], h)
        {}
    {}
    rest = memory.sum(), total, *pair, rows, kept, xs, h if first is None else first
    return h, torch.stack(outs) if outs else h, *rest
"""


@settings(max_examples=40)
@given(st.lists(st.sampled_from(ODDITIES), min_size=1, max_size=3), st.sampled_from(ENDINGS))
def test_a_loop_with_odd_steps_matches_eager(oddities, ending):
    check_odd_loop(oddities, ending)


def test_a_loop_that_advances_an_iterator_is_unrolled():
    assert not steps_of(check_odd_loop(["h = h + next(numbers)"], ""))


def check_odd_loop(oddities, ending):
    aotmod.reset()
    exec(PROGRAM.format("\n        ".join(oddities), ending), scope := {"torch": torch})
    eager = Looping(scope["body"])
    compiled = lenient(copy.deepcopy(eager), dynamic=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", aotmod.EagerFallbackWarning)
        for length in (5, 12):
            agree(compiled, eager, length, training=False)
    return compiled


RECURRENT = {
    "LSTM": lambda: nn.LSTM(4, 5, 2, batch_first=True, dropout=0.3, bidirectional=True, proj_size=2),
    "GRU": lambda: nn.GRU(4, 5, bias=False),
    "tanh": lambda: nn.RNN(4, 5, 2),
    "relu": lambda: nn.RNN(4, 5, nonlinearity="relu", bidirectional=True),
}


class Flat(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, xs):
        self.layer.flatten_parameters()
        out, state = self.layer(xs.transpose(0, 1) if self.layer.batch_first else xs)
        return out, *(state if isinstance(state, tuple) else [state])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_takes_any_length_with_one_build(name):
    compiled, eager = pair(Flat(RECURRENT[name]()))
    for length in (5, 2, 200):
        agree(compiled, eager, length)
    assert counts() == (1, 1) and steps_of(compiled)


def test_a_gru_needs_no_build_for_a_long_sequence():
    compiled, eager = pair(Flat(nn.GRU(4, 16)))
    for length in (5, 2000):
        same_training(compiled, eager, torch.randn(length, 3, 4), tolerance=1e-3)
    assert counts() == (1, 1) and is_fused(compiled)


def test_ctrl_c_ends_a_long_loop(hit_path, ctrl_c):
    def solve(x, steps):
        for _ in range(steps):
            x = (x @ weight).tanh()
        return x

    weight, compiled, x = torch.randn(256, 256) / 16, compile(solve, dynamic=True), torch.randn(256, 256)
    for steps in (39, 40):  # the second makes it a symbol, so that the signal meets the loop and not a trace
        close(compiled(x, steps), solve(x, steps), 1e-2)
    gc.collect()  # Python drops a KeyboardInterrupt that meets a `__del__`
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        compiled(x, 100_000)  # which would take half a minute
    assert time.process_time() - start < 8
    assert counts() == (2, 2)


def _kept_by_for(x, weight):
    kept = [x * 1]
    for _ in range(40):
        kept.append(kept[-1] * weight)
    return kept


def _kept_by_while(x, weight):
    kept = [x * 1]
    while kept[-1].sum() > 2:
        kept.append(kept[-1] * weight)
    return kept


@pytest.mark.parametrize("keep", [_kept_by_for, _kept_by_while, lambda x, weight: [t * weight for t in x.repeat(9)]])
@pytest.mark.parametrize("inside, index", [(False, 2), (False, -1), (True, 2)])
@pytest.mark.filterwarnings("ignore:.*differentiates across a read")
def test_a_loss_depends_on_an_item_of_a_loops_list(keep, inside, index):
    def gradient(loss, item):
        return torch.autograd.grad(loss, item, materialize_grads=True)

    def function(x, weight):
        kept = keep(x, weight)
        pair = torch.stack(kept).sum(), kept[index]
        return gradient(*pair) if inside else pair

    inputs, finish = (torch.ones(4), torch.tensor(0.9, requires_grad=True)), (lambda each: each) if inside else gradient
    close(finish(*lenient(function, backend="aten")(*inputs)), finish(*function(*inputs)))


@pytest.mark.parametrize("keep", [_kept_by_for, _kept_by_while])
@pytest.mark.parametrize("ask", [lambda kept: kept[2] is kept[2], lambda kept: kept[-1] is kept[len(kept) - 1]])
def test_an_item_of_a_loops_list_is_itself(keep, ask):
    def function(x, weight):
        kept = keep(x, weight)
        return torch.stack(kept).sum(), ask(kept)

    inputs = torch.ones(4), torch.tensor(0.9)
    close(compile(function, backend="aten")(*inputs), function(*inputs))


def test_a_loop_too_long_to_index_unseen_is_rolled(monkeypatch):
    def solve(x):
        for _ in range(3000):  # too many to unroll
            x = x.cos()
        return x

    monkeypatch.setattr("aotmod.compiler.trace.loops.for_loops.HUGE", 100)
    close(compile(solve, backend="aten")(torch.ones(2)), solve(torch.ones(2)))
