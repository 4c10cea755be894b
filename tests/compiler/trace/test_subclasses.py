import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import aotmod
from helpers import close, compile, counts, lenient, run_python, same_training

aten = torch.ops.aten
SETTINGS = {"gain": 1.0, "seen": []}


class Scaled(torch.Tensor):
    """Whole numbers and a scale. It has no ``__torch_function__``, so it gets operators from below autograd."""

    __slots__ = ("scale",)

    @staticmethod
    def __new__(cls, numbers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, numbers.shape, numbers.stride(), dtype=scale.dtype)

    def __init__(self, numbers, scale):
        self.numbers, self.scale = numbers, scale

    def __tensor_flatten__(self):
        return ["numbers", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(inner["numbers"], inner["scale"])

    def dequantize(self):
        return self.numbers * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        if func in (aten.t.default, aten.detach.default, aten.clone.default):
            return return_and_correct_aliasing(func, args, kwargs, cls(func(args[0].numbers), args[0].scale))
        if func is aten.mul_.Tensor:
            args[0].scale.mul_(args[1])
            return return_and_correct_aliasing(func, args, kwargs, None)
        if func is aten.addmm.default:  # rounding has no gradient, but autograd never sees it
            args = args[0], args[1].mul(64).round() / 64 * SETTINGS["gain"], args[2]
        return func(*tree_map_only(Scaled, Scaled.dequantize, args), **kwargs)


class Watching(Scaled):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear or func is F.embedding:
            SETTINGS["seen"].append((len(args), len(kwargs or ())))
        if func == torch.Tensor.ndim.__get__:
            return 7
        with torch._C.DisableTorchFunction() if func is F.embedding else torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class Pickling(Scaled):
    def dequantize(self):
        return torch.frombuffer(bytearray(self.numbers.contiguous().numpy()), dtype=torch.int8).view(self.shape) * 0.1

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return func(args[0], args[1].dequantize(), *args[2:])
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})


def scaled(*size, cls=Scaled):
    return cls(torch.randint(-9, 9, size, dtype=torch.int8), torch.tensor(0.05))


def linear(width=8, cls=Scaled):
    layer = nn.Linear(width, width)
    layer.weight = nn.Parameter(scaled(width, width, cls=cls), requires_grad=False)
    return layer


def stack(depth=3, cls=Scaled):
    return nn.Sequential(*(nn.Sequential(linear(cls=cls), nn.GELU()) for _ in range(depth)))


def two(*size):
    return TwoTensor(torch.randn(size), torch.randn(size))


def same_pairs(got, wanted):
    assert (type(got), got.shape, got.stride(), got.dtype) == (TwoTensor, wanted.shape, wanted.stride(), wanted.dtype)
    close((got.a, got.b, got.storage_offset()), (wanted.a, wanted.b, wanted.storage_offset()))


@pytest.fixture(autouse=True)
def settings():
    SETTINGS.update(gain=1.0, seen=[])


@pytest.mark.parametrize("cls", [Scaled, Watching])
@torch.no_grad()
def test_layers_share_a_build_and_see_every_change_of_a_weight(cls, hit_path):
    plain, x = stack(cls=cls), torch.randn(2, 5, 8)
    model = compile(plain)
    for change in (
        lambda: None,
        lambda: plain[0][0].weight.numbers.neg_(),
        lambda: setattr(plain[1][0].weight, "scale", torch.tensor(0.2)),
        lambda: setattr(plain[2][0], "weight", linear(cls=cls).weight),
    ):
        change()
        for _ in range(3):
            close(model(x), plain(x))
    assert counts() == (1, 1)


@torch.no_grad()
def test_what_a_subclass_reads_is_guarded_and_what_it_writes_is_replayed(monkeypatch):
    table = nn.Embedding(8, 8, _weight=scaled(8, 8, cls=Watching), _freeze=True)
    plain, x = nn.Sequential(table, linear(cls=Watching)), torch.arange(4)
    model = compile(plain, backend="aten")
    for change in (
        lambda: None,
        lambda: None,
        lambda: SETTINGS.update(gain=2.0),
        lambda: monkeypatch.setattr(Scaled, "dequantize", lambda self: self.numbers * 0.5),
    ):
        change()
        close(model(x), plain(x))
        assert SETTINGS["seen"][-4:-2] == SETTINGS["seen"][-2:] and len(SETTINGS["seen"]) % 4 == 0
    assert counts()[0] == 3


@torch.no_grad()
def test_a_wrappers_own_layout_and_class_are_guarded():
    function = lambda w: torch.ones(w.shape[0] + w.size(1) + w.ndim + len(w), dtype=w.dtype)
    compiled = compile(function, backend="aten", dynamic=False)
    weights = scaled(2, 3), scaled(4, 3), scaled(4, 3, cls=Watching), torch.ones(4, 3)
    for weight in (*weights, Scaled(weights[0].numbers, torch.tensor(1.0).double())):
        close(compiled(weight), function(weight))
    assert counts()[0] == 5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.autocast])
def test_a_subclass_gets_the_operators_that_eager_gives_it(mode):
    plain, x = linear().requires_grad_(False), torch.randn(5, 8)
    model = compile(plain, backend="aten")
    for block in (torch.no_grad(), mode("cpu") if mode is torch.autocast else mode()):
        with block:
            close(model(x), plain(x), 1e-6)
    assert counts()


@pytest.mark.parametrize("cls", [Scaled, Watching])
def test_a_frozen_wrapper_passes_on_the_gradient_of_the_operator_and_not_of_its_own_code(cls, backend):
    plain = nn.Sequential(nn.Linear(8, 8), stack(cls=cls))
    same_training(compile(plain, backend=backend), plain, torch.randn(2, 5, 8, requires_grad=True))
    assert counts()


def test_a_gradient_through_a_wrapper_can_be_differentiated_again():
    plain, x = stack(1), torch.randn(5, 8, requires_grad=True)

    def second(model):
        (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    close(second(compile(plain, backend="aten")), second(plain))
    assert counts()


def test_a_whole_training_step_leaves_a_frozen_wrapper_alone():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), linear())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return step

    steps, x = (compile(make(), backend="aten"), make()), torch.randn(4, 8)
    close(*([step(x) for _ in range(3)] for step in steps))
    assert counts()


@torch.no_grad()
def test_wrappers_are_taken_and_returned_at_any_size_and_offset(backend):
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2)))
    function = lambda x: (plain(x)[1:].mT, x[1:], x, torch.cat([x, x.a]).max(0).values)
    compiled = compile(function, backend=backend)
    for x in (two(3, 8), two(5, 8), two(9, 8), two(9, 8)[2:]):
        got = compiled(x)
        assert got[2] is x
        for pair in zip(got, function(x), strict=True):
            same_pairs(*pair)
    assert counts()[0] <= 3


@torch.no_grad()
def test_wrappers_pass_between_repeated_layers_and_round_a_loop():
    class Twice(nn.Linear):
        def forward(self, x):
            return TwoTensor(y := super().forward(x), -y)

    layers = nn.ModuleList(Twice(8, 8) for _ in range(3))

    def function(x):
        total = sum(layer(x) for layer in layers)
        for _ in range(12):
            total = (total * 1.5).sin()
        return total

    x = torch.randn(4, 8)
    same_pairs(compile(function, backend="aten")(x), function(x))
    assert counts()


@torch.no_grad()
def test_an_update_of_a_wrapper_reaches_its_inner_tensors():
    function = lambda w, x: w.mul_(2) @ x
    compiled, x, ours = compile(function, backend="aten"), torch.randn(3, 3), scaled(3, 3)
    theirs = Scaled(ours.numbers, ours.scale.clone())
    for _ in range(2):
        close((compiled(ours, x), ours.scale), (function(theirs, x), theirs.scale))
    assert counts() == (1, 1)


def test_a_backward_raises_if_its_wrapper_has_been_updated():
    compiled = lenient(lambda w, x: ((x @ w).sum(), w.mul_(2))[0], backend="aten")
    with pytest.warns(aotmod.EagerFallbackWarning, match="Scaled"):
        loss = compiled(scaled(3, 3), torch.randn(3, 3, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_with_wrappers_is_saved_and_loaded(tmp_path):
    model = compile(stack(cls=Watching))
    with torch.no_grad():
        model(torch.randn(5, 8))
    aotmod.save(model, tmp_path / "model.aotmod")
    code = """
        import torch, aotmod, test_subclasses as t
        plain, x = t.stack(cls=t.Watching), torch.randn(5, 8)
        aotmod.load("model.aotmod")
        with torch.no_grad():
            t.close(t.compile(plain)(x), plain(x))
        print(list(t.counts()))
    """
    assert run_python(code, tmp_path) == [0, 0]


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("weight", "message", "repaired"),
    [
        (
            scaled(8, 8, cls=Pickling),
            r"self.weight, a Pickling, whose code(?s:.*)its dequantize\(\)",
            Pickling.dequantize,
        ),
        (torch.randn(8, 8).as_subclass(Marked), r"Marked(?s:.*)as_subclass", lambda w: w.as_subclass(torch.Tensor)),
        (
            scaled(8, 8).requires_grad_(),
            r"a Scaled, which requires grad(?s:.*)Freeze",
            lambda w: w.requires_grad_(False),
        ),
    ],
    ids=["own code", "no wrapper", "trained"],
)
def test_a_subclass_that_cannot_be_compiled_is_named_with_a_repair_that_works(weight, message, repaired):
    plain, x = nn.Linear(8, 8), torch.randn(5, 8)
    del plain.weight
    plain.weight = weight
    model = lenient(plain, backend="aten")
    with pytest.warns(aotmod.EagerFallbackWarning, match=message):
        close(model(x), plain(x))
    plain.weight, before = repaired(weight), aotmod.stats().eager_calls
    close(model(x), plain(x))
    assert aotmod.stats().eager_calls == before


def test_a_wrapper_that_would_carry_a_gradient_runs_eagerly():
    plain, x = nn.Linear(8, 8), two(5, 8)
    with pytest.warns(aotmod.EagerFallbackWarning, match="TwoTensor"):
        assert lenient(plain, backend="aten")(x).grad_fn.name() == plain(x).grad_fn.name()


@pytest.mark.parametrize("cls", [Scaled, Watching])
@pytest.mark.parametrize("depth", [1, 5])
@pytest.mark.parametrize("compiles_update", [False, True])
def test_a_backward_raises_after_a_weight_that_it_reads_was_updated(cls, depth, compiles_update, backend):
    def update(weight):
        weight.t().mul_(2)

    plain, x = stack(depth, cls), torch.randn(2, 8, requires_grad=True)
    model, update = compile(plain, backend=backend), compile(update, backend=backend) if compiles_update else update
    for run in (plain, model, model):
        run(x).sum().backward()
        loss = run(x).sum()
        update(plain[-1][0].weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert counts()[0] == 1 + compiles_update


@pytest.mark.parametrize("function", [lambda w: (w.t(), w), lambda w: ((v := w.clone()).t(), v.detach())])
def test_a_returned_view_of_a_wrapper_shares_its_version(function):
    compiled, x = compile(function, backend="aten"), torch.randn(3, 3, requires_grad=True)
    for run in (function, compiled, compiled):
        view, other = run(scaled(3, 3))
        (x @ view).sum().backward()
        loss = (x @ view).sum()
        other.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert counts()[0] == 1


def test_updates_that_eager_does_not_count_leave_a_backward_alone():
    def step(x, weight, other):
        other.mul_(2)
        weight.data.mul_(1)
        return F.linear(x, weight)

    compiled, x, weight, other = compile(step), torch.randn(2, 8, requires_grad=True), scaled(8, 8), scaled(8, 8)
    losses = [run(x, weight, other).sum() for run in (step, compiled, compiled)]
    assert (weight._version, other._version) == (0, 3)
    gradients = [torch.autograd.grad(loss, x) for loss in losses]
    close(gradients[2], gradients[0])
