"""Among the tensors that a caller can see, autograd's graph is eager's."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotmod
from helpers import close, compile, counts, is_fused, lenient, pair, same_training

pytestmark = pytest.mark.usefixtures("hit_path")


def nodes_behind(tensor):
    found, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def leaves_behind(tensor):
    return {id(node.variable) for node in nodes_behind(tensor) if hasattr(node, "variable")}


def same_with_a_hook(function, *inputs, **options):
    """A hook on the first output doubles its gradient, to which all the outputs add."""
    found = []
    for run in (compiled := compile(function, **options), function):
        outputs = run(*inputs)
        outputs[0].register_hook(lambda gradient: 2 * gradient)
        found.append([outputs, torch.autograd.grad(sum(out.sin().sum() for out in outputs), inputs)])
    close(*found)
    assert is_fused(compiled)


def test_a_layer_with_one_output_is_one_node():
    out = compile(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))(torch.randn(3, 4))
    assert [node.name() for node in nodes_behind(out) if not hasattr(node, "variable")] == ["CompiledBackward"]


def test_outputs_that_need_the_same_backward_share_a_node():
    layer = nn.Linear(4, 4)
    mean, scale = compile(lambda x: ((h := layer(x))[:, :2].tanh(), h[:, 2:].exp()))(torch.randn(3, 4))
    assert mean.grad_fn is scale.grad_fn


def test_truncated_backpropagation():
    cell = nn.GRUCell(3, 4)
    step, h = compile(lambda x, h: cell(x, h.detach())), torch.zeros(2, 4)
    for _ in range(3):
        (h := step(torch.randn(2, 3), h)).sum().backward()
    assert leaves_behind(h) == set(map(id, cell.parameters()))


def test_an_actor_and_a_critic_each_take_a_backward():
    actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
    outputs = compile(lambda x: (actor(x).tanh(), critic(x)))(torch.randn(3, 4))
    for out, head in zip(outputs, (actor, critic)):
        out.sum().backward()
        assert leaves_behind(out) == set(map(id, head.parameters()))


def test_a_graph_that_saves_nothing_takes_any_number_of_backwards():
    x = torch.ones(2, requires_grad=True)
    free, saving = compile(lambda x: (x + 1).sum())(x), compile(lambda x: (x * 2).sum())(x)
    free.backward(), free.backward(), saving.backward()
    assert x.grad.tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="second time"):
        saving.backward()


def test_an_activation_that_a_hook_keeps_gets_its_gradient():
    eager = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16, 3))
    x, kept, found = torch.randn(2, 1, 4, 4), [], []
    eager[1].register_forward_hook(lambda module, args, out: kept.append(out))
    for model in (compile(copy.deepcopy(eager)), eager):
        found.append(torch.autograd.grad(model(x)[0, 1], kept.pop()))
    close(*found)


def recur(xs):
    h, rows = torch.zeros_like(xs[0]), []
    for x in xs:
        rows.append(h := (h + x).tanh())
    return h, torch.stack(rows)


ATTENTION, CELL = nn.MultiheadAttention(4, 2, batch_first=True), nn.LSTMCell(4, 4)
HOOKED = {
    "features": lambda x: ((h := x.tanh()), h.exp()),
    "a view of a view": lambda x: ((h := x.sin().view(-1, 2)), h[-1]),
    "views of an input": lambda x: ((h := x[1:]), h[0], x.exp()),
    "a cell's state": lambda x: CELL(x, (x, x.cos()))[::-1],
    "attention's weights": lambda x: ATTENTION(x, x, x, average_attn_weights=False)[::-1],
    "a loop's last state": recur,
    "a scan's carry": lambda xs: aotmod.scan(lambda h, x: ((h := (h + x).tanh()), h * 2), xs[0], xs),
    "a reversed scan's": lambda xs: aotmod.scan(lambda h, x: ((h + x).tanh(),) * 2, xs[0], xs, reverse=True),
    "beside a derivative": lambda x: ((h := x.sin()), torch.autograd.grad(h.pow(3).sum(), x, create_graph=True)[0]),
}


@pytest.mark.parametrize("name", HOOKED)
def test_a_hook_on_an_output_sees_the_gradient_from_the_others(name):
    same_with_a_hook(HOOKED[name], torch.randn(40, 4, requires_grad=True))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, cache):
        h = x.tanh()
        query, key, value = self.query(h), self.key(h), self.value(h)
        query, key = query.sin(), key.sin()
        cache += [key, value]
        return x + (query @ key.T).softmax(-1) @ value


def test_repeated_layers_share_the_few_segments_around_what_they_store():
    class Model(nn.ModuleList):
        def forward(self, x, cache):
            for layer in self:
                x = layer(x, cache)
            return x

    (compiled, eager), x, found = pair(Model(Caching() for _ in range(5))), torch.randn(3, 4, requires_grad=True), []
    for model in (compiled, eager):
        found.append(torch.autograd.grad(model(x, cache := []).sum(), [x, *cache]))
    close(*found)
    assert [len(set(part.layers)) for part in aotmod.explain(compiled).variants[0].parts] == [5] * 4


@pytest.mark.parametrize(
    "backend, hit_path", [("aten", "python"), ("auto", "python"), ("auto", "native")], indirect=["hit_path"]
)
def test_what_a_loops_ignored_output_alone_depends_on_gets_nothing(backend):
    policy, scale = nn.Linear(3, 4), torch.ones((), requires_grad=True)

    def rollout(states):
        choices, entropies = [], []
        for state in states:
            choices.append(p := policy(state).masked_fill(torch.arange(4) == 0, -1e9).softmax(-1))
            entropies.append((p * p.log()).nansum() * scale)
        return torch.stack(choices), torch.stack(entropies)

    compiled, states = compile(rollout, backend=backend), torch.randn(40, 3)
    gradients = lambda run: torch.autograd.grad(run(states)[0][:, 1].sum(), [policy.weight, scale], allow_unused=True)
    for _ in range(2):
        close(gradients(compiled), gradients(rollout))
    assert counts() == (1, 1) and "loop" in aotmod.explain(compiled, graph=True).variants[0].graph


def test_the_graph_is_whole_during_a_backward_and_after_its_error():
    model, h = compile(nn.Linear(3, 3)), torch.randn(2, 3, requires_grad=True) * 2
    out, counted = model(h), []
    h.register_hook(lambda _: counted.append(len(leaves_behind(out))) or 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        out.sum().backward()
    assert [*counted, len(leaves_behind(out))] == [3, 3]


def test_a_view_that_is_stored_and_returned_is_one_object():
    kept = []
    assert compile(lambda x: kept.append(row := x[0]) or row)(torch.ones(2, 2)) is kept[0]


def test_a_row_that_a_0d_tensor_picks_is_a_view():
    compiled, memory = compile(lambda memory, scores: memory[scores.argmax()]), torch.zeros(3, 2)
    for scores in torch.eye(3)[[1, 2, 1]]:
        compiled(memory, scores).add_(1)
    assert memory[:, 0].tolist() == [0, 2, 1] and counts() == (1, 1)


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient * STRENGTH[0])


STRENGTH, GUIDED = (2.0,), False


@pytest.mark.parametrize(
    "function", [lambda x: (x, Reversing.apply(x)), lambda x: ((h := x.exp()), Reversing.apply(h))]
)
def test_a_custom_function_that_returns_its_input_gives_a_view(function):
    x = torch.randn(3, requires_grad=True)
    base, view = compile(function)(x)
    assert base.data_ptr() == view.data_ptr()
    close(torch.autograd.grad(view.sum(), x), torch.autograd.grad(function(x)[1].sum(), x))


class Guided(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: F.relu(gradient) if GUIDED else gradient)


def test_a_custom_backward_reads_a_global_when_it_runs(monkeypatch):
    x = torch.ones(2, requires_grad=True)
    with pytest.warns(aotmod.EagerFallbackWarning, match="global GUIDED"):
        out = lenient(lambda x: -Guided.apply(x).sum() + GUIDED)(x)
    monkeypatch.setitem(globals(), "GUIDED", True)
    assert not torch.autograd.grad(out, x)[0].any()
    assert not compile(lambda x: torch.autograd.grad(-Guided.apply(x).sum(), x)[0])(x).any()


def test_a_compiled_sequential_and_its_original_are_one_model():
    original = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    compiled, x = compile(original), torch.ones(2)
    compiled(x)
    original[2] = nn.Tanh()
    compiled.append(nn.Linear(2, 1))
    close(compiled(x), original(x))
    assert list(compiled) == list(original) and type(compiled[0]) is nn.Linear


@pytest.mark.parametrize("widen", [lambda x: x[:1].expand(3, 3), lambda x: x.flatten()[:5].unfold(0, 3, 1)])
def test_a_view_of_a_visible_overlapping_tensor_passes_its_gradient_there(widen):
    def views(x):
        wide = widen(x.sin())
        return wide, wide[:1]

    x = torch.randn(3, 3, requires_grad=True)
    wide, row = compile(views)(x)
    assert row.data_ptr() == wide.data_ptr()
    close(torch.autograd.grad(row.sum(), wide)[0].sum(1), torch.tensor([3.0, 0.0, 0.0]))
    with pytest.raises(RuntimeError, match="is a view and is being modified"):
        row.mul_(2)


def test_an_update_that_no_backward_reaches_adds_no_edge():
    def both(x, y):
        unused = y + 1
        first = y.cos()
        second = x.sin()
        unused[0] = y[1]
        return first, second

    x, y = (torch.randn(3, requires_grad=True) for _ in range(2))
    first, second = compile(both)(x, y)
    assert (leaves_behind(first), leaves_behind(second)) == ({id(y)}, {id(x)})


def test_a_backward_raises_if_a_later_segment_has_overwritten_what_it_needs():
    def both(x, y, count):
        first = x * count.add_(1)
        second = y.sin()
        count.add_(1)
        return first, second

    x, y = (torch.randn(3, requires_grad=True) for _ in range(2))
    with pytest.warns(aotmod.EagerFallbackWarning, match="modified by an inplace"):
        first, _ = lenient(both)(x, y, torch.ones(()))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        first.sum().backward()


class Stopped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.ones_like(x))
    backward = staticmethod(lambda ctx, gradient: None)


@pytest.mark.parametrize("function", [lambda x: torch.linalg.vector_norm(x, 0), lambda x: Stopped.apply(x).sum()])
def test_a_result_whose_gradient_is_always_none_still_has_its_edge(function):
    x, compiled = torch.randn(3, requires_grad=True), compile(function)
    for _ in range(2):
        assert leaves_behind(out := compiled(x)) == {id(x)}
        out.backward()
        assert x.grad is None


def test_a_custom_forward_may_use_no_grad():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.no_grad():
                return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3

    same_training(compile(lambda x: Doubled.apply(x), backend="aten"), Doubled.apply, torch.ones(2, requires_grad=True))
    assert counts() == (1, 1)


@pytest.mark.parametrize("computes_late", [False, True])
def test_a_tensor_is_filled_in_parts_after_a_visible_one(computes_late):
    def function(x, weight):
        first = (x @ weight).tanh()
        second, third = first.sin(), first @ weight
        whole = third.new_empty(2, 8)
        whole[..., :2, :4].copy_(third.exp() if computes_late else third)
        whole[..., 4:] = second
        return first, second, whole.cos().sum()

    same_with_a_hook(function, torch.randn(2, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True))
