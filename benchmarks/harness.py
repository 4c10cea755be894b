"""What all benchmarks share: results with their targets, and timing that first checks against eager."""

import dataclasses
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from aotmod.dispatch import extensions
from aotmod.tools.timing import interleave

OUT = Path(__file__).parent / "out"


@dataclasses.dataclass
class Target:
    text: str
    value: float
    bound: float
    at_least: bool = True

    @property
    def met(self):
        return self.value >= self.bound if self.at_least else self.value <= self.bound


@dataclasses.dataclass
class Result:
    title: str
    unit: str
    values: dict  # by contestant; lower is better
    targets: list = dataclasses.field(default_factory=list)
    group: str = ""  # which panel of the chart shows it

    def faster(self, peer, bound):
        """Adds the target that aotmod is at least `bound` times as fast as a peer."""
        self.targets.append(Target(f"times as fast as {peer}", self.values[peer] / self.values["aotmod"], bound))
        return self

    def at_most(self, text, value, bound):
        self.targets.append(Target(text, value, bound, at_least=False))
        return self


def progress(text):
    print(f"  {text}", file=sys.stderr, flush=True)


def load_extensions():
    """Steady-state figures are with the C++ extensions. The benchmarks' processes share one compilation of them."""
    with mock.patch.dict(os.environ, AOTMOD_NO_CACHE="0", AOTMOD_CACHE_DIR=str(OUT / "extensions")):
        extensions.request()
        extensions.wait(None)


def timed(calls, rounds, seconds=0.03):
    return {name: timing.median for name, timing in interleave(calls, rounds, seconds).items()}


def race(title, calls, group="", rounds=31, seconds=0.03):
    """Microseconds a call. Each call returns tensors, which must agree with the first call's."""
    progress(title)
    wanted = next(iter(calls.values()))()
    for name, call in calls.items():
        got = call()
        for a, b in zip(*(x if isinstance(x, (list, tuple)) else [x] for x in (got, wanted)), strict=True):
            error = (torch.from_dlpack(a.detach() if torch.is_tensor(a) else a) - b).abs().max()
            assert error <= 1e-3 * max(1, b.abs().max()), f"{name} is off by {error} in {title}"
    return Result(title, "us", {name: time * 1e6 for name, time in timed(calls, rounds, seconds).items()}, group=group)


def training_step(model, parameters, x):
    """Forward and backward, as a call that returns the gradients."""
    parameters = list(parameters)

    def step():
        for parameter in parameters:
            parameter.grad = None
        out = model(x)
        (out[-1] if isinstance(out, tuple) else out).sum().backward()
        return [parameter.grad for parameter in parameters]

    return step


def peak_megabytes(call):
    """The most tensor memory that one call holds at a time, by the allocator's own events."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held = max(held + event.nbytes(), 0)  # a step begins by freeing the gradients of the last
        peak = max(peak, held)
    return peak / 2**20


def resident_kilobytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS"))
