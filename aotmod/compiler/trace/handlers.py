"""Finds the handler that traces a call of one of torch's functions."""

import contextvars
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from ...plan.constants import MISSING
from ...runtime import torch_api as runtime_api
from ...runtime.run import loop
from ..python import protocols
from ..python.handlers import global_state, pure
from ..python.handlers import special_methods as python_operators
from ..python.interpreter import Handler, Interpreter, Native
from ..torch_api import callees
from . import subclasses
from .autograd import backwards, checkpoints, custom_functions, functorch, leaves, optimizers
from .data_dependent import eager_ops
from .foreign import arrays, calls, draws
from .loops import lazy_sequences, rnn, scan_tracing
from .ops import padded_encoder
from .state import scalars, settings
from .state.recording import Recording

_VALUE_CLASSES = (torch.device, torch.dtype, torch.finfo, torch.iinfo, SDPBackend)


def find(r: Recording, callee: object) -> Handler | None:
    if lazily := lazy_sequences.HANDLERS.get(id(callee)):
        return functools.partial(_or_usual, r, lazily, r.vm.own_handler(callee))
    if handler := _find(r, callee):
        return lambda vm, /, *args, **kwargs: handler(*args, **kwargs)
    return None


def _or_usual(r: Recording, handler: Handler, usual: Any, vm: Interpreter, /, *args: object, **kwargs: object) -> Any:
    result = handler(r, *args, **kwargs)
    return usual(vm, *args, **kwargs) if result is MISSING else result


def _find(r: Recording, callee: Any) -> Callable[..., object] | None:
    if id(callee) in _HANDLERS:
        return functools.partial(_HANDLERS[id(callee)], r)
    if plain := runtime_api.unpatched(callee):  # with a handler it is pinned, and so passes in either form
        module = sys.modules[plain.__module__]
        own = lambda _, /, *args, **kwargs: r.vm.rewritten(plain, module)(*args, **kwargs)
        return functools.partial(_HANDLERS.get(id(plain), own), r)
    owner = getattr(callee, "__objclass__", None) if type(callee) in pure.NATIVE_METHODS else None
    if foreign := draws.find(r, callee) or arrays.find(r, callee):
        return foreign
    if callees.is_operator(callee):
        is_registered = issubclass(type(callee), runtime_api.OPERATOR_TYPES)
        is_registered = is_registered and not eager_ops.takes_packed_weights(callee)
        return functools.partial(custom_functions.call_operator if is_registered else _operate, r, callee)
    if type(callee) is types.FunctionType and id(callee.__code__) in callees.TRANSFORMED:
        return functools.partial(functorch.call, r, callee)
    if id(callee) in callees.SETTERS:
        return functools.partial(settings.change, r, callee)
    if any(callee is getter for getter in callees.IN_STATE) or callees.is_getter(callee):
        return functools.partial(settings.ask, r, callee)
    if callees.is_function_apply(callee):
        return functools.partial(custom_functions.apply, r)
    if owner is torch.Size:
        return functools.partial(_size_method, r, callee)
    if any(callee is cls or owner is cls for cls in _VALUE_CLASSES) and callee.__name__ != "__getattribute__":
        return functools.partial(pure.call, callee, r.vm)
    return functools.partial(_inline, r, callee) if callees.only_wraps(callee) else None


def _operate(r: Recording, function: Any, /, *args: object, **kwargs: object) -> object:
    """Trace one of torch's own operators, which may be given a generator, or what NumPy has computed."""
    if (result := arrays.operate(r, function, args, kwargs)) is not MISSING:
        return result
    args = tuple(arrays.as_operand(r, function, *each) for each in enumerate(args))
    kwargs = {name: arrays.as_operand(r, function, name, arg) for name, arg in kwargs.items()}
    result = draws.operate(r, function, args, kwargs)
    return lazy_sequences.operate(r, function, *args, **kwargs) if result is MISSING else result


def _round(r: Recording, number: object, ndigits: object = None) -> object:
    digits = () if ndigits is None else (ndigits,)
    if type(number) is not scalars.Scalar:
        return python_operators.handlers.find(round)(r.vm, number, *digits)  # type: ignore[misc]
    return r.shapes.scalars.compute(round, "round({}, {})" if digits else "round({})", number, *digits)


def _inline(r: Recording, compiled: object, /, *args: object, **kwargs: object) -> object:
    """Trace the function that a compiled one wraps into this graph."""
    return r.vm.call(r.vm.call(getattr, compiled, "__wrapped__"), *args, **kwargs)


def _size_method(r: Recording, method: Callable[..., object], size: torch.Size, /, *args: object) -> object:
    if method.__name__ in ("__getitem__", "__mul__", "__rmul__"):
        return method(size, protocols.specialised_index(r.vm, *args))
    if method.__name__ == "numel":
        return r.vm.call(functools.reduce, operator.mul, size, 1)
    if method.__name__ in ("__add__", "__radd__"):
        return method(size, *args) if issubclass(type(args[0]), tuple) else NotImplemented
    if method.__name__ in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):  # Size's own from torch 2.16
        return r.vm.call(getattr(tuple, method.__name__), size, *args)
    return pure.call(method, r.vm, size, *args)


def _make_size(r: Recording, sizes: object = ()) -> torch.Size:
    return torch.Size([protocols.index(r.vm, size) for size in protocols.iterate(r.vm, sizes)])


def _variable(r: Recording, data: object, requires_grad: object = False) -> torch.Tensor:
    return leaves.require(r, r.operate(torch.Tensor.detach, data), requires_grad)


def _has_torch_function(r: Recording, *args: object) -> bool:
    """Answer True to ``torch.nn``'s layers, which then skip fused kernels that have no backward and no fake kernel."""
    vm, frame = r.vm, r.frames.frame()
    if frame and str(frame.f_globals["__name__"]).startswith("torch.nn.modules.") and not padded_encoder.is_deciding(r):
        return True
    values = [item for arg in args for item in (protocols.iterate(vm, arg) if type(arg) in (tuple, list) else [arg])]
    return any(subclasses.has_torch_function(r, value) for value in values)


def _context_value(r: Recording, variable: contextvars.ContextVar[object], /, *default: object) -> object:
    if variable is loop.tracer:
        return Native(functools.partial(scan_tracing.record, r))
    return global_state.get_variable(r.vm, variable, *default)


def _math(function: Callable[..., object], r: Recording, /, *args: object) -> object:
    args = tuple(arrays.as_operand(r, function, *each) for each in enumerate(args))
    has_symbols = not {scalars.Scalar, torch.SymFloat}.isdisjoint(map(type, args))
    if not (has_symbols and all(r.vm.class_of(arg) in (int, float) for arg in args)):
        return pure.call(function, r.vm, *args)
    return r.shapes.scalars.compute(function, f"math.{function.__name__}({', '.join(['{}'] * len(args))})", *args)


def _call_module(r: Recording, module: object, /, *args: object, **kwargs: object) -> object:
    """Call a module's ``_call_impl``, past any ``_compiled_call_impl``, which does the same."""
    return r.vm.call(r.vm.call(getattr, module, runtime_api.PLAIN_CALL), *args, **kwargs)


def _start_handle(r: Recording, handle: Any, hooks: object, *, extra_dict: object = None) -> None:
    """Give a new hook an object as its id, so that no guard depends on how many hooks the process has had."""
    if r.is_regional:
        r.refuse("adds a hook")  # so that the child is inlined
    key = object()
    r.hook_ids[id(key)] = key
    extras = [extra_dict] if isinstance(extra_dict, dict) else protocols.iterate(r.vm, extra_dict or ())
    vars(handle).update(hooks_dict_ref=weakref.ref(hooks), id=key, extra_dict_ref=tuple(map(weakref.ref, extras)))


def _deep_copy(r: Recording, tensor: torch.Tensor, memo: dict[object, object]) -> object:
    """Clone a plain tensor that the call has made. A deep copy of any other keeps more than its values."""
    storage, inputs = runtime_api.storage_id(tensor), (entry.fake for entry in r.inputs.values())
    is_plain = not (tensor.requires_grad or r.vm.host.attributes(tensor)) and tensor.is_contiguous()
    is_own = r.read_of(tensor) is None and storage not in map(runtime_api.storage_id, inputs)
    if (
        not (is_plain and is_own)
        or r.is_regional
        or r.vm.call(dict.setdefault, memo, ("storage", storage), tensor) is not tensor
    ):
        return r.operate(torch.Tensor.__deepcopy__, tensor, {})  # which refuses
    r.ask_requires_grad()
    return r.operate(torch.clone, tensor)


def _backward_hook(r: Recording, *_: object) -> None:
    r.refuse("calls a module that has a backward hook", "Put the hook on the compiled layer itself.")


_HANDLERS: dict[int, Callable[..., object]] = {
    **{id(function): lambda r, *args: 0 for function in callees.NO_EFFECT},
    **{id(function): _has_torch_function for function in callees.HAS_TORCH_FUNCTION},
    **{id(function): functools.partial(_math, function) for function in scalars.FUNCTIONS},
    **calls.HANDLERS,
    **optimizers.HANDLERS,
    **padded_encoder.HANDLERS,
    **rnn.HANDLERS,
    **subclasses.HANDLERS,
    id(torch.Tensor.backward): backwards.tensor_backward,
    id(torch.autograd.backward): backwards.backward,
    id(torch.autograd.grad): backwards.grad,
    id(torch.Tensor.requires_grad_): leaves.require,
    id(torch.func.jvp): functorch.jvp,
    id(torch.func.vjp): functorch.vjp,
    id(runtime_api.module_call): _call_module,
    id(torch.utils.hooks.RemovableHandle.__init__): _start_handle,
    id(torch.Tensor.__deepcopy__): _deep_copy,
    id(torch.Size): _make_size,
    id(round): _round,
    id(torch.device.__enter__): lambda r, device: r.settings.devices.append(device) or device,
    id(torch.device.__exit__): lambda r, *_: r.settings.devices.pop() and None,
    id(torch.autograd.Variable): _variable,
    id(checkpoint): checkpoints.call,
    id(contextvars.ContextVar.get): _context_value,
    id(callees.BACKWARD_HOOK_SETUP): _backward_hook,
    id(torch.inference_mode.__enter__): settings.enter_inference,
    id(torch.inference_mode.__exit__): settings.leave_inference,
    id(torch.is_inference_mode_enabled): settings.in_inference,
    id(torch.profiler.record_function.__enter__): lambda r, block: block,
    id(torch.profiler.record_function.__exit__): lambda r, *args: None,
}
