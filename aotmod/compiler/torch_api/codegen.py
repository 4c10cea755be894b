"""Wraps Inductor's settings, passes and code generator."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
import torch.fx
from torch._guards import TracingContext
from torch.utils._sympy import functions
from torch.utils._triton import has_triton

# Of sympy's functions on sizes, those that C++ computes as Python does, unless they overflow or divide by zero.
DIVISIONS = (functions.FloorDiv, functions.Mod, functions.PythonMod, functions.IntTrueDiv, functions.FloatTrueDiv)
CONVERSIONS = (functions.ToFloat, functions.TruncToInt, functions.FloorToInt, functions.CeilToInt, functions.RoundToInt)
EXTREMES = (functions.Max, functions.Min)
ROUNDS_HALVES_ON_CPU = torch.__version__ >= "2.13"  # before that, Inductor's C++ ignores `emulate_precision_casts`


def inductor_settings(on_gpu: bool) -> contextlib.AbstractContextManager[None]:
    return torch._inductor.config.patch(
        {
            "fallback_random": True,  # eager's random stream, which a double backward can replay
            "pattern_matcher": False,  # its patterns, those for attention above all, also match what differs from them
            "emulate_precision_casts": True,  # half precision is rounded after each operator, as in eager
            "eager_numerics.division_rounding": True,
            "eager_numerics.disable_ftz": True,
            "fx_graph_cache": False,
            "compile_threads": 1,
            "size_asserts": True,  # the kernels trust the layouts that these check
            "alignment_asserts": on_gpu,  # only Triton kernels need aligned memory
            "cpp_wrapper": False,
            "freezing": False,
            "triton.cudagraphs": False,  # runtime/run/cuda has ours
            "triton.autotune_pointwise": False,  # it would compile most kernels twice
            "cpp.vec_isa_ok": True,  # spares a test build per instruction set; the real build is the test
            "cpp.dynamic_threads": False,
            "cpp.threads": torch.get_num_threads(),
        }
    )


def inductor_decompositions() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def remove_no_ops(module: torch.fx.GraphModule) -> None:
    """Drop the copies, casts and views that change nothing."""
    from torch._inductor.fx_passes.post_grad import remove_assert_ops, remove_noop_ops

    remove_noop_ops(module.graph)
    remove_assert_ops(module.graph)


def generate(module: torch.fx.GraphModule, inputs: Sequence[Any], on_gpu: bool) -> tuple[str, dict[str, torch.Tensor]]:
    """Run ``compile_fx_inner``. Return the source of its wrapper module, and the constants that the source names."""
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.utils import BoxedBool
    from torch._inductor.virtualized import V

    output: Any = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = [i for i, n in enumerate(output.args[0]) if isinstance(n, torch.fx.Node)]
    with (
        V.set_fake_mode(TracingContext.get().fake_mode),
        _giving_no_advice() if on_gpu else _asking_no_gpu(),
        torch.no_grad(),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())  # Inductor raises it, and plans may read it
        compiled: Any = compile_fx_inner(module, inputs, cudagraphs=BoxedBool(False), is_inference=True)
    lines = compiled.source_code.splitlines(keepends=True)
    source = "".join(line for line in lines if not line.startswith("# kernel path:"))  # which names a user's folder
    return source, dict(compiled.constants or {})


@contextlib.contextmanager
def _giving_no_advice() -> Iterator[None]:
    """Silence Inductor's advice on TF32, and its search for libdevice, which warns or sets a variable."""
    with (
        mock.patch("torch._inductor.compile_fx._warn_tf32_disabled"),
        mock.patch("torch._inductor.async_compile._set_triton_libdevice_path", create=True),
    ):
        yield


@contextlib.contextmanager
def _asking_no_gpu() -> Iterator[None]:
    """Keep Inductor from starting CUDA for a CPU graph: for a log, for a cache key, and to look for Triton."""
    with (
        mock.patch("torch._dynamo.repro.after_aot.save_graph_repro"),
        mock.patch("torch._inductor.codecache.CacheBase.get_system", lambda: {"hash": "cpu"}),
        mock.patch("torch._dynamo.device_interface.CudaInterface.is_available", staticmethod(lambda: False)),
    ):
        try:
            yield
        finally:
            has_triton.cache_clear()
