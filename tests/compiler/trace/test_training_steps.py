"""Whole training steps and derivatives inside compiled code end as in eager."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

import aotmod
from aotmod.dispatch import catalog
from helpers import close, compile, counts, is_fused, lenient


def net(*extra):
    return nn.Sequential(nn.Linear(4, 8), *extra, nn.Tanh(), nn.Linear(8, 1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def deep(depth=12):
    return nn.Sequential(*(Block() for _ in range(depth)), nn.Linear(4, 1))


def state(*things):
    found = []
    for thing in things:
        if isinstance(thing, nn.Module):
            found += [thing.state_dict(), [(p.grad, p.requires_grad) for p in thing.parameters()]]
            found += [[p.grad.is_contiguous() for p in thing.parameters() if p.grad is not None]]
        else:
            found.append(thing.state_dict()["state"])
    return copy.deepcopy(found)


def same(scenario, tolerance=1e-4, compiler=compile, **options):
    """The scenario takes a compiler, and returns what it has seen."""
    seen = []
    for each in (lambda target: target, functools.partial(compiler, **options)):
        torch.manual_seed(0)
        seen.append(scenario(each))
    close(seen[1], seen[0], tolerance)


def fit(make_optimizer, make_model=net, calls=5, inside=None, schedule=None, zero=optim.Optimizer.zero_grad):
    def scenario(compile):
        model = make_model()
        optimizer, dtype = make_optimizer(model.parameters()), next(model.parameters()).dtype
        scheduler = schedule and schedule(optimizer)

        def step(x, y):
            zero(optimizer)
            loss = F.mse_loss(model(x), y)
            loss.backward()
            extra = inside and inside(model, loss)
            optimizer.step()
            return loss, extra

        step = scenario.step = compile(step)
        seen = []
        for _ in range(calls):
            loss, extra = step(torch.randn(6, 4, dtype=dtype), torch.randn(6, 1, dtype=dtype))
            seen += [loss.detach(), loss.requires_grad, extra, state(model, optimizer)]
            if scheduler:
                scheduler.step()
        return seen

    return scenario


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.1),
    "Nesterov": lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True, weight_decay=0.01),
    "AMSGrad": lambda p: optim.Adam(p, 0.01, amsgrad=True, maximize=True, weight_decay=0.1),
    "AdamW foreach": lambda p: optim.AdamW(p, 0.01, foreach=True),
    "Adam fused": lambda p: optim.Adam(p, 0.01, fused=True),
    "Adam with a tensor for lr": lambda p: optim.Adam(p, torch.tensor(0.01)),
    "SGD foreach": lambda p: optim.SGD(p, 0.1, 0.9, foreach=True),
    "groups": lambda p: optim.AdamW([{"params": [w], "lr": 0.01 * w.dim(), "weight_decay": w.dim() - 1} for w in p]),
    **{name: getattr(optim, name) for name in "Adadelta Adagrad Adamax ASGD NAdam RMSprop Rprop".split()},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_is_traced_and_its_step_count_costs_no_trace(name):
    same(fit(OPTIMIZERS[name]))
    assert counts()[0] <= 2


@pytest.mark.parametrize("name", ["RAdam", "Adafactor"])
def test_an_optimizer_may_read_values(name):
    same(fit(getattr(optim, name), calls=8))
    counts()


def test_a_step_is_one_fused_graph_and_a_late_change_of_rate_costs_nothing():
    clip = lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scenario = fit(
        lambda p: optim.AdamW(p, 0.01), calls=9, inside=clip, schedule=lambda o: optim.lr_scheduler.StepLR(o, 3)
    )
    same(scenario)
    assert counts() == (2, 2) and is_fused(scenario.step)  # the first call makes the optimizer's state


@pytest.mark.parametrize(
    "schedule, traces",
    [
        (lambda optimizer: optim.lr_scheduler.CosineAnnealingLR(optimizer, 30), 3),
        (lambda optimizer: optim.lr_scheduler.MultiStepLR(optimizer, [3, 7, 8, 12, 15, 15], 0.5), 4),
        (lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5 if n in {5, 9} else 1.0), 4),
    ],
)
def test_a_scheduler_may_step_inside(schedule, traces):
    def scenario(compile):
        model = net()
        optimizer = optim.SGD(model.parameters(), 0.1)
        scheduler = schedule(optimizer)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            scheduler.step()

        step = compile(step)
        return [(step(torch.randn(6, 4)), state(model), scheduler.get_last_lr()) for _ in range(20)]

    same(scenario)
    assert counts()[0] <= traces


def test_momentum_may_follow_a_schedule():
    schedule = lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    same(fit(optim.Adam, calls=10, schedule=schedule))
    assert counts()[0] == 2


@pytest.mark.parametrize(
    "options",
    [
        dict(make_model=lambda: net(nn.BatchNorm1d(8), nn.Dropout(0.3))),
        dict(make_model=lambda: net().double()),
        dict(make_model=lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), net())),
        dict(zero=lambda optimizer: optimizer.zero_grad(set_to_none=False)),
        dict(zero=lambda optimizer: None),
        dict(inside=lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.05)),
        dict(inside=lambda _, loss: loss.item() * 2),
        dict(inside=lambda model, _: bool(model[0].weight.grad.norm() > 1e-9)),
    ],
)
def test_what_a_step_may_hold(options):
    same(fit(optim.Adam, **options), backend="aten")  # Adam blows up the rounding in a bias before a batch norm
    assert counts()[0] <= 3


def test_half_precision_weights():
    same(fit(optim.Adam, lambda: net().bfloat16(), calls=3), 3e-2)
    assert counts()[0] == 2


def test_a_deep_model_shares_builds_between_its_layers_and_their_updates():
    builds = []
    for depth in (16, 18):
        aotmod.reset()
        clipped = lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        same(fit(optim.AdamW, functools.partial(deep, depth), calls=2, inside=clipped), 1e-3)
        builds.append(len(catalog._builds))
        assert counts()[0] == 2
    assert builds[0] == builds[1]


def test_a_backward_crosses_a_read_of_a_value(backend):
    def scenario(compile):
        actor, critic = net(), net()
        optimizer = optim.SGD([*actor.parameters(), *critic.parameters()], 0.1)

        def step(x, action):
            optimizer.zero_grad()
            value = critic(x)
            chance = torch.distributions.Normal(actor(x), 1.0).log_prob(action)
            chance.mean().backward()
            value.square().mean().backward()
            optimizer.step()

        step = compile(step)
        return [(step(torch.randn(6, 4), torch.randn(6, 1)), state(actor, critic)) for _ in range(3)]

    same(scenario, backend=backend)
    assert counts()[0] == 2


def test_a_skipped_step_leaves_no_mark():
    def scenario(compile):
        model = net()
        optimizer = optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            assert x.isfinite().all()
            (loss := model(x).square().mean()).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 100) < 1:
                optimizer.step()
            return loss.item()

        step = compile(step)
        return [(step(torch.randn(6, 4) * scale), state(model, optimizer)) for scale in (0.1, 9, 0.1, 0.1, 9, 0.1)]

    same(scenario)
    counts()


def test_weights_are_frozen_for_a_part_of_the_step():
    def scenario(compile):
        maker, judge = nn.Linear(4, 4), net()
        optimizers = [optim.SGD(m.parameters(), 0.1) for m in (maker, judge)]

        def step(z):
            judge.requires_grad_(False)
            judge(maker(z)).mean().backward()
            for p in judge.parameters():
                p.requires_grad = True
            judge(maker(z).detach()).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        step = compile(step)
        return [(step(torch.randn(6, 4)), state(maker, judge)) for _ in range(3)]

    same(scenario)
    assert counts()[0] == 1


@pytest.mark.parametrize("through_data", [False, True])
def test_an_update_written_by_hand(through_data):
    def scenario(compile):
        model = net()

        def step(x):
            model.zero_grad()
            model(x).square().mean().backward()
            for p in model.parameters():
                if through_data:
                    p.data -= 0.1 * p.grad.data
                else:
                    with torch.no_grad():
                        p -= 0.1 * p.grad

        step = compile(step)
        return [(step(torch.randn(6, 4)), state(model)) for _ in range(3)]

    same(scenario)
    counts()


POLYAK = [
    lambda target, p: target.data.copy_(0.1 * p.data + 0.9 * target.data),
    lambda target, p: torch.add(target.data.mul_(0.9), p.data, alpha=0.1, out=target.data),
    lambda target, p: torch.lerp(target.data[:1], p.data[:1], 0.1, out=target.data[:1]),
    lambda target, p: setattr(target, "data", 0.1 * p.data + 0.9 * target.data),
]


@pytest.mark.parametrize(
    "update, ending", [*((update, "detach") for update in POLYAK), (POLYAK[0], "item"), (POLYAK[1], "graph")]
)
def test_a_target_network_follows_through_data(update, ending):
    def scenario(compile):
        model, target, seen = net(), net(), []
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x):
            with torch.set_grad_enabled(ending == "detach"):
                wanted = target(x).detach()
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), wanted)).backward()
            optimizer.step()
            number = ending == "item" and loss.item()
            for pair in zip(target.parameters(), model.parameters()):
                update(*pair)
            return model(x) if ending == "graph" else (loss.detach(), number)

        step = scenario.step = compile(step)
        for _ in range(3):
            pending = target(torch.randn(6, 4)).sum()  # its backward would raise if the step bumped a version
            seen += [step(torch.randn(6, 4)), pending.backward(), state(model, target)]
        return seen

    same(scenario)
    assert counts()[0] <= 2 and (ending != "detach" or not aotmod.explain(scenario.step).variants[0].parts)


@pytest.mark.parametrize(
    "ending", [lambda w, old: w * 1, lambda w, old: w.data.sum().item(), lambda w, old: old, lambda w, old: old * 1]
)
@pytest.mark.filterwarnings("ignore::aotmod.EagerFallbackWarning")
def test_an_assignment_to_data_is_seen_by_the_tensor_and_not_by_its_aliases(ending):
    def scenario(compile):
        def step():
            old = weight.detach()
            weight.data = weight.data + 1
            return ending(weight, old)

        weight, step = torch.zeros(2), compile(step)
        return weight.detach(), [step() for _ in range(2)], weight

    same(scenario, compiler=lenient, backend="aten")


def test_data_that_is_assigned_and_put_back_is_unchanged():
    def step():
        old = weight.data
        weight.data = old + 1
        weight.data = old

    weight = torch.zeros(2)
    with pytest.warns(aotmod.EagerFallbackWarning, match="assigns to a tensor's .data"):
        lenient(step, backend="aten")()
    assert weight.tolist() == [0, 0]


def test_gradients_that_eager_would_share_are_separate():
    a, b = (torch.zeros(3, requires_grad=True) for _ in range(2))
    weight = torch.ones(3)
    compile(lambda: (a + b).backward(weight))()
    a.grad += 1
    assert (a.grad.tolist(), b.grad.tolist(), weight.tolist()) == ([2] * 3, [1] * 3, [1] * 3)


def test_a_returned_loss_has_a_freed_graph_unless_it_was_retained():
    model = net()

    def step(x, retain):
        (loss := model(x).sum()).backward(retain_graph=retain)
        return loss

    step, x = compile(step), torch.randn(6, 4)
    with pytest.raises(RuntimeError, match="a second time"):
        step(x, False).backward()
    once = model[0].weight.grad.clone()
    step(x, True).backward()
    close(model[0].weight.grad, 3 * once)


def test_a_second_backward_raises_as_in_eager():
    def step(x):
        loss = model(x).sum()
        loss.backward()
        loss.backward()

    model = net()
    with pytest.raises(RuntimeError, match="a second time"):
        lenient(step)(torch.randn(6, 4))


@pytest.mark.parametrize(
    "hook",
    [
        lambda p, note: p.register_hook(note),
        lambda p, note: p.register_post_accumulate_grad_hook(note),
        lambda p, note: (node := torch.autograd.graph.get_gradient_edge(p).node, node.register_hook(note)),
    ],
)
def test_a_gradient_hook_that_comes_later_makes_the_step_eager(hook):
    model, seen = net(), []
    step = lenient(lambda x: model(x).sum().backward())
    for _ in range(3):
        step(torch.randn(6, 4))
    assert counts()[0] == 2
    kept = hook(model[0].weight, lambda *_: seen.append(1))
    with pytest.warns(aotmod.EagerFallbackWarning, match="gradient hook"):
        step(torch.randn(6, 4))
    assert seen == [1] and kept


def test_a_history_from_outside_makes_the_step_eager():
    before, model = nn.Linear(4, 4), net()
    step = lenient(lambda x: model(x).sum().backward())
    for _ in range(2):
        step(torch.randn(6, 4, requires_grad=True))
    with pytest.warns(aotmod.EagerFallbackWarning, match="history began outside"):
        step(before(torch.randn(6, 4)))
    assert before.weight.grad is not None


def slope(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


@pytest.mark.parametrize("make", [net, functools.partial(deep, 3)])
def test_a_step_may_train_on_second_derivatives(make):
    def scenario(compile):
        model = make()
        optimizer = optim.SGD(model.parameters(), 0.01)

        def step(x):
            optimizer.zero_grad()
            x.requires_grad_(True)
            (loss := slope(slope(model(x), x)[:, :1], x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        step, points = compile(step), [torch.randn(6, 4) for _ in range(3)]
        return [(step(x), x.requires_grad, x.grad, state(model)) for x in points]

    same(scenario)
    assert counts()[0] == 2


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_forces_come_from_an_energy(training, reads):
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = deep(3)

        def forward(self, positions):
            if reads and not training:
                assert positions.isfinite().all()
            with torch.enable_grad():
                positions = positions.detach().requires_grad_()
                energy = self.energy(positions[positions[:, 0] > -9] if reads and training else positions).sum()
                return energy, -torch.autograd.grad(energy, positions, create_graph=self.training)[0]

    def scenario(compile):
        field = compile(Field().train(training))
        with torch.set_grad_enabled(training):
            energy, forces = field(torch.randn(5, 4))
        if training:
            (energy + forces.square().sum()).backward()
        return energy.detach(), forces.detach(), energy.requires_grad, forces.requires_grad, state(field)

    same(scenario)
    counts()


def test_a_leaf_that_is_returned_is_a_leaf():
    def attack(x):
        delta = torch.zeros_like(x, requires_grad=True)
        model(x + delta).sum().backward(inputs=[delta])
        return delta, (delta * 2).sum()

    model, x = net(), torch.randn(6, 4)
    (got, total), (wanted, _) = compile(attack)(x), attack(x)
    total.backward()
    assert got.is_leaf and model[0].weight.grad is None
    close(got.grad, wanted.grad + 2)


def test_a_custom_backward_is_used():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -3 * gradient)

    class Reverse(nn.Module):
        def forward(self, x):
            return Reversed.apply(x)

    same(fit(optim.Adam, lambda: net(Reverse())))
    counts()


MODEL, SQUARES = net(), vmap(lambda row, shift: row @ row + shift, (0, None))
TRANSFORMED = {
    "made outside": lambda x: SQUARES(x, 2.0),
    "per sample": lambda x: vmap(grad(lambda w, x: functional_call(MODEL, w, x).sum()), (None, 0))(
        dict(MODEL.named_parameters()), x
    )["0.weight"],
    "with aux": lambda x: grad_and_value(lambda x: (MODEL(x).sum(), x * 2), has_aux=True)(x)[0],
    "jacrev": lambda x: vmap(jacrev(MODEL))(x),
    "jacfwd": lambda x: jacfwd(MODEL)(x[0]),
    "hessian": lambda x: vmap(hessian(MODEL))(x),
    "hessian of a sum": lambda x: vmap(hessian(lambda row: MODEL(row).sin().sum() + row.sin().sum()))(x),
    "jvp": lambda x: jvp(MODEL, (x,), (x.cos(),))[1],
    "vjp": lambda x: vjp(MODEL, x)[1](x[:, :1])[0],
    "functional": lambda x: torch.autograd.functional.jacobian(MODEL, x[0], create_graph=True),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_transform_inside_compiled_code_can_be_trained_through(name):
    def scenario(compile):
        function, seen = compile(TRANSFORMED[name]), []
        for size in (3, 5):
            x = torch.randn(size, 4, requires_grad=True)
            y = function(x)
            seen += [y.detach(), torch.autograd.grad(y.square().sum(), [x, MODEL[0].weight], allow_unused=True)]
        return seen

    same(scenario)
    counts()
