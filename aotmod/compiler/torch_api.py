"""Every private torch name that the compiler uses."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx
import torch.utils.checkpoint
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

FakeTensor = fake_tensor.FakeTensor
TRACED_TENSORS: tuple[Any, ...] = (FakeTensor, FunctionalTensor)
SYMBOLIC: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
READS_VALUE = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
SIZED_BY_VALUE = fake_tensor.DynamicOutputShapeException
Operator = torch._ops.OpOverload
OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
PythonNode = torch.autograd.function.BackwardCFunction
without_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
assert_in_graph = torch.ops.aten._assert_async.msg
make_fx = proxy_tensor.make_fx

# Settings of the attention operator, which torch reads in C++.
ATTENTION_SWITCHES = ("_get_flash_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_math_sdp_enabled")
# What torch itself keeps in a fake tensor's __dict__.
FAKE_FIELDS = "elem fake_mode fake_device _fake_device constant real_tensor _is_param pytype dispatch_keys".split()
FAKE_FIELD_ENDINGS = ("_memo", "_memo_vc", "_epoch", "_debug_trace")
SWITCHES_MODULE = "torch._C"
TRACING_MODULES = ("torch.fx.experimental.sym", "torch._logging", "torch.utils._traceback")
FAKE_TENSOR_LOG = logging.getLogger(fake_tensor.__name__)
PYTREE_MODULE = "torch.utils._pytree"


class Symbols:
    """A fake mode, and the symbols that its tensors' sizes are made of."""

    def __init__(self) -> None:
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.mode = fake_tensor.FakeTensorMode(shape_env=self._env, allow_fallback_kernels=False)
        self.values: list[Any] = []
        self.hints: dict[Any, int] = {}  # by sympy symbol, in the order of `values`

    def add(self, hint: int, is_size: bool) -> Any:
        """A size is at least 2. Any other int has no bounds."""
        source = ConstantSource(f"s{len(self.values)}")
        create = self._env.create_symbol if is_size else self._env.create_unspecified_symbol
        symbol = create(hint, source, DimDynamic.DYNAMIC)
        self.hints[symbol] = hint
        self.values.append(self._env.create_symintnode(symbol, hint=hint, source=source))
        return self.values[-1]

    def tensor(self, size: Sequence[Any], stride: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
        with self.mode:
            return torch.empty_strided(size, stride, dtype=dtype, device=device)

    def guard_count(self) -> int:
        return len(self._env.guards)

    def symbols_in_guard(self, index: int) -> set[Any]:
        return self._env.guards[index].expr.free_symbols

    def simplest(self, expr: Any) -> Any:
        return self._env.replace(expr)

    def conditions(self, names: dict[Any, str]) -> list[str]:
        """All that was assumed of the named symbols. Every unnamed symbol has been found equal to something."""
        found, ranges = [], self._env.var_to_range
        for symbol, name in names.items():
            if self.simplest(symbol) != symbol:
                found.append(f"{name} == {to_python(self.simplest(symbol), names)}")
                continue
            bounds = (">=", ranges[symbol].lower), ("<=", ranges[symbol].upper)
            found += [f"{name} {relation} {bound}" for relation, bound in bounds if bound.is_Integer]
        for guard in self._env.guards:
            expr = self.simplest(guard.expr)
            if not self._follows_from_bounds(expr):
                found.append(str(to_python(expr, names)))
        return list(dict.fromkeys(found))

    def _follows_from_bounds(self, expr: Any) -> bool:
        try:
            return bool(bound_sympy(expr, self._env.var_to_range).lower)
        except Exception:  # no rule for this function
            return False

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with tracing(TracingContext(self.mode)):
            yield

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with self.mode, enable_python_dispatcher():
            yield


def expression(value: Any) -> Any:
    """The sympy form of a SymInt, SymFloat or SymBool. Any other value is left as it is."""
    return value.node.expr if type(value) in SYMBOLIC else value


def hint(value: Any) -> Any:
    return value.node.hint if type(value) in SYMBOLIC else value


def to_python(expr: Any, names: dict[Any, str]) -> int | str:
    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return names[symbol]

    return int(expr) if isinstance(expr, int) or expr.is_Integer else Printer().doprint(expr)


def outputs_of(module: torch.fx.GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def graph_being_recorded() -> Any:
    mode = proxy_tensor.get_proxy_mode()
    return mode and mode.tracer.graph


def node_name(tensor: torch.Tensor) -> str:
    """The node that stands for a tensor in the graph being recorded."""
    with torch.no_grad():
        torch.ops.aten.alias.default(tensor)
    return next(iter(reversed(graph_being_recorded().nodes))).all_input_nodes[0].name


@contextlib.contextmanager
def tagging(tags: set[str]) -> Iterator[None]:
    """Mark the nodes that the block records with whatever ``tags`` holds when it ends."""
    graph = graph_being_recorded()
    last = next(iter(reversed(graph.nodes)), None) if graph else None
    yield
    for node in reversed(graph.nodes) if graph and tags else ():
        if node is last:
            break
        node.meta.setdefault("aotmod", set()).update(tags)


def export_joint(function: Callable[..., Any], inputs: Sequence[Any], symbols: Symbols) -> tuple[Any, list[int]]:
    """The functional graph of a function and, if any output needs one, of its backward. Runs the function twice.

    Also returns the positions of the differentiable outputs.
    """

    class Root(torch.nn.Module):
        def forward(self, *args: Any) -> Any:
            return function(*args)

    settings = {"backward_pass_autocast": "off", "guess_tangent_strides_as_outputs": False}
    with symbols.compiling(), torch._functorch.config.patch(settings), contextlib.ExitStack() as stack:
        joint = aot_export_joint_with_descriptors(stack, Root(), tuple(inputs), keep_inference_input_mutations=True)
    facts = joint._aot_state.fw_metadata
    if facts.num_mutated_inp_runtime_indices or facts.num_intermediate_bases or facts.tokens:
        raise NotImplementedError("its updates or outputs have no place in one graph")
    tangents = joint.graph_module.graph.find_nodes(op="placeholder")[len(inputs) :]
    return joint.graph_module, [node.meta["desc"].output.idx for node in tangents]


def partition(module: torch.fx.GraphModule, output_count: int, for_inductor: bool) -> tuple[Any, Any]:
    """Split a joint graph by functorch's min-cut."""
    for node in module.graph.nodes:
        if "recompute" in node.meta.get("aotmod", ()):
            node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
    if for_inductor:
        module = simplify(module)
    return min_cut_rematerialization_partition(module, None, num_fwd_outputs=output_count)


def set_phase(node: torch.fx.Node, backward: bool) -> None:
    updates_input = node.target is torch.ops.aten.copy_.default
    node.meta["partitioner_tag"] = (
        "is_backward" if backward else "must_be_in_forward" if updates_input else "is_forward"
    )


def in_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag", "").endswith("backward")


def is_view(target: Any) -> bool:
    return isinstance(target, Operator) and (target.is_view or target is torch.ops.aten._unsafe_view.default)


def has_no_result(target: Any) -> bool:
    """True of checks, such as ``_assert_async``, which must stay although nothing uses them."""
    return isinstance(target, Operator) and not target._schema.returns


def operator_name(target: Any) -> str:
    return str(target) if isinstance(target, Operator) else f"higher_order.{target.name()}"


def run_backward(outputs: Sequence[Any], gradients: Sequence[Any], edges: Sequence[Any]) -> None:
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(tuple(outputs), tuple(gradients), False, False, tuple(edges), True, accumulate_grad=False)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def pose_as_parameter(tensor: Any) -> None:
    tensor._is_param = True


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


def simplify(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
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
