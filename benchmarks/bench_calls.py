"""Time per call, on the reference layers, beside every peer."""

import functools

import torch
from torch import nn

import peers
from harness import Result, peak_megabytes, race, training_step
from layers import Block, Scale


@torch.no_grad()
def inference():
    result = race("Scale, inference", peers.calls(Scale(), torch.randn(8)), "peers")
    yield result.faster("torch.compile", 22).faster("eager", 1)
    x = torch.randn(1, 4, 64)
    yield (
        race("small Block, inference", peers.calls(Block(), x), "peers")
        .faster("torch.compile", 4)
        .faster("ONNX Runtime", 1)
    )

    stack = nn.Sequential(*(Block() for _ in range(24)))
    calls = peers.calls(stack, x, ["eager", "aotmod", "torch.compile", "ONNX Runtime"])
    calls["torch.compile per layer"] = functools.partial(nn.Sequential(*map(torch.compile, stack)), x)
    yield race("24 small Blocks, inference", calls, "peers").faster("torch.compile", 2)


@torch.no_grad()
def growth():
    for batch, length, width in ((1, 4, 64), (1, 16, 128), (1, 64, 256), (8, 64, 256), (8, 128, 512)):
        torch.compiler.reset()
        calls = peers.calls(
            Block(width), torch.randn(batch, length, width), ["eager", "aotmod", "torch.compile", "ONNX Runtime"]
        )
        yield race(f"Block on {batch}x{length}x{width}, inference", calls, "growth", rounds=15)


def training():
    def steps(block, x):
        torch.compiler.reset()
        return {name: training_step(make(block, x), block.parameters(), x) for name, make in peers.TRAINABLE.items()}

    block, x = Block(), torch.randn(1, 4, 64)
    yield race("small Block, a step with a loss", steps(block, x), "peers").faster("torch.compile", 2.5)
    x, gradient = x.requires_grad_(), torch.ones_like(x)
    models = {name: make(block, x) for name, make in peers.TRAINABLE.items()}
    found = [torch.autograd.grad(model(x), x, gradient) for model in models.values()]
    torch.testing.assert_close(found, found[:1] * len(found), rtol=1e-3, atol=1e-3)
    calls = {name: lambda model=model: model(x).backward(gradient) or () for name, model in models.items()}
    yield race("small Block, forward and backward alone", calls).faster("torch.compile", 4.5)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        calls = steps(Block(256), torch.randn(8, 64, 256))
        yield race(f"large Block, training, {threads} thread{'s' * (threads > 1)}", calls, seconds=0.1).faster(
            "torch.compile", 0.95
        )
    peaks = {name: peak_megabytes(call) for name, call in calls.items()}
    result = Result("large Block, training, peak memory", "MB", peaks)
    for peer in ("eager", "torch.compile"):
        result.at_most(f"times {peer}'s", peaks["aotmod"] / peaks[peer], 1)
    yield result


def run():
    for part in (inference, growth, training):
        yield from part()
