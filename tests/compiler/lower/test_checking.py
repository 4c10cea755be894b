"""Each build is checked against ATen. Here passes spoil Inductor's graphs, and patches our own table."""

import contextlib

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F

import aotmod
from aotmod.compiler.cpu.operators.translator import RULES
from aotmod.compiler.lower.check import checking, tolerance
from helpers import checks, close, compile, counts, is_fused, same_training

aten = torch.ops.aten


def spoiled(old, new):
    def spoil(graph):
        for node in graph.find_nodes(op="call_function", target=old):
            node.target = new

    return torch._inductor.config.patch(post_grad_custom_post_pass=spoil)


def checked(function, **options):
    return compile(function, backend="inductor", **options)


def test_a_wrong_forward_is_repaired_and_the_verdict_is_stored(cache, monkeypatch):
    def run(x):
        return x.sin(), (x.exp() + 1).log()

    x = torch.randn(8)
    for builds in (1, 0):
        aotmod.reset()
        with spoiled(aten.sin.default, aten.cos.default):
            close((compiled := checked(run))(x), run(x))
        assert counts()[1] == builds
        monkeypatch.setattr(checking, "check", None)
        report = aotmod.explain(compiled, code=True)
        assert "repaired" in str(report) and report.variants[0].check.endswith("so aten.sin.default run as ATen calls")
        assert report.variants[0].backend == "inductor" and "cpp_fused" in report.variants[0].code


def test_a_wrong_backward_is_repaired_although_the_first_inputs_hide_it():
    def run(x):
        return x.cos()

    with spoiled(aten.sin.default, aten.tan.default):
        compiled = checked(run)
        compiled(torch.zeros(8, requires_grad=True))
    same_training(compiled, run, torch.randn(8, requires_grad=True))
    assert "repaired" in checks(compiled)[0] and "a gradient" in checks(compiled)[0] and counts() == (1, 1)


def test_an_error_that_only_another_size_shows_is_found():
    def run(x):
        return x + torch.arange(len(x)).clamp_max(10)

    def forget_the_bound(graph):
        for node in graph.find_nodes(op="call_function", target=aten.clamp_max.default):
            node.args = (node.args[0], 1000)

    with torch._inductor.config.patch(post_grad_custom_post_pass=forget_the_bound):
        compiled = checked(run, dynamic=True)
        compiled(torch.randn(4))
    close(compiled(x := torch.randn(40)), run(x))
    assert "other sizes" in checks(compiled)[0] and counts() == (1, 1)


def test_a_wrong_update_that_no_repair_mends_runs_on_aten():
    def run(total, x):
        total += x

    def drop_updates(graph):
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            node.args = (node.args[0], node.args[0])

    total, x = torch.ones(8), torch.randn(8)
    with torch._inductor.config.patch(post_grad_custom_post_pass=drop_updates):
        with pytest.warns(RuntimeWarning, match="slower aten backend, because the kernels gave"):
            (compiled := checked(run))(total, x)
    close(total, 1 + x)
    (variant,) = aotmod.explain(compiled).variants
    assert variant.backend == "aten" and variant.check.startswith("replaced") and counts() == (1, 1)


def test_a_wrong_scan_step_is_found():
    def run(xs):
        return aotmod.scan(lambda state, x: ((state + x).sin(), None), xs[0], xs)[0]

    with spoiled(aten.sin.default, aten.cos.default):
        close((compiled := checked(run))(xs := torch.randn(5, 8)), run(xs))
    assert "aten.sin.default" in checks(compiled)[0] and counts() == (1, 1)


def test_a_wrong_primitive_becomes_an_aten_call(monkeypatch):
    def run(x):
        return x.cos(), x.exp() + 1

    monkeypatch.setitem(RULES, "aten.sin.default", RULES["aten.tan.default"])
    same_training(compiled := compile(run), run, torch.randn(8, requires_grad=True))
    (variant,) = aotmod.explain(compiled).variants
    assert "repaired" in variant.check and "aten.sin.default" in variant.aten_calls and counts() == (1, 1)
    assert "aten.exp.default" not in variant.aten_calls


def test_a_primitive_that_takes_what_aten_refuses_becomes_an_aten_call(monkeypatch):
    monkeypatch.setattr("aotmod.compiler.cpu.operators.translator.Translator.check", lambda *_: None)
    with pytest.raises(IndexError):
        compile(lambda x, i: x[i] * 2)(torch.ones(3), torch.tensor([3]))


CALLS = []


@torch.library.custom_op("checking::noisy", mutates_args=("total",))
def noisy(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    CALLS.append(1)
    total += 1
    return x + len(CALLS)


noisy.register_fake(lambda x, total: torch.empty_like(x))


@pytest.mark.parametrize("wrong", [False, True])
def test_the_check_runs_no_operator_of_the_users_and_draws_no_number(wrong):
    def run(x, total):
        return F.dropout(noisy(x.sin(), total)) + torch.randn_like(x.t()).t()

    def observe(function):
        CALLS.clear()
        torch.manual_seed(1)
        total = torch.zeros(2)
        return function(torch.randn(6, 5), total), total, len(CALLS), torch.rand(1)

    with spoiled(aten.sin.default, aten.cos.default) if wrong else contextlib.nullcontext():
        close(observe(compiled := checked(run)), observe(run))
    assert ("operand of checking.noisy" in checks(compiled)[0]) if wrong else is_fused(compiled)


@pytest.mark.parametrize("backend", ["auto", "inductor"])
def test_rounding_raises_no_alarm(backend):
    def run(half, x):
        partly_written = torch.empty(2, *x.shape)
        partly_written[0] = x
        scores = (half * 3.1 + 0.2).tanh()
        return (half + 256) - 256, scores.argmax(-1), (scores * 20).floor(), x.softmax(-1).sum(-1) - 1, partly_written

    compiled = compile(run, backend=backend)
    compiled(torch.randn(300, 70).bfloat16(), torch.randn(40, 50))
    assert is_fused(compiled)


def test_a_gradient_that_is_only_rounding_raises_no_alarm():
    """A batch norm takes away the bias before it, and Adam squares what is left of its gradient."""
    model = torch.nn.Sequential(torch.nn.Conv1d(32, 64, 3), torch.nn.BatchNorm1d(64), torch.nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    compiled = compile(step)
    for _ in range(3):
        compiled(torch.randn(16, 32, 9))
    assert is_fused(compiled)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.double(),
        lambda t: t[:-1],
        lambda t: None,
        lambda t: t.nan_to_num(),
        lambda t: t * 1.002,
        lambda t: t.index_fill(0, torch.tensor(900), 0),
    ],
)
def test_a_small_error_shows_beside_huge_values_and_rounding(spoil):
    wanted = torch.randn(1000)
    wanted[:400], wanted[400] = -1e9, torch.nan
    nearby = [{0: wanted * (1 + 1e-5)}]
    assert not tolerance.differences({0: wanted}, {0: wanted * (1 - 1e-5)}, nearby)
    assert tolerance.differences({0: wanted}, {0: spoil(wanted)}, nearby)
