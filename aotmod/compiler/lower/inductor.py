"""Lowers a build's graphs with Inductor, and on the CPU compiles each into one library with a native driver."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ...plan.model import Build, Graph
from ...runtime.native import loader
from ...runtime.run import graphs
from ..graph.portable import Retraced
from ..torch_api import codegen, fx
from .driver import Driver, NotNative

log = logging.getLogger("aotmod")

_GENERAL = "the %s graph keeps Inductor's own wrapper: %s"
_CPP = Path(loader.__file__).parent


def decompositions() -> dict[Any, Any]:
    """Inductor's own, and a check before integer division, where a zero divisor would end the process."""
    table, aten = dict(codegen.inductor_decompositions()), torch.ops.aten

    def checked(op: Any, otherwise: Any, a: Any, b: Any, **kwargs: Any) -> Any:
        is_integer = torch.is_tensor(b) and not torch.result_type(a, b).is_floating_point
        if not is_integer or kwargs.get("rounding_mode", True) is None or hasattr(b, "is_nonzero_divisor"):
            return otherwise(a, b, **kwargs) if otherwise else NotImplemented
        fx.assert_in_graph((b != 0).all(), "ZeroDivisionError")
        safe: Any = torch.where(b == 0, 1, b)
        safe.is_nonzero_divisor = True
        return op(a, safe, **kwargs)

    divisions = aten.div.Tensor_mode, aten.floor_divide.default, aten.fmod.Tensor, aten.remainder.Tensor
    return table | {op: functools.partial(checked, op, table.get(op)) for op in divisions}


def _cpp_source(name: str) -> str:
    """With its own headers pasted in, so that the build cache's key covers them."""
    return re.sub(r'#include "(.+)"', lambda match: _cpp_source(match[1]), (_CPP / name).read_text())


def _compile(source: str, with_kernels: bool) -> Future[bytes]:
    """The compiler runs beside Inductor's work on the next graph."""
    build, pool = codegen.compile_cpp(source, with_kernels), ThreadPoolExecutor(1)
    try:
        return pool.submit(lambda: Path(build()).read_bytes())
    finally:
        pool.shutdown(wait=False)


@functools.cache
def _support() -> Future[bytes]:
    return _compile(_cpp_source("support.cpp"), with_kernels=False)


def _load_support() -> bytes | None:
    try:
        loader.load_support(_support().result())
    except Exception:
        log.info("the native driver does not build here, so Inductor's own wrapper is used", exc_info=True)
        return None
    return _support().result()


def lower(build: Build, prepare: Callable[[Graph, int], Retraced]) -> None:
    _support()
    drivers: dict[str, tuple[Driver, Future[bytes]]] = {}
    for name, program in build.programs.items():
        if not program.graph.nodes:
            continue
        fresh = {"forward": build.computation.output_count, "backward": 0}.get(name, len(program.graph.outputs))
        retraced = prepare(program.graph, fresh)
        with retraced.symbols.compiling():
            program.source, constants = codegen.generate(retraced.module, retraced.inputs)
        program.constants = {key: graphs.encode_tensor(tensor) for key, tensor in constants.items()}
        program.guards += retraced.guards()
        try:
            driver = Driver(program.source, program.graph, constants)
            drivers[name] = driver, _compile(driver.cpp(_cpp_source("driver.h")), with_kernels=True)
        except Exception as reason:
            log.info(_GENERAL, name, reason, exc_info=not isinstance(reason, NotNative))
    if support := _load_support():
        build.binaries[loader.SUPPORT] = support
        for name, (driver, library) in drivers.items():
            if library.exception():
                log.info(_GENERAL, name, library.exception())
                continue
            program = build.programs[name]
            program.source, program.library = driver.python(), f"{name}.so"
            build.binaries[program.library] = library.result()
