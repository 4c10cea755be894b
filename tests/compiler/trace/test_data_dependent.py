"""Code that reads values: its branches, its unbacked sizes, its volatile floats and what it prints."""

import copy
import logging
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import aotmod
from aotmod.dispatch import callee
from helpers import close, compile, counts, gradients, is_fused, lenient, pair, same_training


class Gate(nn.Module):
    """It draws, updates and writes before it knows its branch."""

    def __init__(self):
        super().__init__()
        self.norm, self.left, self.right, self.calls = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4), []

    def forward(self, x):
        h = F.dropout(self.norm(x), 0.5)
        self.calls.append("start")
        if x.mean() > 0:
            return self.left(h)
        self.calls.append("right")
        return self.right(h) + torch.rand(4)


def signed(*signs):
    return [torch.randn(6, 4) + 3 * sign for sign in signs]


def test_a_guard_failure_leaves_no_mark_of_the_wrong_branch(backend):
    compiled, eager = pair(Gate(), backend=backend)
    for seed, x in enumerate(signed(1, -1, 1, 1, -1, -1, 1)):
        seen = []
        for module in (compiled, eager):
            torch.manual_seed(seed)
            out = module(x)
            seen.append([out, gradients(out, module), module.state_dict(), torch.get_rng_state()])
        close(*seen)
    assert compiled.calls == eager.calls and counts()[0] == 2
    assert backend == "aten" or is_fused(compiled)


def test_a_branch_protects_the_index_after_it(backend):
    def pick(table, index):
        return table[index] if index.max() < len(table) else table.new_zeros(len(index))

    compiled, table = compile(pick, backend=backend), torch.randn(5)
    for index in ([0, 4], [1, 10**9], [3, 2], [7, 0]):
        close(compiled(table, torch.tensor(index)), pick(table, torch.tensor(index)))
    assert counts()[0] == 2


def test_a_checkpoint_recomputes_the_branch_that_its_forward_took():
    class Pick(nn.Linear):
        def forward(self, x):
            h = super().forward(x).sin()
            return h.exp() * h if x.mean() > 0 else h.cos()

    compiled, eager = pair(Pick(4, 4))
    xs = [x.requires_grad_() for x in signed(1, -1, 1)]
    close(gradients([checkpoint(compiled, x, use_reentrant=False) for x in xs], *xs), gradients([*map(eager, xs)], *xs))
    assert counts()[0] == 2


@pytest.mark.parametrize(
    "function, bad, error",
    [
        (
            lambda x: torch.distributions.Normal(x, x[0, 0], validate_args=True).log_prob(x),
            -torch.ones(2, 2),
            ValueError,
        ),
        (lambda x: torch.linalg.cholesky(x) * 2, -torch.eye(2), torch.linalg.LinAlgError),
        (lambda x: torch.linalg.solve(x, x[0] + 1), torch.zeros(2, 2), torch.linalg.LinAlgError),
        (lambda x: x * (1 / x.sum().item()), torch.zeros(2, 2), ZeroDivisionError),
    ],
)
def test_a_check_of_values_raises_eagers_error_and_the_next_call_runs_compiled(function, bad, error):
    compiled, good = compile(function), torch.eye(2) + 0.5
    close(compiled(good), function(good))
    with pytest.raises(error):
        compiled(bad)
    before = aotmod.stats()
    close(compiled(good * 2), function(good * 2))
    assert aotmod.stats() == before and not before.eager_calls


SIZED = {
    "mask": lambda x: x[x > 0].sin() * 2,
    "nonzero": lambda x: x.index_select(0, (x > 0).nonzero()[:, 0]).cumsum(0),
    "unique": lambda x: x[: len(x.detach().sign().unique())] * 3,
    "repeat": lambda x: x.repeat_interleave((x > 0).long() * 2).exp(),
    "split": lambda x: x.split([n := int((x > 0).sum()), len(x) - n])[0].tanh(),
    "written": lambda x: x.clone().index_put_((x > 0,), x[x > 0] ** 2),
}


@pytest.mark.parametrize("name", SIZED)
def test_unbacked_sizes_take_no_trace_each(name):
    compiled = compile(SIZED[name])
    for count in (3, 6, 2, 1, 0, 8, 5):
        x = (torch.rand(8) + 0.1) * torch.tensor([1] * count + [-1] * (8 - count))
        same_training(compiled, SIZED[name], x.requires_grad_())
    assert counts()[0] <= 3  # an operator may specialise on 0 and 1


def test_unbacked_sizes_share_their_kernels():
    compiled = compile(SIZED["mask"])
    for count in (3, 6, 2, 1, 40, 17):
        x = torch.tensor([1.0] * count + [-1.0] * (40 - count)) * torch.rand(40)
        same_training(compiled, SIZED["mask"], x.requires_grad_())
    assert counts() == (1, 1) and is_fused(compiled)


def test_a_number_that_is_read_is_computed_with_and_returned():
    def normalise(x):
        peak = x.abs().max().item()
        return x / (peak + 1), round(peak, 2), x.argmax().item() + 1, x[:2].tolist()

    compiled = compile(normalise)
    for x in torch.randn(6, 5):
        got, wanted = compiled(x), normalise(x)
        close(got[0], wanted[0])
        assert got[1:] == wanted[1:]
    assert counts() == (1, 1)


def test_volatile_floats_cost_no_variant_each():
    def sample(x, temperature):
        return F.leaky_relu(x / temperature, temperature / 10) + random.random()

    compiled, x = compile(sample), torch.randn(5)
    for step in range(1, 40):
        seen = []
        for function in (compiled, sample):
            random.seed(step)
            seen.append([function(x, step / 7), random.random()])
        close(*seen)
    assert counts()[0] <= 3


def test_what_a_call_prints_comes_once_and_in_order(capsys, caplog):
    def talk(x):
        print("before", x.shape[0])
        if x.sum() > 0:
            logging.getLogger("talk").warning("sum %.2f", x.sum().item())
        else:
            warnings.warn("negative", stacklevel=1)
        print(f"after {x.mean():.3f}", x * 2)
        return x + 1

    seen = []
    for function in (compile(talk), talk):
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for value in (1.0, -2.0, 3.0, -4.0):
                function(torch.full((2,), value))
        places = [(r.getMessage(), r.lineno) for r in caplog.records if r.name == "talk"] + [
            (str(w.message), w.lineno) for w in caught
        ]
        seen.append((capsys.readouterr().out, places))
    assert seen[0] == seen[1] and counts()[0] == 2


def test_past_the_limit_on_branches_the_children_stay_compiled_and_one_warning_names_the_line(monkeypatch):
    class Halting(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Linear(4, 4)

        def forward(self, x, budget):
            while budget > 0:
                x, budget = self.step(torch.cat([x, x[:1]])), budget - 1  # it grows, so the loop is unrolled
            return x

    monkeypatch.setattr(callee, "MAX_BRANCHES", 3)
    eager = Halting()
    compiled = lenient(copy.deepcopy(eager))
    with pytest.warns(aotmod.EagerFallbackWarning, match="(?s)branches.*while budget > 0") as caught:
        for budget in range(8):
            same_training(compiled, eager, torch.randn(2, 4, requires_grad=True), torch.tensor(budget))
    report = aotmod.explain(compiled)
    assert len(caught) == 1 and ["step"] in [variant.layers for variant in report.variants]


def test_every_branch_is_saved_and_loaded(tmp_path):
    compiled, eager = pair(Gate().eval())
    xs = signed(1, -1)
    for x in xs:
        compiled(x)
    aotmod.save(compiled, tmp_path / "gate.aotmod")
    aotmod.reset()
    aotmod.load(tmp_path / "gate.aotmod")
    for x in reversed(xs):
        close(*(torch.manual_seed(0) and module(x) for module in (compiled, eager)))
    assert counts() == (0, 0)
    assert aotmod.verify(compiled, xs[0]) and "2 variants" in str(aotmod.explain(compiled, guards=True, graph=True))


def test_grouped_products_take_float32():
    def experts(x, weights, counts):
        return torch._grouped_mm(x, weights, counts.cumsum(0).int()).relu()

    compiled, weights = compile(experts), torch.randn(3, 8, 4, requires_grad=True)
    for sizes in ([2, 2, 4], [0, 7, 1]):
        same_training(compiled, experts, torch.randn(8, 8, requires_grad=True), weights, torch.tensor(sizes))
    assert counts() == (1, 1)


LINES = [
    "x = x.sin() + 0.3",
    "x = x * 2 if x.sum() > 0 else x - 1",
    "x = x + x[x > 0].sum()",
    "x = x / (abs(x.max().item()) + 1)",
    "x = x + torch.rand(6)",
    "state.add_(x.detach())",
    "x = x + state",
    "x = x.roll(int((x > 0).sum()))",
    "log.append(len(x[x < 0]))",
    "x = x * random.random()",
]


@settings(max_examples=12)
@given(st.lists(st.sampled_from(LINES), min_size=2, max_size=5))
def test_random_programs_that_read_values_match_eager(lines):
    aotmod.reset()
    exec("def program(x, state, log):\n    " + "\n    ".join([*lines, "return x * 1"]), scope := dict(globals()))
    seen = []
    for function in (compile(scope["program"]), scope["program"]):
        torch.manual_seed(0)
        random.seed(0)
        state, log, xs = torch.zeros(6), [], [x.requires_grad_() for x in torch.randn(4, 6).unbind()]
        outs = [function(x, state, log) for x in xs]
        seen.append([outs, gradients(outs, *xs), state, log, torch.rand(1), random.random()])
    close(*seen)
    assert counts()[0]
