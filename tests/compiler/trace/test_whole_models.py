"""A model's repeated children are traced once and built once, and a chain calls them."""

import copy
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import aotmod
from helpers import close, compile, counts, gradients, is_fused, pair, run_python, same_training


class Layer(nn.Module):
    """``body(layer, ...)`` is its forward."""

    def __init__(self, body, index=0):
        super().__init__()
        self.body, self.index, self.gain = body, index, 0.9 - 0.1 * index
        self.proj = nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


class Model(nn.Module):
    def __init__(self, body, around, depth=3):
        super().__init__()
        self.around, self.first = around, nn.Linear(4, 4)
        self.layers = nn.ModuleList(Layer(body, index) for index in range(depth))

    def forward(self, *args):
        return self.around(self, *args)


def residual(layer, x):
    return x + layer.proj(x).tanh()


def in_turn(model, x):
    x = model.first(x)
    for layer in model.layers:
        x = layer(x)
    return x * 2


def served(compiled):
    """For each variant, the children that each of its segments serves."""
    return [[part.layers for part in variant.parts if part.layers] for variant in aotmod.explain(compiled).variants]


LAYERS = [[["layers.0", "layers.1", "layers.2"]]]


def test_a_model_trains_on_one_build_of_its_layer(backend):
    compiled, eager = pair(Model(residual, in_turn), backend=backend)
    same_training(compiled, eager, torch.randn(2, 4))
    assert served(compiled) == LAYERS and counts() == (1, 1) and (backend == "aten" or is_fused(compiled))


def test_what_a_backend_gets_does_not_grow_with_depth():
    def around(model, x):
        for layer in model.layers:
            x = 0.5 * x + layer(x)
        return x

    def nodes(depth):
        sizes = []
        compiled, eager = pair(
            Model(residual, around, depth), backend=lambda g, _: sizes.append(len(g.graph.nodes)) or g
        )
        same_training(compiled, eager, torch.randn(2, 4, requires_grad=True))
        return sizes

    assert nodes(3) == nodes(700)  # far past the limit on one graph


def test_blocks_inside_stages_are_found():
    def stage(depth):
        return nn.Sequential(nn.Linear(4, 4), *(Layer(residual) for _ in range(depth)))

    compiled, eager = pair(nn.Sequential(stage(2), nn.ReLU(), stage(2), stage(1)))
    same_training(compiled, eager, torch.randn(2, 4))
    assert served(compiled) == [[["0.1", "0.2", "2.1", "2.2", "3.1"]]]


def test_one_large_child_that_is_called_again_and_again_is_built_once():
    def around(model, x):
        for _ in range(5):
            x = model.layers[0](x)
        return x

    model = Model(residual, around, depth=1)
    model.layers[0].proj = nn.Sequential(*(nn.Linear(4, 4) for _ in range(7)))
    compiled, eager = pair(model)
    same_training(compiled, eager, torch.randn(2, 4))
    assert served(compiled) == [[["layers.0"]]]


@dataclasses.dataclass
class Stream:
    hidden: torch.Tensor
    steps: int = 0


def test_a_child_sees_and_changes_what_its_parent_made_or_wrote():
    def body(layer, stream, cache, options):
        cache[layer.index] = torch.cat([cache[layer.index], stream.hidden.detach()])
        options.trail.append(layer.flag)
        layer.last = stream.hidden.detach() + options.shift
        return Stream(residual(layer, stream.hidden) + cache[layer.index].mean(0), stream.steps)

    def around(model, x, cache):
        stream, options = Stream(x), types.SimpleNamespace(trail=[], shift=x.sum())
        for layer in model.layers:
            layer.flag = "set"
            stream = layer(stream, cache, options)
        return stream.hidden, options.trail

    (compiled, eager), caches = pair(Model(body, around)), [[torch.ones(2, 4)] * 3 for _ in range(2)]
    for _ in range(4):
        x = torch.randn(2, 4, requires_grad=True)
        (got, trail), (wanted, _) = compiled(x, caches[0]), eager(x, caches[1])
        close((got, caches[0], compiled.layers[1].last), (wanted, caches[1], eager.layers[1].last))
        assert trail == ["set"] * 3
    assert all(list(map(len, parts)) == [3, 3] for parts in served(compiled)[1:]) and counts()[0] <= 3


def test_a_change_to_any_one_layer_is_noticed():
    def body(layer, x):
        return residual(layer, x) * layer.gain if layer.training else x.sin()

    compiled, eager = pair(Model(body, in_turn, depth=40), backend="aten")  # the gains blow up any rounding
    changes = [
        lambda m: None,
        lambda m: setattr(m.layers[20], "gain", 3.0),
        lambda m: m.layers[21].eval(),
        lambda m: setattr(m.layers[22].proj, "weight", nn.Parameter(torch.ones(4, 4))),
        lambda m: m.layers[23].proj.register_forward_hook(lambda _, args, out: out * 2),
        lambda m: m.layers[24].register_forward_pre_hook(lambda _, args: args[0] + 1),
        lambda m: setattr(m.layers[25].proj, "bias", m.layers[26].proj.bias),
        lambda m: m.layers[27].requires_grad_(False),
        lambda m: m.layers.pop(5),
    ]
    for change in changes:
        change(compiled), change(eager)
        same_training(compiled, eager, torch.randn(2, 4), tolerance=1e-3)
    assert counts()[0] == len(changes) - 1  # a new weight needs no trace


def test_guards_hold_after_many_calls_without_the_native_extension(monkeypatch):
    monkeypatch.setattr(aotmod.runtime.native.loader, "support", None)
    (compiled, eager), x = pair(Model(residual, in_turn, depth=60)), torch.randn(2, 4)
    with torch.no_grad():
        for _ in range(70):
            compiled(x)
        compiled.layers[30].body = eager.layers[30].body = lambda layer, x: x * 0
        close(compiled(x), eager(x))
    assert counts()[0] == 2


def test_children_that_are_compiled_or_checkpointed():
    def around(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    compiled, eager = pair(Model(lambda layer, x: F.dropout(residual(layer, x), 0.0).exp().sin(), around))
    aotmod.compile_layers(compiled, backend="aten")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(x := torch.randn(64, 4, requires_grad=True))
    same_training(compiled, eager, x)
    assert served(compiled) == LAYERS and len({t.data_ptr() for t in saved if len(t) == 64}) == 3  # each input alone


def test_a_child_that_is_handed_a_closure_is_traced_once():
    def around(model, x):
        for layer in model.layers:
            x = layer(x, lambda y: y * model.first.bias)
        return x

    compiled, eager = pair(Model(lambda layer, x, then: then(residual(layer, x)), around))
    same_training(compiled, eager, torch.randn(2, 4))
    assert served(compiled) == LAYERS and counts() == (1, 1)


def test_an_error_in_a_later_segment_is_eagers(backend):
    def body(layer, x):
        layer.seen += 1
        return residual(layer, x)

    compiled = compile(Model(body, lambda model, x, index: in_turn(model, x)[index]), backend=backend)
    with torch.no_grad():
        compiled(torch.randn(2, 4), torch.tensor([1]))
        with pytest.raises(IndexError):
            compiled(torch.randn(2, 4), torch.tensor([2]))
    assert compiled.layers[2].seen.tolist() == [2] * 4 and served(compiled) == LAYERS


def test_sizes_stay_symbolic_through_the_layers(backend):
    def around(model, x):
        mask = torch.arange(len(x) + 1)[1:, None].expand(-1, 4) > 2
        for layer in model.layers:
            x = layer(x, mask)[:, :4]
        return x.sum(0) / len(x)

    compiled, eager = pair(Model(lambda m, x, mask: residual(m, x * mask).repeat(1, 2), around), backend=backend)
    with torch.no_grad():
        for length in (3, 5, 9, 17):
            close(compiled(x := torch.randn(length, 4)), eager(x))
    assert counts() == (2, 2) and all(served(compiled))


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, other):
        ctx.other = other
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5 + ctx.other.detach(), None


def _update(x, layer):
    with torch.no_grad():
        layer.seen.add_(x.sum(0))
    return x + layer.seen


def _quietly(x, layer):
    with torch.no_grad():
        y = layer.proj(x)
    return x + y


def _accumulate(x, kept):
    total = torch.zeros(4, 4, dtype=x.dtype)
    kept.append(total)
    total[1] = x[0]
    return x


# Each takes a 4 by 4 tensor, a layer and a list of earlier tensors, which the call returns.
STEPS = [
    lambda x, layer, kept: residual(layer, x),
    lambda x, layer, kept: x.t(),
    lambda x, layer, kept: x[:1].expand(4, 4),
    lambda x, layer, kept: x.repeat(1, 2)[:, 2:6],
    lambda x, layer, kept: kept.append(x[1:]) or x,
    lambda x, layer, kept: kept.append(x.detach()) or x,
    lambda x, layer, kept: x + kept[0][-1],
    lambda x, layer, kept: kept[0].add_(1)[0] + x,
    lambda x, layer, kept: kept[0].add_(x)[0] + x,
    lambda x, layer, kept: kept[0].unsqueeze_(0).squeeze_(0) + x,
    lambda x, layer, kept: x * layer.gain + layer.index,
    lambda x, layer, kept: F.dropout(x, 0.3),
    lambda x, layer, kept: Halve.apply(x, layer.proj.bias),
    lambda x, layer, kept: _update(x, layer),
    lambda x, layer, kept: _quietly(x, layer),
    lambda x, layer, kept: _accumulate(x, kept),
]
BLOCKS = [torch.enable_grad, torch.no_grad, lambda: torch.autocast("cpu", enabled=False)]
steps = st.lists(st.sampled_from(STEPS), max_size=3)


@settings(max_examples=60)
@given(steps, steps, st.sampled_from(BLOCKS), st.booleans())
def test_random_layers_and_the_code_between_them_agree_with_eager(inside, between, block, training):
    def body(layer, x, kept):
        for step in inside:
            x = step(x, layer, kept)
        return x

    def around(model, x):
        x, kept = model.first(x), [torch.zeros(4, 4, dtype=x.dtype)]
        for index, layer in enumerate(model.layers):
            with block() if training and index == 1 else torch.set_grad_enabled(training):
                y = layer(x, kept)
            x = y + x if index == 1 else y
            for step in between:
                x = step(x, layer, kept)
        return x, *kept

    aotmod.reset()
    # In float32, the gradients of some sequences cancel to more than the tolerance.
    models, x, seen = pair(Model(body, around).double()), torch.randn(4, 4).double(), []
    for model in models:
        torch.manual_seed(1)
        with torch.set_grad_enabled(training):
            outputs = model(x)
        flags = [output.requires_grad for output in outputs]
        found = gradients([output * 1 for output in outputs], model) if any(flags) else ()
        seen.append((outputs, flags, [output.stride() for output in outputs], [*model.buffers()], found))
    close(*seen)
    assert counts() == (1, 1)


def test_a_whole_model_is_cached_saved_and_explained(cache, tmp_path):
    code = """
        import json, sys, torch, aotmod
        from test_whole_models import Model, in_turn, residual
        torch.manual_seed(0)
        plain, x = Model(residual, in_turn, depth=100), torch.randn(2, 4)
        if {load}: aotmod.load("model.aotmod")
        model = aotmod.compile(plain, strict=True)
        with torch.no_grad():
            torch.testing.assert_close(model(x), plain(x), rtol=1e-3, atol=1e-3)
        aotmod.save(model, "model.aotmod")
        print(json.dumps([aotmod.stats().traces, aotmod.stats().builds, str(aotmod.explain(model))]))
    """
    *cold, text = run_python(code.format(load=False), tmp_path)
    assert cold == [1, 1] and "layers.0-99" in text and "made in" in text and len(text.splitlines()) < 10
    assert run_python(code.format(load=False), tmp_path) == [0, 0, text]
    assert run_python(code.format(load=True), tmp_path, AOTMOD_NO_CACHE="1", CXX="missing") == [0, 0, text]


def test_compile_layers_picks_the_blocks_of_unlike_stages_and_uncompile_undoes_it():
    class Stage(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.layers = nn.Sequential(*(Layer(residual) for _ in range(depth)))

        def forward(self, x):
            return self.layers(x)

    model, x = nn.Sequential(Stage(2), Stage(3)), torch.randn(2, 4)
    wanted, eager = model(x), copy.deepcopy(model)
    close(aotmod.compile_layers(model, backend="aten")(x), wanted)
    assert "0.layers.0-1, 1.layers.0-2" in str(aotmod.explain(model)) and counts() == (1, 1)
    aotmod.reset()
    assert aotmod.uncompile(model) is model and [*map(type, model.modules())] == [*map(type, eager.modules())]
    assert torch.equal(model(x), wanted) and counts() == (0, 0)


@pytest.mark.parametrize(("count", "others", "is_called"), [(5, 0, False), (6, 0, True), (5, 300, True)])
def test_a_few_convolutional_layers_of_a_small_model_are_inlined(count, others, is_called):
    stage = lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    model = nn.Sequential(*(stage() for _ in range(count)), nn.Conv2d(4, 2, 1)).eval()
    model[-1].unused = nn.ModuleList(nn.Module() for _ in range(others))
    with torch.no_grad():
        close((compiled := compile(model))(x := torch.randn(2, 4, 3, 3)), model(x))
    assert ("one part for 0-" in str(aotmod.explain(compiled))) is is_called and counts() == (1, 1)
