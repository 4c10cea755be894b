"""Makes a build callable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plan.builds import Build, Program
from ..native import loader
from . import graphs, inductor_wrapper, loop
from .autograd import differentiable
from .cuda.replay import Borrower, Lender, Replayer
from .derived import Deriver
from .driver import Driver
from .graphs import Kernels


class Executable:
    """Holds a loaded build. ``run(inputs)`` gives the outputs, with an autograd node behind them in training."""

    def __init__(self, build: Build, derive: Deriver | None = None) -> None:
        self.build, self._derive, self._output_count = build, derive, build.computation.output_count
        self._programs = load_programs(build)
        self.bind()

    def bind(self) -> None:
        """Pick the fastest kernels that are available. This is done again when a C++ extension has been loaded."""
        build, kernels = self.build, {name: make() for name, make in self._programs.items()}
        for name, step in build.steps.items():
            step.loop_step = loop.register_step(name, kernels[name], step.graph, step.guards)
        replayers = _replayers(build, kernels)
        kernels |= zip(("forward", "backward"), replayers)
        self.replayers = [each for replayer in replayers for each in replayer.with_helper()]
        # Any other code makes ATen calls that autograd and autocast would see.
        self.is_native, self._forward = loader.is_native(kernels["forward"]), kernels["forward"]
        self.run = differentiable(build, kernels, self._derive) if build.computation.differentiable else self._forward

    def bare(self, inputs: list[object]) -> Sequence[torch.Tensor]:
        """Return the outputs, with no autograd node."""
        return self._forward(inputs)[: self._output_count]


def _replayers(build: Build, kernels: dict[str, Kernels]) -> list[Replayer]:
    """Wrap the forward and the backward in replayers, if CUDA graphs might hold their launches."""
    computation = build.computation
    if not (build.makes_kernels and computation.stays_on_gpu()):
        return []
    device, draws, updated = computation.accelerators()[0], computation.random, computation.updated
    if "backward" not in kernels:
        return [Replayer(kernels["forward"], device, draws, updated)]
    saved = range(computation.output_count, len(build.programs["forward"].graph.outputs))
    return [Lender(kernels["forward"], device, draws, updated, saved), Borrower(kernels["backward"], device, draws)]


def load_programs(build: Build) -> dict[str, Callable[[], Kernels]]:
    """Return, for each program, a function that gives its kernels in the fastest form available by then."""
    return {name: _load(program, build, name) for name, program in build.programs.items()}


def _load(program: Program, build: Build, name: str) -> Callable[[], Kernels]:
    if program.schedule:
        return Driver(program.schedule, build.binaries[name], len(program.graph.hints), name).kernels
    if (custom := program.custom) is not None:
        return lambda: functools.partial(_call_custom, custom)
    kernels = inductor_wrapper.load(program) if program.source else graphs.to_kernels(program.graph, name)
    return lambda: kernels


def _call_custom(function: Any, inputs: list[Any]) -> Sequence[Any]:
    outputs = function(*inputs)
    return (outputs,) if isinstance(outputs, torch.Tensor) else outputs
