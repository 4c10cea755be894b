"""Time to trace one Llama layer, forward and backward, in a process that has already traced something."""

import statistics
import time

import torch
from transformers import LlamaConfig, LlamaModel

import aotmod
from harness import Result, progress

# The tracer of aotmod 0.1.0 scores 0.85 and 1.01 here, so one that is no faster misses these.
BOUNDS = {"inference": 1, "training": 1.05}


def llama_layer():
    """A layer, and the arguments that its model gives it."""
    config = LlamaConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=4, vocab_size=64
    )
    model, calls = LlamaModel(config), []
    layer = model.layers[0]
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(torch.ones(2, 8, dtype=torch.long), use_cache=False)
    (hidden,), kwargs = calls[0]
    return layer, hidden.detach(), kwargs


def seconds(call):
    aotmod.reset(), torch.compiler.reset()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def run():
    layer, hidden, kwargs = llama_layer()
    calls = {
        "aotmod": lambda: aotmod.trace(layer, hidden, **kwargs),
        "torch.compile": lambda: torch.compile(layer, backend="aot_eager", fullgraph=True)(hidden, **kwargs),
    }
    for mode, bound in BOUNDS.items():
        progress(title := f"tracing a Llama layer, {mode}")
        with torch.set_grad_enabled(mode == "training"):
            rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(6)][1:]
        times = {name: statistics.median(found[name] for found in rounds) for name in calls}
        yield Result(title, "s", times).faster("torch.compile", bound)
