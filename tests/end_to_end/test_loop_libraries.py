"""Libraries whose models are long loops train as they do in eager: torchdiffeq and snntorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotmod
from aotmod import twin
from helpers import close, compile, counts, is_fused, lenient

pytestmark = pytest.mark.exhaustive


def trains_like(compiled, eager, x):
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (compiled, eager)]
    for _ in range(4):
        losses = []
        for model, optimizer in zip((compiled, eager), optimizers):
            optimizer.zero_grad()
            losses.append(F.mse_loss(result := model(x), torch.ones_like(result)))
            losses[-1].backward()
            optimizer.step()
        close(*losses)
    close(compiled.state_dict(), eager.state_dict(), 1e-3)


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, t, y):
        return self.net(torch.cat([y, t.expand(len(y), 1)], 1))


class NeuralODE(nn.Module):
    def __init__(self, method, points):
        super().__init__()
        self.dynamics, self.method, self.times = Dynamics(), method, torch.linspace(0, 1, points)

    def forward(self, y):
        from torchdiffeq import odeint

        return odeint(self.dynamics, y, self.times, method=self.method, rtol=1e-4, atol=1e-5)


def test_rk4_over_100_points_is_one_loop():
    pytest.importorskip("torchdiffeq")
    eager = NeuralODE("rk4", 100)
    trains_like(compiled := compile(copy.deepcopy(eager)), eager, torch.randn(5, 2))
    [variant] = twin.site_of(compiled).finder.variants
    assert counts()[0] == 1 and [link.operation for link in variant.plan.links].count("loop") == 1


def test_dopri5_runs_its_modules_compiled_and_the_warning_names_the_cause():
    pytest.importorskip("torchdiffeq")
    eager = NeuralODE("dopri5", 5)
    with pytest.warns(aotmod.EagerFallbackWarning, match=r"updates an input of a custom Function through \.data"):
        trains_like(compiled := lenient(copy.deepcopy(eager)), eager, torch.randn(5, 2))
    assert ["dynamics"] in [variant.layers for variant in aotmod.explain(compiled).variants]


class Spiking(nn.Module):
    def __init__(self, snntorch):
        super().__init__()
        self.linears = nn.ModuleList([nn.Linear(16, 32), nn.Linear(32, 4)])
        self.first, self.second = snntorch.Leaky(beta=0.9), snntorch.Leaky(beta=0.8, learn_beta=True)

    def forward(self, currents):
        inner, outer, spikes, levels = self.first.init_leaky(), self.second.init_leaky(), [], []
        for step in range(100):
            spike, inner = self.first(self.linears[0](currents[step]), inner)
            spike, outer = self.second(self.linears[1](spike), outer)
            spikes.append(spike)
            levels.append(outer)
        return torch.stack(spikes).mean(0) + torch.stack(levels).mean(0)


def test_snntorch_over_100_steps_is_one_loop():
    eager = Spiking(pytest.importorskip("snntorch"))
    trains_like(compiled := compile(copy.deepcopy(eager)), eager, torch.rand(100, 4, 16))
    builds = twin.site_of(compiled).finder.variants[-1].chain.builds
    assert counts()[0] == 2 and is_fused(compiled)  # the neurons' state has no size at the first call
    assert any(build.computation.steps for build in builds)
