"""A parent with 100 and with 1,000 small Blocks, compiled whole and trained, each in a process of its own."""

import json
import subprocess
import sys
import time

import torch
from torch import nn

import aotmod
from harness import Result, progress, resident_kilobytes, training_step
from layers import Block, RMSNorm


class Parent(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 64), RMSNorm(64), nn.Linear(64, 50)
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def measure(depth):
    """A shallow one has made the builds, which are the same for any depth and would hide what grows."""
    torch.set_num_threads(1)
    ids = torch.randint(50, (1, 4))
    aotmod.compile(Parent(2), strict=True)(ids).sum().backward()
    model = Parent(depth)
    wanted = training_step(model, model.parameters(), ids)()
    step = training_step(aotmod.compile(model, strict=True), model.parameters(), ids)
    memory, times = resident_kilobytes(), []
    for _ in range(6):
        start = time.perf_counter()
        got = step()
        times.append(time.perf_counter() - start)
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2e-3 * float(b.abs().max()))
    assert aotmod.stats().builds == 1
    return times[0], min(times[1:]) * 1e3, (resident_kilobytes() - memory) / 1024


def run():
    found = {}
    for depth in (100, 1000):
        progress(f"a whole model of {depth} layers")
        found[f"{depth} layers"] = json.loads(subprocess.check_output([sys.executable, __file__, str(depth)]))
    for index, (title, unit) in enumerate([("first step", "s"), ("later steps", "ms"), ("added memory", "MB")]):
        few, many = (values := {name: figures[index] for name, figures in found.items()}).values()
        yield Result(f"training a whole model, {title}", unit, values).at_most("times as much", many / few, 11)


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
