"""A module or function that runs eagerly, and a twin's other methods, still run the modules that they call compiled."""

import copy
import functools
import inspect
import pickle
import threading
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aotmod
from helpers import close, gradients, python_calls

pytestmark = pytest.mark.filterwarnings("ignore::aotmod.EagerFallbackWarning")


class Runs:
    """A backend that counts the runs of what it built."""

    def __init__(self):
        self.count = 0

    def __call__(self, graph, _):
        def run(*args):
            self.count += 1
            return graph(*args)

        return run

    def of(self, function, *args):
        before = self.count
        function(*args)
        return self.count - before


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.0))


class Opaque(nn.Module):
    def __init__(self, *children, during=None):
        super().__init__()
        self.blocks, self.act_fn, self.during = nn.ModuleList(children), nn.ReLU(), during

    def forward(self, x):
        x.data_ptr()
        for child in self.blocks:
            x = self.act_fn(self.during(self, child, x) if self.during else child(x))
        return x

    def act(self, x, greedy=True):
        return self.blocks[0](x).argmax().item()


def test_children_run_compiled_at_any_depth_with_one_warning():
    plain, runs, x = Opaque(block(), Opaque(block(), block())), Runs(), torch.randn(2, 4)
    compiled = aotmod.compile(plain, backend=runs)
    with pytest.warns(aotmod.EagerFallbackWarning) as caught:
        close(gradients(compiled(x), plain), gradients(plain(x), plain))
    assert len(caught) == 1 and aotmod.stats().builds == 1
    assert (runs.of(compiled, x), runs.of(plain, x), runs.of(plain.blocks[0], x)) == (3, 0, 0)
    assert aotmod.explain(compiled).variants[0].layers == ["blocks.0", "blocks.1.blocks.0", "blocks.1.blocks.1"]


def test_another_method_runs_its_children_compiled_even_when_strict():
    plain, runs, x = Opaque(block()), Runs(), torch.randn(4)
    compiled = aotmod.compile(plain, backend=runs, strict=True)
    assert compiled.act(x) == plain.act(x) and (runs.of(compiled.act, x), runs.of(plain.act, x)) == (1, 0)
    assert aotmod.stats().eager_calls == 0 and inspect.signature(compiled.act) == inspect.signature(plain.act)
    with pytest.raises(aotmod.CompileError):
        compiled(x)


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_a_child_keeps_a_replaced_method_of_calling(name, monkeypatch):
    plain, runs, x = Opaque(block()), Runs(), torch.randn(4)
    compiled, old = aotmod.compile(plain, backend=runs), getattr(nn.Sequential, name)
    compiled(x)
    monkeypatch.setattr(nn.Sequential, name, lambda *args: old(*args) + 1)
    close(compiled(x), plain(x))
    assert runs.of(compiled, x) == 1


def test_it_does_not_show():
    def during(module, child, x):
        seen.extend([child is plain.blocks[0], type(child), {plain.blocks[0]: 1}[child]])
        module.copy, module.calls = copy.deepcopy(child), getattr(module, "calls", 0) + 1
        thread = threading.Thread(target=lambda: seen.append(runs.of(child, x)))
        thread.start(), thread.join()
        return child(x)

    seen, plain, runs = [], Opaque(block(), during=during), Runs()
    plain.blocks[0].register_forward_hook(lambda module, *_: seen.append(module is plain.blocks[0]))
    names, compiled = [set(vars(module)) for module in plain.blocks.modules()], aotmod.compile(plain, backend=runs)
    assert runs.of(compiled, torch.randn(4)) == 1 and seen == [True, nn.Sequential, 1, True, 0, True]
    assert [set(vars(module)) for module in plain.blocks.modules()] == names and plain.calls == 1
    assert b"aotmod" not in pickle.dumps(plain.copy[0]) and compiled.blocks[0] is plain.blocks[0]


def test_nothing_stays_behind_after_an_error():
    plain = Opaque(block())
    before = set(vars(plain.blocks[0]))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        aotmod.compile(plain, backend="aten")(torch.randn(2, 5))
    assert set(vars(plain.blocks[0])) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_child_recomputes_as_it_ran(reentrant):
    plain, runs = Opaque(block(), during=lambda _, f, x: checkpoint(f, x, use_reentrant=reentrant)), Runs()
    x, y = (torch.ones(2, 4, requires_grad=True) for _ in range(2))
    got, wanted = aotmod.compile(plain, backend=runs)(x), plain(y)
    assert runs.count == 1
    (got.sum() + wanted.sum()).backward()
    close(x.grad, y.grad)


def test_its_children_are_saved(tmp_path):
    compiled, x = aotmod.compile(Opaque(block(), block()), backend="aten"), torch.randn(2, 4)
    wanted = compiled(x)
    aotmod.save(compiled, tmp_path / "file")
    aotmod.reset()
    aotmod.load(tmp_path / "file")
    close(compiled(x), wanted)
    assert aotmod.stats().builds == 0 and aotmod.explain(compiled).variants


HOLDER = types.SimpleNamespace()


def untraceable(net, x):
    x.data_ptr()
    return net(x)


def through_a_global(x):
    return untraceable(HOLDER.nets["main"], x)


class Pipeline:
    def __init__(self, net):
        self.net, self.scale = net, 1

    def __call__(self, x):
        return untraceable(self.net, x) * self.scale

    def __len__(self):
        return 3

    def rescale(self, scale):
        self.scale = scale


@pytest.mark.parametrize(
    "make",
    [
        lambda net: (lambda x: untraceable(net, x), ()),
        lambda net: (lambda x, net=net: untraceable(net, x), ()),
        lambda net: (lambda x: through_a_global(x), ()),
        lambda net: (untraceable, (net,)),
        lambda net: (lambda nets, x: untraceable(nets[0], x), ([net],)),
        lambda net: (functools.partial(untraceable, net), ()),
        lambda net: (Pipeline(net), ()),
        lambda net: (Pipeline(net).__call__, ()),
    ],
)
def test_a_function_runs_the_modules_that_it_calls_compiled(make, monkeypatch):
    net, runs, x = nn.Sequential(block(), block()), Runs(), torch.randn(2, 4)
    function, args = make(net)
    monkeypatch.setattr(HOLDER, "nets", {"main": net}, raising=False)
    compiled = aotmod.compile(function, backend=runs)
    with pytest.warns(aotmod.EagerFallbackWarning) as caught:
        close(gradients(compiled(*args, x), net), gradients(function(*args, x), net))
    assert len(caught) == 1 and all(runs.of(compiled, *args, x) for _ in range(4)) and not runs.of(net, x)
    assert aotmod.explain(compiled).variants


SCRIPTED = pytest.param(
    lambda: torch.jit.script(block()),
    marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("make", [SCRIPTED, lambda: nn.Sequential(nn.LazyLinear(4), block())])
def test_a_function_may_call_a_scripted_or_a_lazy_module(make):
    odd, net, runs, x = make(), block(), Runs(), torch.randn(2, 4)
    compiled = aotmod.compile(lambda x: untraceable(net, odd(x)), backend=runs)
    for _ in range(3):
        close(compiled(x), net(odd(x)))
    assert runs.of(compiled, x)


def test_a_module_and_its_twin_may_both_be_called():
    net, runs, x = block(), Runs(), torch.randn(4)
    twin = aotmod.compile(net, backend=runs)
    assert runs.of(aotmod.compile(lambda x: untraceable(net, x) + twin(x), backend="aten"), x) == 1


def test_a_callable_object_keeps_its_attributes():
    pipeline, x = Pipeline(block()), torch.randn(4)
    compiled = aotmod.compile(pipeline, backend="aten")
    compiled.rescale(2)
    close(compiled(x), pipeline.net(x) * 2)
    compiled.scale = 3
    assert isinstance(compiled, Pipeline) and (pipeline.scale, len(compiled)) == (3, 3) and compiled.net is pipeline.net
    assert aotmod.stats().builds == 1 and copy.deepcopy(compiled).scale == 3


def test_a_compiled_object_is_traced_into_its_caller():
    class Scaled:
        scale = 2

        def __call__(self, x):
            return x * self.scale

    inner, x = aotmod.compile(Scaled(), backend="aten"), torch.randn(4)
    outer = aotmod.compile(lambda x: inner(x) + inner.scale, backend="aten", strict=True)
    for inner.scale in (2, 5):
        close(outer(x), (x + 1) * inner.scale)


def test_children_that_gain_nothing_are_left_alone():
    plain, runs, x = Opaque(Opaque(Opaque(), nn.PReLU()), Opaque(block())), Runs(), torch.randn(4)
    compiled = aotmod.compile(plain, backend=runs)
    assert [runs.of(compiled, x) for _ in range(3)] == [1, 1, 1]
    calls = python_calls(compiled, x)
    assert calls.count("_eagerly") == 1 and calls.count("_forward") == 1


def test_a_replaced_child_is_compiled_too():
    plain, runs, x = Opaque(block()), Runs(), torch.randn(4)
    compiled = aotmod.compile(plain, backend=runs)
    for _ in range(3):
        compiled(x)
    plain.blocks[0] = block()
    assert runs.of(compiled, x) == 1
