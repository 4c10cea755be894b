"""The price of symbolic sizes, scan against the eager loop, and long sequences."""

import functools

import torch

import aotmod
from harness import Result, peak_megabytes, race, training_step
from layers import Block
from networks import FirstOutput
from recurrent import GatedRNN


def both_modes(title, rnn, xs, inference, training):
    compiled = aotmod.compile(rnn, dynamic=True, strict=True)
    with torch.no_grad():
        calls = {"eager": functools.partial(rnn.loop, xs), "aotmod": functools.partial(compiled, xs)}
        yield race(f"{title}, inference", calls, rounds=15).faster("eager", inference)
    calls = {
        "eager": training_step(rnn.loop, rnn.parameters(), xs),
        "aotmod": training_step(compiled, rnn.parameters(), xs),
    }
    yield race(f"{title}, training", calls, rounds=15).faster("eager", training)


def run():
    block, x = Block(), torch.randn(1, 4, 64)
    with torch.no_grad():
        calls = {
            "eager": block,
            "aotmod": aotmod.compile(block),
            "aotmod, symbolic": aotmod.compile(block, dynamic=True),
        }
        result = race(
            "small Block with a symbolic length", {name: functools.partial(f, x) for name, f in calls.items()}
        )
    yield result.at_most("symbolic over static", result.values["aotmod, symbolic"] / result.values["aotmod"], 1.3)

    rnn = GatedRNN(32, 32)
    yield from both_modes("scan, length 200, batch 4, width 32", rnn, torch.randn(200, 4, 32), 2, 1.5)
    yield from both_modes("scan, length 200, batch 32, width 340", GatedRNN(140, 340), torch.randn(200, 32, 140), 1, 1)

    gru = torch.nn.GRU(8, 32)
    compiled, builds = aotmod.compile(FirstOutput(gru), strict=True), aotmod.stats().builds
    steps = {f"length {n}": training_step(compiled, gru.parameters(), torch.randn(n, 4, 8)) for n in (200, 2000)}
    calls = {name: lambda step=step: step()[:0] for name, step in steps.items()}
    times = race("nn.GRU, training, time by length", calls, rounds=15)
    times.at_most("builds", aotmod.stats().builds - builds, 1)
    peaks = {name: peak_megabytes(step) for name, step in steps.items()}
    memory = Result("nn.GRU, training, peak memory by length", "MB", peaks)
    for result in (times, memory):
        yield result.at_most(
            "length 2000 over length 200", result.values["length 2000"] / result.values["length 200"], 12
        )
