"""Inductor: its settings, its passes, its code generator and its C++ builder."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx
import torch.utils.checkpoint
from torch._guards import TracingContext


def inductor_settings() -> Any:
    return torch._inductor.config.patch(
        {
            "fallback_random": True,  # eager's random stream, which a double backward can replay
            "joint_graph_constant_folding": False,  # it would make NaN * 0 into 0
            "fx_graph_cache": False,
            "compile_threads": 1,
            "size_asserts": True,  # they give the driver the layout of an ATen operator's results
            "alignment_asserts": False,
            "cpp_wrapper": False,
            "freezing": False,
            "triton.cudagraphs": False,
            "cpp.vec_isa_ok": True,  # spares a test build per instruction set; the real build is the test
        }
    )


def inductor_decompositions() -> dict[Any, Any]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def run_joint_passes(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    from torch._inductor.compile_fx import _recursive_joint_graph_passes
    from torch._inductor.virtualized import V

    with V.set_fake_mode(TracingContext.get().fake_mode):
        return _recursive_joint_graph_passes(module)


def generate(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> tuple[str, dict[str, torch.Tensor]]:
    """Inductor's wrapper module as source, and its constants. C++ kernels are written but not compiled."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.utils import BoxedBool
    from torch._inductor.virtualized import V

    thread, compile_kernel = threading.get_ident(), AsyncCompile.cpp_pybinding

    def skip_kernel(*args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == thread else compile_kernel(*args, **kwargs)

    output: Any = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = [i for i, n in enumerate(output.args[0]) if isinstance(n, torch.fx.Node)]
    with mock.patch.object(AsyncCompile, "cpp_pybinding", skip_kernel), torch.no_grad():
        with V.set_fake_mode(TracingContext.get().fake_mode):
            compiled: Any = compile_fx_inner(module, inputs, cudagraphs=BoxedBool(False), is_inference=True)
    return compiled.source_code, dict(compiled.constants or {})


def compile_cpp(source: str, with_kernels: bool) -> Callable[[], str]:
    """Prepare a build with Inductor's flags and cache. Calling the result gives the shared library's path."""
    from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache

    class Unloaded(CppPythonBindingsCodeCache if with_kernels else CppCodeCache):  # type: ignore[misc]
        cache: dict[str, Any] = {}
        cpp_compile_command_flags = {"include_pytorch": not with_kernels, "shared": True}

        @classmethod
        def _load_library(cls, path: str, key: str) -> str:
            return path

    return Unloaded.load_async(source, "cpu")
