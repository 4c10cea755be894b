"""Inductor: its settings, its passes, its code generator and its C++ flags."""

from __future__ import annotations

import contextlib
import copy
import shlex
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._inductor.config
import torch.fx
from torch._guards import TracingContext
from torch.utils._sympy import functions
from torch.utils._triton import has_triton

from ...runtime import torch_api

GRAIN = 32768  # kGrain in runtime/native/driver.h
ATTENTION = "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default"  # as a wrapper calls it

# Of sympy's functions on sizes, those that C++ computes as Python does, unless they overflow or divide by zero.
DIVISIONS = (functions.FloorDiv, functions.Mod, functions.PythonMod, functions.IntTrueDiv, functions.FloatTrueDiv)
CONVERSIONS = (functions.ToFloat, functions.TruncToInt, functions.FloorToInt, functions.CeilToInt, functions.RoundToInt)
EXTREMES = (functions.Max, functions.Min)


def inductor_settings(on_gpu: bool, symbolic: bool, keeps_layouts: bool) -> Any:
    return torch._inductor.config.patch(
        {
            "fallback_random": True,  # eager's random stream, which a double backward can replay
            "pattern_matcher": False,  # its patterns, those for attention above all, also match what differs from them
            "fx_graph_cache": False,
            "compile_threads": 1,
            "size_asserts": True,  # they give the driver the layout of an ATen operator's results
            "alignment_asserts": on_gpu,  # only Triton kernels need aligned memory
            "cpp_wrapper": False,
            "freezing": False,
            "triton.cudagraphs": False,
            "cpp.vec_isa_ok": True,  # spares a test build per instruction set; the real build is the test
            "cpp.dynamic_threads": False,
            "cpp.threads": torch.get_num_threads(),
            **({"layout_optimization": False} if keeps_layouts else {}),
            # Where sizes can change, a kernel decides on each call whether to start threads.
            **({} if symbolic else {"cpp.min_chunk_size": GRAIN // torch.get_num_threads() + 1}),
        }
    )


def inductor_decompositions() -> dict[Any, Any]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def in_memory() -> Any:
    """The operator that makes Inductor store a value."""
    import torch._inductor.test_operators

    return torch.ops._inductor_test.realize.default


def mark_freeable(module: torch.fx.GraphModule, inputs: Iterable[int]) -> None:
    """Inductor orders its kernels for the least memory, and tells by an input's name whether its last use frees it."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for index in inputs:
        placeholders[index].name = placeholders[index].target = f"saved_{index}"
    module.recompile()


def remove_no_ops(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Drop the copies, casts and views that change nothing."""
    from torch._inductor.fx_passes.post_grad import remove_assert_ops, remove_noop_ops

    remove_noop_ops(module.graph)
    remove_assert_ops(module.graph)
    module.recompile()
    return module


class Generated(NamedTuple):
    source: str  # Inductor's wrapper module
    constants: dict[str, torch.Tensor]
    dtypes: dict[str, str]  # of the wrapper's buffers


def generate(module: torch.fx.GraphModule, inputs: Sequence[Any], on_gpu: bool) -> Generated:
    """Unless the graph is ``on_gpu``, its C++ kernels are written but not compiled."""
    from torch._inductor import ir
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.graph import GraphLowering
    from torch._inductor.utils import BoxedBool
    from torch._inductor.virtualized import V

    thread, compile_kernel, dtypes = threading.get_ident(), AsyncCompile.cpp_pybinding, {}

    def skip_kernel(*args: Any, **kwargs: Any) -> Any:
        return compile_kernel(*args, **kwargs) if on_gpu or threading.get_ident() != thread else None

    def note_dtypes(_: str) -> None:
        for name, buffer in V.graph.name_to_buffer.items() if threading.get_ident() == thread else ():
            if isinstance(buffer.layout, ir.Layout):
                dtypes[name] = str(buffer.layout.dtype)

    def sums_in_chunks(kernel: Any, *args: Any, **kwargs: Any) -> bool:
        """At any size that may change. Inductor would decide by the present one, and assume that it stays below."""
        sizes = kernel.call_ranges[kernel.reduction_depth :]
        is_ours = threading.get_ident() == thread and args[0] == "sum" and args[1] is torch.float
        if is_ours and any(getattr(size, "free_symbols", ()) for size in sizes):
            return True
        return needs_helper(kernel, *args, **kwargs)

    needs_helper = CppKernel.need_use_acc_helper
    output: Any = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = [i for i, n in enumerate(output.args[0]) if isinstance(n, torch.fx.Node)]
    with (
        mock.patch.object(AsyncCompile, "cpp_pybinding", skip_kernel),
        mock.patch.object(GraphLowering, "save_output_code", note_dtypes),
        mock.patch.object(CppKernel, "need_use_acc_helper", sums_in_chunks),
        V.set_choices_handler(_sparing_memory(V.choices)),
        V.set_fake_mode(TracingContext.get().fake_mode),
        contextlib.nullcontext() if on_gpu else _asking_no_gpu(),
        torch.no_grad(),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())  # Inductor raises it, and plans may read it
        compiled: Any = compile_fx_inner(module, inputs, cudagraphs=BoxedBool(False), is_inference=True)
    return Generated(compiled.source_code, dict(compiled.constants or {}), dtypes)


def _sparing_memory(choices: Any) -> Any:
    """Two sums that share an operand are not fused if one would wait, with all of its own, for the other's products."""

    def can_fuse(scheduler: Any, first: Any, second: Any, *rest: Any) -> bool:
        between = (scheduler.name_to_node[name] for name in set(first.ancestors) ^ set(second.ancestors))
        waits = first.is_reduction() and second.is_reduction() and any(node.is_extern() for node in between)
        return not waits and choices.can_fuse_horizontal(scheduler, first, second, *rest)

    sparing = copy.copy(choices)
    sparing.can_fuse_horizontal = can_fuse
    return sparing


@contextlib.contextmanager
def _asking_no_gpu() -> Iterator[None]:
    """These would start CUDA for a graph on the CPU: for a log, for a cache's key, and to look for Triton."""
    with (
        mock.patch("torch._dynamo.repro.after_aot.save_graph_repro"),
        mock.patch("torch._inductor.codecache.CacheBase.get_system", lambda: {"hash": "cpu"}),
        mock.patch("torch._dynamo.device_interface.CudaInterface.is_available", staticmethod(lambda: False)),
    ):
        try:
            yield
        finally:
            has_triton.cache_clear()


def cpp_command(source: str, links_torch: bool, precompiling: bool = False) -> tuple[list[str], str]:
    """Inductor's command for compiling a file in the current folder, and the name of what it makes there."""
    from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    options = CppTorchDeviceOptions(pick_vec_isa(), links_torch, "cpu", shared=True, precompiling=precompiling)
    builder = CppBuilder("made", source, options)
    quiet = ["-w", "-g0"]  # torch's headers raise hundreds of warnings, and line tables would name this machine's paths
    return [*shlex.split(builder.get_command_line()), *quiet], builder.get_target_file_path()


def scratch_folder() -> Path:
    from torch._inductor.runtime.runtime_utils import cache_dir

    return Path(cache_dir())


def multiplies_natively(dtype: str) -> bool:
    """Whether the CPU has instructions for such products."""
    features = torch_api.cpu_features().split()
    return "sse2" not in features or {"torch.bfloat16": "avx512_bf16", "torch.float16": "amx_fp16"}[dtype] in features
