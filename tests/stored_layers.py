"""Layers that several processes import. The files in data/ were made from Affine, so its code must not change."""

import copy

import torch
from torch import nn

import aotmod


class Affine(nn.Module):
    def __init__(self, gain=2.0):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(4)), gain

    def forward(self, x):
        return (x * self.weight).tanh() * self.gain


class Cache:
    def __init__(self):
        self.keys, self.length = {}, 0


class Attend(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.key = index, nn.Linear(8, 8)

    def forward(self, x, cache):
        keys = self.key(x)
        if self.index in cache.keys:
            keys = torch.cat([cache.keys[self.index], keys])
        cache.keys[self.index] = keys
        cache.length += len(x)
        return (x @ keys.T).softmax(-1) @ keys


def serve():
    """A compiled model, and whether its outputs, gradients and cache agree with eager's."""
    eager = nn.ModuleList(Attend(index) for index in range(3))
    compiled = aotmod.compile_layers(copy.deepcopy(eager), dynamic=True, strict=True)
    chunks, results = [torch.randn(length, 8) for length in (3, 2, 5, 4)], []
    for model in (eager, compiled):
        cache, loss = Cache(), 0
        for x in chunks:
            for layer in model:
                x = layer(x, cache)
            loss = loss + x.square().sum()
        loss.backward()
        results.append([loss, torch.tensor(cache.length), *cache.keys.values(), *(p.grad for p in model.parameters())])
    return compiled, all(torch.allclose(a, b, atol=1e-3) for a, b in zip(*results))
