"""Callables that a call makes and keeps, hooks that it adds, and what it sets on classes."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import aotmod
from helpers import close, compile, counts, gradients, run_python

X = torch.arange(3.0)


def scaled(x, by, shift=0):
    return x * by + shift


def make_callables(x, outer):
    y, calls = x.sin(), 0

    @functools.wraps(scaled)
    def count(z, by=y, *, shift=x + 1):
        nonlocal calls
        calls += 1
        return z * by + shift + calls

    def factorial(n: int) -> torch.Tensor:
        return factorial(n - 1) * n if n else y

    count(x)
    count.note = y
    return y, count, lambda: calls, factorial, functools.partial(outer, shift=y), outer.func.__name__, y.split


def test_new_callables_are_made_again_by_each_call():
    compiled, outer, results = compile(make_callables, backend="aten"), functools.partial(scaled, by=2), []
    for function in (compiled, compiled, make_callables):
        x = X.clone().requires_grad_()
        y, count, calls, factorial, partial, name, split = function(x, outer)
        assert count.note is y is partial.keywords["shift"] is count.__defaults__[0]
        assert count.__wrapped__ is partial.func is scaled and count.__globals__ is globals()
        assert (count.__name__, name, factorial.__annotations__["n"]) == ("scaled", "scaled", int)
        found = count(x), count(x), factorial(3), partial(x), *split(2)
        results.append((found, calls(), gradients(found, x)))
    close(results[0], results[2])
    close(results[1], results[2])
    assert counts() == (1, 1)


def test_a_new_function_shares_a_cell_from_outside():
    total = 0

    def make(x):
        def add(number):
            nonlocal total
            total += number
            return x * total

        return add

    add = compile(make, backend="aten")(X)
    total = 5
    close(add(2), X * 7)
    assert total == 7 and counts()[0] == 1


class Lazy(nn.Linear):
    def forward(self, x, change):
        y = change(super().forward(x))
        return functools.partial(self.shifted, y), lambda z: change(z) * y

    def shifted(self, y, z):
        return y + z


class Flow(nn.ModuleList):
    def forward(self, x):
        uses = 0

        def change(y):
            nonlocal uses
            uses += 1
            return y * x

        made = [layer(x, change) for layer in self]
        return sum(first(x) + second(x) for first, second in made) * uses


def test_repeated_layers_take_and_return_new_functions():
    model = Flow(Lazy(3, 3) for _ in range(3))
    compiled = compile(model, backend="aten")
    close(compiled(X), model(X))
    close(gradients(compiled(X), model), gradients(model(X), model))
    assert counts()[0] == 1 and any(part.layers for part in aotmod.explain(compiled).variants[0].parts)


class Probed(nn.Module):
    """It adds its hooks on first use, as transformers' models do."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3)))
        self.seen = None

    def forward(self, x):
        if self.seen is None:
            self.handles = [layer[0].register_forward_hook(lambda *call: self.see(call[2])) for layer in self.layers]
        self.seen = []
        return self.layers(x), *self.seen

    def see(self, output):
        self.seen.append(output)


def test_hooks_that_a_call_adds_run_at_once_and_stay():
    model = Probed()
    compiled = compile(copy.deepcopy(model), backend="aten")
    for _ in range(3):
        close(compiled(X), model(X))
    assert counts() == (2, 1)
    assert len({handle.id for handle in (*compiled.handles, *model.handles)}) == 6
    compiled.handles[0].remove()
    assert len(compiled(X)) == 3


def test_a_hook_for_one_call_needs_one_trace():
    layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def features(x):
        seen = []
        with layers[0].register_forward_pre_hook(lambda _, args, kwargs: seen.append(args[0] * 2), with_kwargs=True):
            return layers(x), *seen

    compiled = compile(features, backend="aten")
    for _ in range(3):
        close(compiled(X), features(X))
    assert counts()[0] == 1 and not layers[0]._forward_pre_hooks and not layers[0]._forward_pre_hooks_with_kwargs


def test_an_artifact_serves_the_call_that_adds_hooks(tmp_path):
    compiled = compile(Probed(), backend="aten")
    compiled(X), compiled(X)
    aotmod.save(compiled, tmp_path / "probed.aotmod")
    code = """
        import aotmod, torch
        from test_closures_and_classes import X, Probed
        torch.nn.ReLU().register_forward_hook(print)
        model = aotmod.compile(Probed(), backend="aten")
        aotmod.load("probed.aotmod")
        aotmod.on_miss("raise")
        print([len(model(X)), len(model(X))])
    """
    assert run_python(code, tmp_path) == [4, 4]


class Setting:
    scale, uses = 1, 0

    @classmethod
    @contextlib.contextmanager
    def of(cls, scale):
        before, cls.scale = cls.scale, scale
        yield
        cls.scale = before


class Inherited(Setting):
    def own(self):
        return super().scale


class Scale(nn.Linear):
    def forward(self, x):
        Setting.uses += 1
        return super().forward(x) * Inherited().scale + Inherited().own()


def test_writes_to_classes_are_seen_and_replayed(monkeypatch):
    monkeypatch.setattr(Setting, "uses", 0)
    layers = nn.Sequential(*(Scale(3, 3) for _ in range(3)))

    def run(x):
        with Setting.of(3):
            x = layers(x)
        return layers(x)

    compiled = compile(run, backend="aten")
    for _ in range(4):
        close(compiled(X), run(X))
    assert (Setting.scale, Setting.uses) == (1, 48) and counts()[0] == 2
    monkeypatch.setattr(Inherited, "scale", 1, raising=False)  # equal to what it inherited, until that is changed
    close(compiled(X), run(X))
    assert counts()[0] == 3


@pytest.mark.parametrize(
    "body",
    [
        lambda: setattr(Setting, "__len__", None),
        lambda: delattr(Setting, "scale"),
        lambda: (vars(Setting), setattr(Setting, "scale", 2)),
        lambda: (setattr(Setting, "scale", 2), vars(Setting)),
        lambda: pickle.dumps({"x": X}),
    ],
)
def test_what_native_code_could_see_is_refused(body):
    with pytest.raises(aotmod.CompileError, match="Setting|dumps"):
        compile(body, backend="aten")()
    assert Setting.scale == 1


def test_a_cache_that_is_keyed_by_a_pickle():
    def remember(x, **options):
        return {pickle.dumps(options): x * 2}

    compiled = compile(remember, backend="aten")
    for options in {}, {"upper": True}, {"upper": False}:
        close(compiled(X, **options), remember(X, **options))
    assert counts() == (3, 1)
