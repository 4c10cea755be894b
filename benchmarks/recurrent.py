"""The recurrence for which the speed of scan is stated."""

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
