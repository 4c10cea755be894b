"""Small networks, beside JAX: whole training steps, derivatives and plain loops. Then a policy and a graph network."""

import functools
import re
from pathlib import Path

import jax
import optax
import torch
import torch.nn.functional as F
from torch import nn

import aotmod
import peers
from harness import Result, progress, race, timed, training_step
from networks import FirstOutput, mlp
from recurrent import TimeLoop


def as_jax(tensor):
    return jax.numpy.asarray(tensor.detach().numpy().copy())


def race_of_steps(title, steps):
    """Each has weights of its own, and gives its loss. The first ten must be the first contestant's."""
    progress(title)
    losses = [torch.tensor([float(step()) for _ in range(10)]) for step in steps.values()]
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-3, atol=1e-5)
    return Result(title, "us", {name: time * 1e6 for name, time in timed(steps, rounds=15).items()})


def adam_steps():
    x, y, models = torch.randn(32, 16), torch.randn(32, 4), [mlp(16, 64, 64, 4) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())

    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def loss_of(weights, h, target):
        for index in range(0, len(weights), 2):
            h = (jax.numpy.tanh(h) if index else h) @ weights[index] + weights[index + 1]
        return ((h - target) ** 2).mean()

    @jax.jit
    def update(weights, moments, *batch):
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        changes, moments = adam.update(gradients, moments)
        return optax.apply_updates(weights, changes), moments, loss

    def in_jax():
        *state[:], loss = update(*state, *batch)
        return loss.block_until_ready()

    adam, weights, batch = optax.adam(1e-3), [as_jax(p.t()) for p in models[0].parameters()], [as_jax(x), as_jax(y)]
    state = [weights, adam.init(weights)]
    eager, ours = (functools.partial(step, model, torch.optim.Adam(model.parameters())) for model in models)
    steps = {"eager": eager, "aotmod": aotmod.compile(ours, strict=True)}
    return {name: functools.partial(each, x, y) for name, each in steps.items()} | {"JAX": in_jax}


def guides_example(name):
    """As the guide has it, with and without its decorator."""
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/training.md").read_text(), re.DOTALL)
    code, steps = next(block for block in blocks if f"def {name}(" in block), {}
    for contestant, text in (("eager", re.sub(r"@aotmod.*\n", "", code)), ("aotmod", code)):
        torch.manual_seed(0)
        exec(text, scope := {"torch": torch, "nn": nn, "aotmod": aotmod, "__name__": __name__})
        steps[contestant] = functools.partial(scope[name], *scope["batch"])
    return steps


def double_backward():
    net, x = mlp(2, 32, 32, 1), torch.randn(128, 2, requires_grad=True)

    def derivatives(model):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), [net[0].weight, net[2].weight])

    return {name: functools.partial(derivatives, peers.ALL[name](net, x)) for name in ("eager", "aotmod")}


def time_loops():
    def forward(drive, bias, recur, xs):
        def step(state, x):
            a, b = jax.numpy.split(x + state @ recur.T, 2, -1)
            return (jax.numpy.tanh(a) * jax.nn.sigmoid(b),) * 2

        return jax.lax.scan(step, jax.numpy.zeros((4, 32)), xs @ drive.T + bias)[1]

    def in_jax(function):
        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(*inputs))

    loop, xs = TimeLoop(), torch.randn(500, 4, 16)
    inputs = [as_jax(tensor) for tensor in (*loop.parameters(), xs)]
    with torch.no_grad():
        yield race(
            "a plain loop of 500 steps, inference",
            peers.calls(loop, xs, ["eager", "aotmod"]) | {"JAX": in_jax(forward)},
        )
    steps = trained(loop, xs) | {"JAX": in_jax(jax.grad(lambda *given: forward(*given).sum(), range(3)))}
    yield race("a plain loop of 500 steps, training", steps, rounds=15)


def trained(model, x, names=("eager", "aotmod")):
    return {name: training_step(peers.ALL[name](model, x), model.parameters(), x) for name in names}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(8, 64, 64, 4)

    def forward(self, state):
        choice = torch.distributions.Categorical(logits=self.actor(state), validate_args=True)
        return choice.log_prob(choice.probs.argmax(-1)) + choice.entropy()


class GraphNetwork(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GraphSAGE

        super().__init__()
        self.net, self.edges = GraphSAGE(16, 32, 3), torch.randint(60, (2, 240))

    def forward(self, x):
        return self.net(x, self.edges)


def run():
    yield race_of_steps("a step with Adam", adam_steps()).faster("eager", 5).faster("JAX", 1.2)
    yield race_of_steps("a PPO update", guides_example("update"))
    yield race_of_steps("a physics-informed step", guides_example("fit"))
    yield race("a double backward", double_backward()).faster("eager", 1.3)
    yield from (result.faster("eager", 10).faster("JAX", 1.5) for result in time_loops())
    for layer, length, bound in ((nn.LSTM(8, 32), 14, 0.9), (nn.GRU(8, 32), 200, 3)):
        title = f"nn.{type(layer).__name__} over {length} steps, training"
        yield race(title, trained(FirstOutput(layer), torch.randn(length, 4, 8))).faster("eager", bound)
    with torch.no_grad():
        result = race("a policy with validation", peers.calls(Policy(), torch.randn(1, 8), ["eager", "aotmod"]))
    yield result.faster("eager", 6)
    steps = trained(GraphNetwork(), torch.randn(60, 16), ["eager", "aotmod", "torch.compile"])
    yield race("GraphSAGE, training", steps).faster("torch.compile", 1)
