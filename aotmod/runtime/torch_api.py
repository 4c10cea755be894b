"""Holds the runtime's uses of torch's private API. Inductor is imported only for its own wrappers and operators."""

from __future__ import annotations

import ctypes
import functools
import importlib
import operator
import sys
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

EXTENSION_FILE = _C.__file__

problem = ""  # why this torch cannot be used, if it cannot


def _find(path: str) -> Any:
    global problem
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        problem = f"torch.{path} is missing"


TensorGuards = _find("_C._dynamo.guards.TensorGuards")
GlobalStateGuard = _find("_C._dynamo.guards.GlobalStateGuard")
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu")  # these two bypass the dispatcher
reinterpret = _find("_C._dynamo.guards._reinterpret_tensor")
function_mode_count = _find("_C._len_torch_function_stack")
dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
no_autocast = _find("_C._DisableAutocast")
any_autocast = _find("_C._is_any_autocast_enabled")
bump_versions = _find("_C._increment_version")
set_versions = _find("_C._autograd._unsafe_set_version_counter")
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph")
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
make_wrapper = _find("Tensor._make_wrapper_subclass")
without_torch_function = _find("_C.DisableTorchFunctionSubclass")
is_zero_tensor = _find("Tensor._is_zerotensor")
fx_tracing = _find("fx._symbolic_trace.is_fx_symbolic_tracing")
pytree = _find("utils._pytree")
_FunctionBase = _find("_C._FunctionBase")
OPERATOR_TYPES = (_find("_ops.OperatorBase"), _find("_ops.OpOverloadPacket"), _find("library.CustomOpDef"))

# `Module.__call__` goes to the first of these attributes, unless it is None, and otherwise to the second.
COMPILED_CALL, PLAIN_CALL = "_compiled_call_impl", "_call_impl"
# The methods of torch's own that lead to `forward`. A program may replace either.
module_call, plain_call = _find("nn.Module._wrapped_call_impl"), _find(f"nn.Module.{PLAIN_CALL}")
CALL_METHODS = ("__call__", module_call), (PLAIN_CALL, plain_call)
COMPILED_CHILD = "_orig_mod"  # the attribute in which torch.compile's OptimizedModule keeps the original
OWN_HOOK_NAMES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# torch changes these dicts in place, and never replaces them.
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in OWN_HOOK_NAMES]

# Module globals that the generated call reads, as Python over NAMESPACE.
NAMESPACE = {"forward_ad": torch.autograd.forward_ad, "profiler": torch.autograd.profiler}
IN_FORWARD_AD = "forward_ad._current_level >= 0"
PROFILING = "profiler._is_profiler_enabled"
FLAGS = (vars(NAMESPACE["forward_ad"]), "_current_level"), (vars(NAMESPACE["profiler"]), "_is_profiler_enabled")


class QuietMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off wherever these are used, and turning it off again for each operator is slow

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True  # any other kind of mode raises a flag that stops torch.compile in all threads


def exact_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a ``TensorGuards`` check for the same types, dtypes, sizes, strides and dispatch keys as these have."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def calls_plainly(cls: type[torch.nn.Module]) -> bool:
    """Tell whether a module's class has torch's own ``__call__`` and ``_call_impl``."""
    return cls.__call__ is module_call and cls._call_impl is plain_call


def unpatched(function: Any) -> Any:
    """Return torch's own form of a function that the first ``torch.compile`` in a process wraps, to no effect on eager.

    It takes either form. For any other function, return None.
    """
    module = function.__globals__.get("__name__", "") if type(function) is types.FunctionType else ""
    if module == "torch._dynamo.eval_frame":
        return unpatched(vars(function).get("__wrapped__"))
    if module == "torch._dynamo.mutation_guard" and function.__closure__:
        return unpatched(function.__closure__[0].cell_contents)
    name = function.__code__.co_name if module else ""
    if module == "torch.nn.modules.module":
        return function if function.__qualname__ in ("Module.__init__", "Module.__setstate__") else None
    return function if str(module).startswith("torch.optim.") and name.startswith(("_init_group", "_fused_")) else None


def is_bare(op: torch._ops.OpOverload) -> bool:
    """Tell whether an operator returns nothing and mutates nothing."""
    return not op._schema.returns and not op._schema.is_mutable


def run_cpu_kernel(op: torch._ops.OpOverload, /, *args: object, **kwargs: object) -> Any:
    """Call an operator's CPU kernel directly. Dispatch modes still see the operators that the kernel calls."""
    return op.redispatch(_C.DispatchKeySet(_C.DispatchKey.CPU), *args, **kwargs)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@functools.cache
def parameters(op: torch._ops.OpOverload) -> list[tuple[str, object]]:
    """Return the name and default of each argument in an operator's schema."""
    return [(each.name, each.default_value) for each in op._schema.arguments]


def returns_nothing(op: torch._ops.OpOverload) -> bool:
    return not op._schema.returns


def load_inductor_module(source: str) -> types.ModuleType:
    """Load a wrapper through ``PyCodeCache``, with one compile thread so that Inductor starts no process pool."""
    with importlib.import_module("torch._inductor.config").patch(compile_threads=1):
        return importlib.import_module("torch._inductor.codecache").PyCodeCache.load(source)


def current_gpu() -> int | None:
    cuda: Any = torch.cuda
    return _C._cuda_getDevice() if cuda._initialized else cuda.current_device() if cuda.is_available() else None


ATTENTION_ORDER = "_get_sdp_priority_order"


@functools.cache
def settle_attention_order(device: torch.device) -> None:
    """Choose an SDPA kernel once, since on some GPUs a process's first choice changes torch's order of kernels."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        query = torch.empty(1, 1, 64, 64, dtype=torch.float16, device=device)  # every kernel accepts this
        torch._fused_sdp_choice(query, query, query)


def changed_inductor_settings() -> dict[str, object]:
    """Return the ``torch._inductor.config`` entries that the program has changed, without importing Inductor."""
    config = sys.modules.get("torch._inductor.config")
    unset, changed = torch.utils._config_module._UNSET_SENTINEL, {}
    for name, entry in config._config.items() if config else ():
        value = entry.user_override.get() if isinstance(entry.user_override, ContextVar) else entry.user_override
        if value is not unset and value != entry.default and name != "compile_threads":  # Inductor sets that one
            changed[name] = value
    return changed


def register_lazy_operators() -> None:
    """Define the operators that torch registers only once its compiler is imported."""
    importlib.import_module("torch._higher_order_ops.auto_functionalize")
    importlib.import_module("torch._inductor.inductor_prims")


def default_device() -> str | None:
    """Return the default device, "" if none is set, or None under any other ``TorchFunctionMode``."""
    modes = [_C._get_function_stack_at(i) for i in range(function_mode_count())]
    if any(type(mode).__name__ != "DeviceContext" for mode in modes):
        return None
    return str(modes[-1].device) if modes else ""


def transform() -> str:
    """Name whatever needs to see each operator, if anything does."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if dispatch_mode_count() or default_device() is None or not _C._is_torch_function_enabled():
        return "a torch function or dispatch mode"
    return ""


def other_tracer_active() -> bool:
    """Tell whether export, FX or TorchScript is recording this call, and so needs the plain operators."""
    proxy = _C._TorchDispatchModeKey.PROXY
    return bool(
        torch.jit.is_tracing()
        or _C._get_dispatch_mode(proxy)
        or torch._ops._get_dispatch_mode_pre_dispatch(proxy)
        or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)
    )


def saved_tensor_hooks_active() -> bool:
    return _saved_tensor_hooks(True) is not None


def around_recomputation(wrap: Callable[[Callable[..., object]], object]) -> bool:
    """Apply ``wrap`` to the function that an active ``torch.utils.checkpoint`` will run again.

    Return False under saved-tensor hooks that are not torch's own.
    """
    if (hooks := _saved_tensor_hooks(True)) is None:
        return True
    if frame := checkpoint_frame():
        frame.recompute_fn = wrap(frame.recompute_fn)
    return str(getattr(hooks[0], "__module__", "")).startswith("torch.")


def module_being_called() -> torch.nn.Module:
    """Return the module whose ``_compiled_call_impl`` is the caller. torch does not pass it as an argument."""
    return sys._getframe(2).f_locals["self"]


def direct_apply(function: type) -> Callable[..., Any]:
    """Return ``Function.apply`` without its Python prologue, which only ``torch.func`` transforms need."""
    return _FunctionBase.__dict__["apply"].__get__(None, function)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[int]]:
    """Return the arguments with which ``set_versions`` puts the version counters back."""
    counted = [tensor for tensor in tensors if not tensor.is_inference()]
    return counted, [tensor._version for tensor in counted]


def impl_address(tensor: torch.Tensor) -> int:
    return tensor._cdata


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_meta)
        and not (_C._functorch.is_functorch_wrapped_tensor(tensor) or tensor._is_zerotensor())
    )


def is_wrapper_class(cls: Any) -> bool:
    """Tell whether a tensor class computes by its own ``__torch_dispatch__``, and so on tensors that it holds."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_wrapper(tensor: torch.Tensor) -> bool:
    with without_torch_function():
        is_traceable = is_wrapper_class(type(tensor)) and hasattr(type(tensor), "__tensor_flatten__")
        return is_traceable and not tensor.is_nested and tensor.layout is torch.strided


def operator_rules(op: Any) -> tuple[str, list[Any]]:
    """Return an operator's name, and the fake, setup and backward functions that the user registered for it."""
    name = getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None) or op.name()
    if "::" not in name:  # a higher-order operator
        return name, [None]
    definition = torch._library.custom_ops.OPDEFS.get(name)
    if definition is not None:
        rules = [definition._abstract_fn, definition._setup_context_fn, definition._backward_fn]
        return name + definition._schema, rules
    kernel = torch._library.simple_registry.singleton.find(name).fake_impl.kernel
    return name, [kernel and kernel.func]


def cpu_features() -> str:
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return " ".join(sorted(name for name, present in features.items() if present is True))


def is_plain_gradient(tensor: torch.Tensor | None) -> bool:
    """Tell whether kernels can read a gradient's memory. A batched one, under ``vmap``, has none."""
    if type(tensor) is not torch.Tensor or not _C._has_storage(tensor):
        return False
    return not (tensor._is_zerotensor() or tensor.is_conj() or tensor.is_neg())


def functional_form() -> Any:
    """Return the higher-order operator that runs a mutating operator on copies of its ``_all_bases``."""
    register_lazy_operators()
    return torch.ops.higher_order.auto_functionalized_v2


@functools.cache
def clone_with_grad_fn(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that clones a tensor, and gives the clone a ``grad_fn`` of this name."""
    function: Any = type(name, (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
    function._backward_cls.__name__ = name
    return function.apply


_FREED = "Trying to backward through the graph a second time, or after a tensor that it needs has been overwritten."


def with_freed_graph(tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias that acts like a loss after its backward: it requires grad, and another backward raises."""
    if not torch.is_grad_enabled():
        return torch.enable_grad()(with_freed_graph)(tensor)
    return _C._functions.DelayedError(_FREED, 1)(tensor.detach().requires_grad_())


def autograd_role(tensor: Any) -> str:
    """Say whether a tensor is a leaf, and whether anything but plain accumulation awaits its gradient."""
    if not tensor.is_leaf:
        return "hooked result" if tensor._backward_hooks or tensor.retains_grad else "result"
    is_hooked = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
    if not is_hooked and tensor._use_count() > 1 and tensor.requires_grad:  # its AccumulateGrad may be alive
        node = torch.autograd.graph.get_gradient_edge(tensor).node
        for handle in (node.register_hook(id), node.register_prehook(id)):
            is_hooked = is_hooked or len(handle.hooks_dict_ref()) > 1  # type: ignore[arg-type]
            handle.remove()
    return "hooked leaf" if is_hooked or tensor.grad_dtype is not tensor.dtype else "leaf"


def checkpoint_frame() -> Any:
    """Return the ``_CheckpointFrame`` of the ``torch.utils.checkpoint`` that is recording, or None."""
    hooks = _saved_tensor_hooks(True)
    captured = (cell.cell_contents for cell in getattr(hooks and hooks[0], "__closure__", None) or ())
    return next((each for each in captured if type(each).__name__ == "_CheckpointFrame"), None)


def is_capturing() -> bool:
    """Tell whether this thread's stream is being captured as a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


# For CUDA graphs. Only a CUDA build of torch has the first.
stream_in_use: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # (GPU index) -> stream; the default is 0
empty_on_gpu = _find("_C._dynamo.guards._empty_strided_cuda")
copy_each = _find("_foreach_copy_")
below_autograd = _find("_C._AutoDispatchBelowADInplaceOrView")


def kernel_choices() -> tuple[object, ...]:
    """Return the settings by which ATen picks a GPU's kernels as it launches them."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_benchmark(),
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
    )


def may_use_tf32(operator_name: str) -> bool:
    kind = "conv" if "convolution" in operator_name else "matmul" if "mm." in operator_name else ""
    return bool(kind) and _C._get_fp32_precision_getter("cuda", kind) == "tf32"


def bytes_ever_allocated(gpu: int) -> int:
    return _C._cuda_memoryStats(gpu)["requested_bytes"]["all"]["allocated"]


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor at the same address that does not keep the memory from being allocated again."""
    memory = tensor.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def holders(tensors: Sequence[torch.Tensor], storages: Sequence[int]) -> list[int]:
    """Count the references to tensors, from Python and from C++, and to the storages with these ``storage_id``."""
    return [
        *map(sys.getrefcount, tensors),
        *map(_C.TensorBase._use_count, tensors),
        *map(_C._storage_Use_Count, storages),
    ]


def pool_segments(pool: tuple[int, int]) -> list[range]:
    """Return the addresses that a private pool of the allocator holds."""
    # memory_snapshot releases a reference that it does not own to each of these, which would free an id that is in use.
    for each in (*pool, False):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
    segments = torch.cuda.memory_snapshot(pool, include_traces=False)
    return [range(each["address"], each["address"] + each["total_size"]) for each in segments]


def end_allocating_to(device: torch.device, pool: tuple[int, int]) -> None:
    _C._cuda_endAllocateToPool(device.index, pool)


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_autograd_watched() -> bool:
    return saved_tensor_hooks_active() or torch.is_anomaly_enabled()
