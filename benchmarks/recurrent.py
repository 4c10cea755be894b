"""The recurrences for which the speed of loops is stated."""

import torch
from torch import nn

import aotmod


class GatedRNN(nn.Module):
    """Takes (length, batch, inputs). `forward` is written with scan, and `loop` is the same in plain Python."""

    def __init__(self, inputs, width):
        super().__init__()
        self.drive, self.recur = nn.Linear(inputs, 2 * width), nn.Linear(width, 2 * width, bias=False)

    def step(self, state, drive):
        candidate, gate = (drive + self.recur(state)).chunk(2, -1)
        gate = gate.sigmoid()
        state = gate * state + (1 - gate) * candidate.tanh()
        return state, state

    def forward(self, xs):
        return aotmod.scan(self.step, xs.new_zeros(xs.shape[1], self.recur.in_features), self.drive(xs))

    def loop(self, xs):
        state, ys = xs.new_zeros(xs.shape[1], self.recur.in_features), []
        for drive in self.drive(xs):
            state, y = self.step(state, drive)
            ys.append(y)
        return state, torch.stack(ys)


class TimeLoop(nn.Module):
    """A recurrence as people write it, with no scan."""

    def __init__(self):
        super().__init__()
        self.drive, self.recur = nn.Linear(16, 64), nn.Linear(32, 64, bias=False)

    def forward(self, xs):
        state, states, driven = xs.new_zeros(xs.shape[1], 32), [], self.drive(xs)
        for t in range(xs.shape[0]):
            a, b = (driven[t] + self.recur(state)).chunk(2, -1)
            state = a.tanh() * b.sigmoid()
            states.append(state)
        return torch.stack(states)


class Spike(torch.autograd.Function):
    """A step function, with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx, level):
        ctx.save_for_backward(level)
        return (level > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


class SpikingNetwork(nn.Module):
    """Two layers of leaky integrate-and-fire neurons. It takes (length, batch, 16), and gives the rates of spikes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 32), nn.Linear(32, 8)])

    def forward(self, currents):
        levels, record = [currents.new_zeros(currents.shape[1], layer.out_features) for layer in self.layers], []
        for spikes in currents:
            for index, layer in enumerate(self.layers):
                level = 0.9 * levels[index] + layer(spikes)
                spikes = Spike.apply(level - 1)
                levels[index] = level - spikes.detach()
            record.append(spikes)
        return torch.stack(record).mean(0)


def newton(a):
    x = a
    while (x * x - a).abs().max() > 1e-6 * a.max():
        x = (x + a / x) / 2
    return x


def k_means(points, centres):
    for _ in range(100):
        labels = (points[:, None] - centres).square().sum(-1).argmin(1)
        members = (labels[:, None] == torch.arange(len(centres))).float()
        new = members.T @ points / members.sum(0)[:, None].clamp(min=1)
        if (new - centres).abs().max() < 1e-4:
            break
        centres = new
    return new
