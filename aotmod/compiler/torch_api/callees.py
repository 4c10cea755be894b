"""Classifies torch's own functions as operators on tensors, settings or plain values. Any other is unknown."""

import inspect
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch.optim import optimizer
from torch.utils._python_dispatch import return_and_correct_aliasing

from ...runtime.torch_api import ATTENTION_ORDER, OPERATOR_TYPES, unpatched

_C: Any = torch._C

NATIVE_MODULE = "torch._C"
LAZY_NAMESPACES = (torch._ops._Ops, torch._ops._OpNamespace, torch._ops.OpOverloadPacket)
MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {"training"}
BACKWARD_HOOK_SETUP = torch.utils.hooks.BackwardHook.setup_input_hook
HAS_TORCH_FUNCTION = (_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic)
NEST, IS_LEFT_ALIGNED = torch._nested_tensor_from_mask, torch._nested_tensor_from_mask_left_aligned
PAD_PACKED = torch._pad_packed_sequence
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
NO_SUBCLASS_FUNCTIONS, NO_FUNCTIONS = _C.DisableTorchFunctionSubclass, _C.DisableTorchFunction
CORRECT_ALIASING = return_and_correct_aliasing
STEP_COUNT = optimizer._get_value
FUSED_STEPS = [
    (unpatched(getattr(module, f"_fused_{name}")), getattr(module, f"_single_tensor_{name}"))
    for name in ("adam", "sgd", "adagrad")
    for module in [sys.modules[f"torch.optim.{name}"]]
]
GROUP_TENSORS = _C._group_tensors_by_device_and_dtype
FOR_EACH = {
    name.removeprefix("_foreach_"): value for name, value in vars(torch).items() if name.startswith("_foreach_")
}
set_grad_enabled = _C._set_grad_enabled

_PYTHON_OPERATORS = ("torch.nn.functional", "torch.functional", "torch.masked._ops")
_OPERATOR_MODULES = (_C._nn, _C._linalg, _C._fft, _C._special)
_NOT_OPERATORS = re.compile(
    r"__new__|from_numpy|frombuffer|from_file|_(cufft|functionalize|enable|disable|sync|print|to_func).*"
)

# These report only state that every plan already guards.
IN_STATE = (
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_default_dtype, _C._is_any_autocast_enabled),
    *(_C._get_tracing_state, _C._is_tracing, _C._are_functorch_transforms_active, _C._get_deterministic_algorithms),
    *(_C._is_torch_function_enabled, _C._is_torch_function_mode_enabled, _C._len_torch_function_stack),
)
# These change only what is cached or logged, or serve other compilers.
NO_EFFECT = (
    *(torch.autocast_increment_nesting, torch.autocast_decrement_nesting, torch.clear_autocast_cache),
    *(torch.set_autocast_cache_enabled, _C._log_api_usage_once, torch._dynamo.graph_break),
    *(check for name, check in vars(optimizer.Optimizer).items() if name.endswith("_graph_capture_health_check")),
)
_GETTER = re.compile(r"_?(get|is|has)_\w+|_\w+_(is|has)_?\w+|_\w+_get(DeviceCount|Device|CompiledVersion|Accelerator)")

# These Python functions wrap a native function that has no name.
_GPU_QUESTIONS = (torch.cuda.is_bf16_supported, torch.cuda.get_device_capability, torch.cuda.get_device_name)

# The switches that pick the attention kernel, which torch reads in C++: each setter's name, and its getter's.
ATTENTION_SWITCHES = {
    "_set_sdp_use_flash": "_get_flash_sdp_enabled",
    "_set_sdp_use_mem_efficient": "_get_mem_efficient_sdp_enabled",
    "_set_sdp_use_math": "_get_math_sdp_enabled",
    "_set_sdp_use_cudnn": "_get_cudnn_sdp_enabled",
    "_set_sdp_use_overrideable": "_get_overrideable_sdp_enabled",
    "_set_sdp_priority_order": ATTENTION_ORDER,
    "_set_math_sdp_allow_fp16_bf16_reduction": "_get_math_sdp_allow_fp16_bf16_reduction",
}
_SETTERS = {
    **ATTENTION_SWITCHES,
    "_set_grad_enabled": "is_grad_enabled",
    "set_autocast_enabled": "is_autocast_enabled",
    "set_autocast_dtype": "get_autocast_dtype",
    "_set_fp32_precision_setter": "_get_fp32_precision_getter",
    **{name: name.replace("_set", "_get", 1) for name in dir(_C) if re.match("_set_(cudnn|mkldnn|onednn)_", name)},
}
# Each setting that forward may change for a while: the name of its getter, by the id of its setter.
SETTERS = {
    id(getattr(_C, name)): getter for name, getter in _SETTERS.items() if hasattr(_C, name) and hasattr(_C, getter)
}


def native(name: str) -> Callable[..., object]:
    return getattr(_C, name)


def is_operator(callee: Any) -> bool:
    """Tell whether its results depend only on its arguments and on settings, so that it can run on fake tensors."""
    kind = type(callee)
    if kind is types.FunctionType:
        module = callee.__globals__.get("__name__")
        is_method = module == "torch._tensor" and callee.__name__ not in ("__torch_function__", "_convert")
        return is_method or (module in _PYTHON_OPERATORS and not callee.__closure__)
    if kind is types.BuiltinFunctionType:
        name = callee.__name__
        owners = (_C._VariableFunctions, *_OPERATOR_MODULES)
        return any(getattr(owner, name, None) is callee for owner in owners) and not _NOT_OPERATORS.fullmatch(name)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return callee.__objclass__ is _C.TensorBase
    return issubclass(kind, OPERATOR_TYPES) or callee is torch.Tensor or kind is type(torch.FloatTensor)


def dispatches_natively(cls: type) -> bool:
    """Tell whether torch handles a tensor subclass's operators itself, past its ``__torch_dispatch__``."""
    return cls is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_getter(callee: Any) -> bool:
    """Tell whether the callee only reports some state of torch's, so that a guard can call it again."""
    if any(callee is question for question in _GPU_QUESTIONS):
        return True
    if not callable(callee) or type(callee).__name__ not in ("builtin_function_or_method", "instancemethod"):
        return False
    if not str(getattr(callee, "__module__", "")).startswith("torch"):
        return False
    group = getattr(getattr(_C, "_distributed_c10d", None), "ProcessGroup", None)
    is_group_getter = any(callee is vars(group or object).get(name) for name in ("rank", "size"))
    return is_group_getter or bool(_GETTER.fullmatch(callee.__name__))


def only_wraps(callee: object) -> bool:
    """Tell whether the callee is aotmod's or Dynamo's wrapper, which is equivalent to its ``__wrapped__``."""
    compilers = "aotmod.twin", "torch._dynamo.eval_frame", "torch._compile"
    module = callee.__globals__.get("__name__") if type(callee) is types.FunctionType else None
    return module in compilers and "__wrapped__" in vars(callee)


def is_function_apply(callee: object) -> bool:
    """Tell whether it is ``autograd.Function.apply``: a Python function, or in later versions a native method."""
    stored = (vars(cls).get("apply") for cls in torch.autograd.Function.__mro__)
    return any(callee is getattr(method, "__func__", method) for method in stored if method)


# The globals of the functions that torch.func returns, by the id of their code. Each closes over the user's `func`.
TRANSFORMED = {
    id(code): inspect.unwrap(transform).__globals__
    for transform in (torch.vmap, torch.func.grad, torch.func.grad_and_value, torch.func.jacrev, torch.func.jacfwd)
    for code in inspect.unwrap(transform).__code__.co_consts
    if type(code) is types.CodeType and "func" in code.co_freevars
}
