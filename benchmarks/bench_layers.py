"""What a further layer costs, and whether memory grows with calls."""

import gc
import time

import torch

import aotmod
from harness import Result, progress, resident_kilobytes, training_step
from layers import Block


@torch.no_grad()
def binding(count):
    progress(f"binding {count} layers")
    x, layers = torch.randn(1, 4, 64), [Block() for _ in range(count)]
    wanted = [layer(x) for layer in layers]
    gc.collect()
    before, memory, start = aotmod.stats(), resident_kilobytes(), time.perf_counter()
    twins = [aotmod.compile(layer, strict=True) for layer in layers]
    got = [twin(x) for twin in twins]
    milliseconds, kilobytes = (time.perf_counter() - start) * 1e3 / count, (resident_kilobytes() - memory) / count
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert aotmod.stats() == before and all(twin.q.weight is layer.q.weight for twin, layer in zip(twins, layers))
    yield Result(f"a further layer of {count}, time", "ms", {"aotmod": milliseconds}).at_most("ms", milliseconds, 2)
    yield Result(f"a further layer of {count}, memory", "KB", {"aotmod": kilobytes}).at_most("KB", kilobytes, 50)
    return twins


def growth(title, call):
    progress(title)
    for _ in range(10_000):
        call()
    before = resident_kilobytes()
    for _ in range(100_000):
        call()
    grown = resident_kilobytes() - before
    return Result(title, "KB", {"aotmod": grown}).at_most("bytes a call", grown * 1024 / 100_000, 1)


def run():
    block, x = aotmod.compile(Block(), strict=True), torch.randn(1, 4, 64)
    with torch.no_grad():
        block(x), aotmod.compile(Block(), strict=True)(x)
    kept = []  # so that the second count cannot reuse the memory of the first
    for count in (100, 1000):
        kept.append((yield from binding(count)))
    with torch.no_grad():
        yield growth("memory growth over 100,000 calls", lambda: block(x))
    yield growth("memory growth over 100,000 training steps", training_step(block, block.parameters(), x))
