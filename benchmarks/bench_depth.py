"""A parent with 100 and with 1,000 small Blocks, compiled whole and trained."""

import json
import subprocess
import sys
import time

import torch
from torch import nn

import aotmod
from harness import Result, load_extensions, progress, resident_kilobytes, timed, training_step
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


def first_step(depth):
    """Its seconds and megabytes, and the step. A shallow model has made the builds, which would hide what grows."""
    torch.set_num_threads(1)
    load_extensions()
    ids = torch.randint(50, (1, 4))
    aotmod.compile(Parent(2), strict=True)(ids).sum().backward()
    model = Parent(depth)
    wanted = training_step(model, model.parameters(), ids)()
    step = training_step(aotmod.compile(model, strict=True), model.parameters(), ids)
    memory, start = resident_kilobytes(), time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    for _ in range(5):
        got = step()
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2e-3 * float(b.abs().max()))
    assert aotmod.stats().builds == 1
    return seconds, (resident_kilobytes() - memory) / 1024, step


def run():
    """First steps are each in a process of their own. Later ones take turns."""
    first, memory, steps = {}, {}, {}
    for depth in (100, 1000):
        progress(name := f"{depth} layers")
        first[name], memory[name] = json.loads(subprocess.check_output([sys.executable, __file__, str(depth)]))
        steps[name] = first_step(depth)[2]
    later = {name: seconds * 1e3 for name, seconds in timed(steps, rounds=15).items()}
    for title, unit, values in (
        ("first step", "s", first),
        ("later steps", "ms", later),
        ("added memory", "MB", memory),
    ):
        few, many = values.values()
        yield Result(f"training a whole model, {title}", unit, values).at_most("times as much", many / few, 11)


if __name__ == "__main__":
    print(json.dumps(first_step(int(sys.argv[1]))[:2]))
