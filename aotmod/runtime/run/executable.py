"""Makes a build callable."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import torch

from ...plan.model import Build, Program
from .. import torch_api
from ..native import loader
from ..source import SIZE_NAMES, run_source
from . import gpu, graphs, loop, sealed
from .autograd import differentiable
from .derived import Deriver
from .graphs import Kernels
from .layout import as_promised

EXTERN_KERNELS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


class Executable:
    """``run(inputs)`` gives the outputs, with an autograd node behind them in training."""

    def __init__(self, build: Build, derive: Deriver | None = None) -> None:
        self.build, computation = build, build.computation
        self._output_count = computation.output_count
        self.kernels = load_programs(build)
        for name in build.programs.keys() - {"forward", "backward"}:
            loop.register_step(name, self.kernels[name], build.programs[name])
        # Any other code is made of ATen calls, which autograd and autocast would see.
        self.is_native = loader.is_native(self.kernels["forward"])
        self.run: Kernels = (
            differentiable(build, self.kernels, derive) if computation.differentiable else self.kernels["forward"]
        )

    def bare(self, inputs: list[Any]) -> Sequence[Any]:
        """The outputs, with no autograd node."""
        return self.kernels["forward"](inputs)[: self._output_count]


def wrapper_namespace() -> dict[str, Any]:
    extern_kernels = types.SimpleNamespace(**{name: getattr(torch, name) for name in EXTERN_KERNELS})
    return {
        **torch_api.wrapper_names(),
        **SIZE_NAMES,
        "inf": math.inf,
        "nan": math.nan,
        "extern_kernels": extern_kernels,
        "as_promised": as_promised,
        "sealed": sealed,
    }


def load_programs(build: Build) -> dict[str, Kernels]:
    loader.load_extensions(build.binaries)
    return {name: _load(program, build, name) for name, program in build.programs.items()}


def _load(program: Program, build: Build, title: str) -> Kernels:
    if program.custom is not None:
        return functools.partial(_call_custom, program.custom)
    if not program.source:
        return graphs.to_kernels(program.graph, title)
    constants = {name: graphs.decode_tensor(*map(graphs.argument, data)) for name, data in program.constants.items()}
    if program.library:
        namespace = {**wrapper_namespace(), **constants}
        namespace["load_run"] = functools.partial(loader.load_run, build.binaries[program.library])
        return run_source(program.source, title, namespace)["call"]
    module = torch_api.load_inductor_module(program.source)
    vars(module).update(constants)
    return gpu.checked(module.call, program.graph)


def _call_custom(function: Any, inputs: list[Any]) -> Sequence[Any]:
    outputs = function(*inputs)
    return (outputs,) if isinstance(outputs, torch.Tensor) else outputs
