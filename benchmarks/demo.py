"""Compile a stack of layers, check it against eager, and print builds and timings."""

import copy
import time

import torch

import aotmod
from aotmod.tools.timing import interleave
from layers import Block

torch.set_num_threads(1)
eager, x = torch.nn.Sequential(*(Block() for _ in range(24))), torch.randn(1, 4, 64)
model = aotmod.compile_layers(copy.deepcopy(eager), strict=True)

with torch.no_grad():
    start = time.perf_counter()
    out = model(x)
    print(f"first call: {time.perf_counter() - start:.2f} s, {aotmod.stats()}")
    torch.testing.assert_close(out, eager(x), atol=1e-4, rtol=1e-4)
    print(f"matches eager to {(out - eager(x)).abs().max():.1e}\n\n{aotmod.explain(model)}\n")
    print("waiting for the C++ extensions, which are compiled once for this machine if it has a compiler\n")
    aotmod.wait()
    timings = interleave({"eager": lambda: eager(x), "aotmod": lambda: model(x)})

for name, timing in timings.items():
    print(f"{name:>6}: {timing.median * 1e6:7,.0f} us a call ({timings['eager'].median / timing.median:.1f}x)")
print("\nRun it again: the first call will come from the disk cache.")
