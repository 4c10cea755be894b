"""A loop that ends by the values of tensors takes one trace for any number of rounds, and gives eager's results."""

import copy
import itertools
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import aotmod
from aotmod import twin
from aotmod.plan.collector import collector_paused
from helpers import close, compile, counts, gradients, is_fused, lenient, pair, python_calls


def loops_of(compiled):
    """How many loops each variant has."""
    variants = twin.site_of(compiled).finder.variants
    return [sum(link.operation == "loop" for link in variant.plan.links) for variant in variants]


class Shrinking(nn.Module):
    """Each step roughly halves its input, so the size of the input decides the number of rounds."""

    def __init__(self, body):
        super().__init__()
        self.body, self.cell, self.unused = body, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.body(self, x)

    def step(self, x):
        return x * (0.5 + 0.01 * self.cell(x).tanh())


def with_the_test_first(self, x):
    while x.abs().max() > 1:
        x = self.step(x)
    return x


def with_a_break(self, x):
    while True:
        new = self.step(x)
        if (new - x).norm() < 1:
            break
        x = new
    return x, new


def with_a_limit(self, x):
    for rounds in range(100):  # noqa: B007
        x = self.step(x)
        if torch.allclose(x, x * 0, atol=1):
            break
    return x * rounds, rounds


def returning_from_a_short_range(self, x):
    for i in range(1, 28):
        x = self.step(x) + 0.1 / i
        if x.abs().max() < 1:
            return x
    raise RuntimeError("it has not converged")


def with_python_numbers(self, x):
    error, count, total, rate = float("inf"), 0, 0, 1.0
    while error > 1 and count < 50:
        x = self.step(x) + 0.01 * rate
        error = x.abs().max().item()
        total = total + x.mean().item()
        count += 1
        rate *= 0.9
    return x, error, count, total


def updating_in_place(self, x):
    x, steps = x.clone(), torch.tensor(0)
    while x.abs().max() > 1:
        x *= 0.5
        steps += 1
    return x, steps


def updating_between_two_tests(self, x):
    with torch.no_grad():
        x, seen = x.clone(), torch.zeros(())
        while x.isfinite().all():
            x.mul_(0.5), seen.add_(1)
            if x.abs().max() < 1:
                break
    return x, seen


def filling_rows(self, x):
    rows, count = x.new_zeros(30, 4), 0
    while x.abs().max() > 1:
        rows[count] = x = self.step(x)
        count += 1
        assert x.isfinite().all()
    return rows


def with_a_delay(self, x):
    older = old = x
    while x.abs().max() > 1:
        older, old, x = old, x, self.step(x) + 0.01 * older
    return older


def _is_small(x):
    return x.abs().max().item() < 1


def keeping_state_on_the_module(self, x):
    self.state = {"x": x}
    while not _is_small(self.state["x"]):
        self.state = {"x": self.step(self.state["x"])}
    return self.state["x"]


def with_its_state_on_the_stack(self, x):
    while x.abs().max().item() > 1:
        x = self.step(x)
    while True:
        x = torch.mul(x, 0.5 if (large := bool(x.abs().max() > 0.01)) else 1.0)
        if not large:
            return x


def with_noise(self, x):
    while x.abs().max() > 1:
        x = self.step(x) + 0.01 * torch.randn(4)
    return x


def with_a_mask(self, x):
    share = x.sign().sum().item()
    while x.abs().max() > 1:
        large = x[x >= x.mean()]
        x = self.step(x) + share / 2000 * large.sum()
    return x


def with_a_derivative(self, x):
    x = x.detach()
    while x.abs().max() > 1:
        with torch.enable_grad():
            (slope,) = torch.autograd.grad((x := x.detach().requires_grad_()).square().sum(), x)
        x = (x - 0.25 * slope).detach()
    return self.cell(x)


def with_a_loop_inside(self, x):
    while x.abs().max() > 1:
        for _ in range(40):
            x = x * 0.98
        x = x + 0.01 * self.cell(x).tanh()
    return x


def with_a_while_inside(self, x):
    while x.abs().max() > 1:
        y = x / x.abs().max() * 100
        while y.abs().max() > 1:
            y = self.step(y)
        x = self.step(x) + 0.01 * y
    return x


def reading_values_afterwards(self, x):
    rounds = 0
    while x.abs().max() > 1:
        x, rounds = self.step(x), rounds + 1
    return x.repeat(rounds) if x.abs().max() > 0.4 else x


def stacking_its_states(self, x):
    states = [x]
    while states[-1].abs().max() > 1 and len(states) < 50:
        states.append(self.step(states[-1]))
    return torch.stack(states), torch.cat(states), sum(states), states[2 % len(states)] * 1


def returning_its_history(self, x):
    history = []
    for _ in range(100):
        history.append(((x := self.step(x)), error := x.abs().max().item()))
        if error < 1:
            break
    return x, history


def counting_without_end(self, x):
    for rounds in itertools.count(1):
        if (x := self.step(x)).abs().max() < 1:
            return x, rounds


ROLLED = [
    counting_without_end,
    *(with_the_test_first, with_a_break, with_a_limit, returning_from_a_short_range, with_python_numbers),
    *(updating_in_place, updating_between_two_tests, filling_rows, with_a_delay, keeping_state_on_the_module),
    *(with_its_state_on_the_stack, with_noise, with_a_mask, with_a_derivative, with_a_loop_inside),
    *(with_a_while_inside, reading_values_afterwards, stacking_its_states, returning_its_history),
]


def agree(compiled, eager, size, training=True):
    x, seen = (torch.tensor([1.0, -0.7, 0.4, 0.9]) * size).requires_grad_(training), []
    for module in (compiled, eager):
        torch.manual_seed(0)
        with torch.set_grad_enabled(training):
            out = module(x)
        tensors = [t for t in tree_leaves(out) if torch.is_tensor(t) and t.requires_grad]
        seen.append((out, gradients(tensors, module, x) if tensors else None, torch.rand(1)))
    close(*seen, 1e-3)


@pytest.mark.parametrize("body", ROLLED)
def test_one_trace_serves_any_number_of_rounds(body):
    compiled, eager = pair(Shrinking(body), backend="aten")
    for size in (700, 100, 30_000, 2000):
        agree(compiled, eager, size)
    assert counts()[0] == 1 and all(loops_of(compiled))
    for size in (0.5, 1.5):
        agree(compiled, eager, size)


@pytest.mark.parametrize("body, training", [(with_the_test_first, True), (with_a_break, False), (with_a_limit, False)])
def test_a_loop_runs_fused_kernels(body, training, hit_path):
    compiled, eager = pair(Shrinking(body))
    for size in (700, 3, 30_000, 6):
        agree(compiled, eager, size, training)
    assert counts() == (1, 1) and is_fused(compiled) and loops_of(compiled) == [1]


def newton(a):
    x = a
    while (x * x - a).abs().max() > 1e-6 * a.max():
        x = (x + a / x) / 2
    return x


def test_no_python_runs_between_two_rounds():
    compiled, few, many = compile(newton), torch.full((4,), 9.0), torch.full((4,), 1e12)
    for a in (few, many, many):
        close(compiled(a), newton(a))
    assert python_calls(compiled, few) == python_calls(compiled, many) and counts() == (1, 1)


def test_long_runs_between_odd_rounds_are_each_a_loop():
    def solve(x, stops):
        kept = x
        for stop in stops:
            x = x * 0.99 + 1
            kept = kept + x if stop else kept
        return kept

    compiled, stops = compile(solve, backend="aten"), torch.arange(1, 161) % 40 == 0
    close(compiled(x := torch.randn(3), stops), solve(x, stops))
    assert loops_of(compiled) == [4]


def test_a_loop_that_makes_no_round_returns_its_argument():
    compiled, ones = compile(newton, backend="aten"), torch.ones(4)
    compiled(ones * 100)
    assert compiled(ones) is ones


def test_k_means_by_masks_takes_one_trace():
    def k_means(points, centres):
        centres = centres.clone()
        for _ in range(100):
            labels, before = torch.cdist(points, centres).argmin(1), centres.clone()
            for k in range(len(centres)):
                if (labels == k).any():
                    centres[k] = points[labels == k].mean(0)
            if torch.equal(centres, before):
                break
        return centres, labels

    compiled = compile(k_means, backend="aten")
    for points in torch.randn(4, 80, 2):
        close(compiled(points, points[:3].clone()), k_means(points, points[:3].clone()))
    assert counts()[0] == 1 and loops_of(compiled) == [1]


def test_a_training_step_holds_a_loop_and_a_loop_holds_training_steps():
    def make(compile):
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        def fit(x):
            for steps in range(500):  # noqa: B007
                optimizer.zero_grad()
                (loss := model.cell(x.tanh()).square().sum()).backward()
                optimizer.step()
                if loss < 1e-3:
                    break
            optimizer.zero_grad()
            (model(x)[1] - 1).square().sum().backward()
            optimizer.step()
            return steps

        return model, compile(fit)

    first = Shrinking(with_a_break)
    (ours, compiled), (theirs, eager) = make(lambda fit: compile(fit, backend="aten")), make(lambda fit: fit)
    for x in torch.randn(4, 4) * 1000:
        assert compiled(x) == eager(x)
    close(ours.state_dict(), theirs.state_dict())
    assert counts()[0] <= 2 and set(loops_of(compiled)) == {2}


def test_an_infinite_slope_in_the_round_that_is_not_used_gives_no_nan():
    def solve(x):
        while True:
            new = x - 1 + 0 * (x - 1).sqrt()
            if new.max() < 0.5:
                return x
            x = new

    compiled = compile(solve, backend="aten")
    for start in (5.0, 8.0):
        x = torch.tensor([start], dtype=torch.float64, requires_grad=True)
        close(*(gradients(function(x), x) for function in (compiled, solve)))
    assert loops_of(compiled) == [1]


def test_hooks_and_second_derivatives_pass_through_a_loop(backend):
    compiled, eager = pair(Shrinking(with_a_break), backend=backend)
    x, seen = torch.tensor([100.0, 20, -3, 4], requires_grad=True), []
    for module in (compiled, eager):
        old, new = module(x)
        slopes = torch.autograd.grad(new.square().sum(), [x, old], create_graph=True)
        seen.append((slopes, gradients(slopes, module, x)))
    close(*seen)
    assert loops_of(compiled) == [1]


def test_an_error_in_a_late_round_is_eagers_and_leaves_eagers_state():
    def chase(table, at, visits):
        while at.item() > 0:
            visits += 1
            at = table[at]
        return at

    compiled, start = lenient(chase), torch.tensor([5])
    close(compiled(torch.arange(-1, 6), start, torch.zeros(1)), torch.tensor([0]))
    with pytest.raises(IndexError, match="index 99 is out of bounds"):
        compiled(torch.tensor([0, 0, 99, 2, 3, 4, 5]), start, visits := torch.zeros(1))
    assert visits == 5 and loops_of(compiled) == [1]


def test_one_trace_serves_any_size_and_is_explained():
    compiled = compile(newton, dynamic=True)
    for a in (torch.rand(5) * 100 + 9, torch.rand(70) * 1e5 + 9):
        with torch.inference_mode():
            close(compiled(a), newton(a))
    assert (
        counts() == (1, 1) and is_fused(compiled) and "newton" in str(aotmod.explain(compiled, graph=True, code=True))
    )


def test_a_loop_is_stored(cache):
    a = torch.full((4,), 100.0)
    for _ in range(2):
        aotmod.reset()
        close(compile(newton)(a := a * 100), newton(a))
    assert counts() == (0, 0)


@pytest.mark.parametrize("training", [False, True])
def test_ctrl_c_ends_an_endless_loop(hit_path, ctrl_c, training):
    def count(x, step):
        while x.sum() < 10:
            x = x + step
        return x

    compiled, x = compile(count), torch.zeros(2, requires_grad=training)
    close(compiled(x, torch.ones(2)), count(x, torch.ones(2)))
    with collector_paused(), pytest.raises(KeyboardInterrupt):  # Python ignores an error in a weakref's callback
        ctrl_c.start()
        compiled(x, torch.zeros(2))
    assert counts() == (1, 1)


HEADERS = ["while x.abs().max() > 1:", "while True:", "for i in range(25):", "for _ in [0] * 5:", "for i in range(40):"]
ODDITIES = [
    "n += 1",
    "n += 1; x = x * (2 if n == 3 else 1)",
    "n = 1 - n; x = x + 0.01 * [1, 2][n % 2]",
    "x = x + 0.01 * i",
    "x = x + 0.01 * next(numbers)",
    "if x[0] < 9: y = y + 1",
    "if i == 4: break",
    "if x.sum() > 50 and i < 3: continue",
    "y, z = z, y",
    "y = x",
    "z = y.detach(); y = y + x",
    "y = x[:]",
    "total += x.detach()",
    "kept.append(x)",
    "kept[0] = x.sum().item()",
    "kept.reverse()",
    "n += 1; kept[1] += (3 if n == 1 else 1) * x.sum().item()",
    "changed = (x > 0).sum().item(); x = x + changed / 100",
    "kept.append(kept[-1] + x.sum().item())",
    "kept.append(total); total += 1",
    "kept.append(y := y + 1); x = x + len(kept) / 100",
    "n = n + (x > 0).sum().item()",
    "y = y + (n + 1) * x.sum().item(); n += 1",
    "z = z * 2 + float(x[0] > -1e9)",
    "text = f'{x.sum().item():.0f}' if text is None else text",
]
ENDINGS = ["", "y += 1", "total += 1", "x = x * i", "z = z + n", "x = x if x.sum() > 1 else -x"]
PROGRAM = """
def body(self, x):
    x, y, z, total, kept, text = x * 1, x * 0, x * 2, torch.zeros(4), [0.0, 1.0], None
    i = n = 0
    numbers = iter([1, 1, 1, 1, *range(99)])
    {}
        {}
        x = self.step(x)
        if x.abs().max() < 1: break
        {}
    {}
    return x, y, z, total, n, kept, float(text or 0)
"""


@pytest.mark.exhaustive
@settings(max_examples=100)
@given(*map(st.sampled_from, (HEADERS, ["", *ODDITIES], ["", *ODDITIES], ENDINGS)), st.booleans())
def test_a_loop_with_odd_rounds_matches_eager(header, before, after, ending, training):
    check_odd_loop(header, before, after, ending, training)


@pytest.mark.parametrize(
    "before, after",
    [
        ("n += 1; kept[1] += (3 if n == 1 else 1) * x.sum().item()", ""),
        ("n = n + (x > 0).sum().item()", "n = 1 - n; x = x + 0.01 * [1, 2][n]"),
    ],
)
def test_a_number_that_waits_on_the_interpreters_stack_may_differ_from_round_to_round(before, after):
    check_odd_loop("for i in range(25):", before, after, "", training=False)


def check_odd_loop(header, before, after, ending, training):
    aotmod.reset()
    if "continue" in before and "for i" not in header:
        before = ""
    training = training and ending != "y += 1"  # eager's backward may need y
    exec(PROGRAM.format(header, before, after, ending), scope := {"torch": torch})
    eager = Shrinking(scope["body"])
    compiled = lenient(copy.deepcopy(eager), backend="aten")
    with warnings.catch_warnings():
        warnings.simplefilter("error", aotmod.EagerFallbackWarning)
        for size in (40, 6, 200):
            agree(compiled, eager, size, training)
    return compiled
