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
