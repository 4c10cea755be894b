"""Runs each of torch's operators on fakes, and puts it on the tape."""

from __future__ import annotations

import functools
import re
import types
from typing import Any

import torch

from ...plan import paths
from ...plan.constants import MISSING, is_constant
from ...runtime import torch_api as runtime_api
from ..python import pure
from ..python.course import MOVE_OUT, PASS_TENSORS
from ..python.outside import is_value
from ..torch_api import fakes, symbolic
from . import rewrites, settings
from .recording import Recording
from .scalars import Scalar
from .tape import tensors_in

NO_BRANCHES = "A graph holds one branch only. Use torch.where."
REGISTER = """Register it as an operator with a fake kernel, which gives the shapes of its results:
    @torch.library.custom_op("mylib::name", mutates_args=())
    def name(x: torch.Tensor) -> torch.Tensor: ...
    @name.register_fake
    def _(x): return torch.empty_like(x)"""

_REFUSED = {
    **dict.fromkeys(
        "data_ptr untyped_storage storage storage_offset numpy __array__ __dlpack__ set_ share_memory_".split(),
        ("reads a tensor's memory, as an extension function does", REGISTER),
    ),
    **dict.fromkeys("__repr__ __format__ __reduce_ex__ __deepcopy__".split(), ("reads a tensor's values", MOVE_OUT)),
    **dict.fromkeys(
        "backward grad grad_fn is_leaf retain_grad register_hook register_post_accumulate_grad_hook".split(),
        ("works with the autograd graph itself", MOVE_OUT),
    ),
    **dict.fromkeys(("requires_grad_", "requires_grad="), ("changes requires_grad", MOVE_OUT)),
    **dict.fromkeys(("record_stream", "pin_memory"), ("works with streams or pinned memory", MOVE_OUT)),
    "as_subclass": ("makes a tensor subclass", PASS_TENSORS),
    "data=": ("assigns to a tensor's .data", "Use copy_ under torch.no_grad()."),
}
# What an operator may tell Python: facts that a tensor's guard covers, and the values of constants.
_FACTS = re.compile(
    """shape|size|n?dim(ension)?|stride|numel|nelement|dtype|device|layout|element_size|itemsize|nbytes|get_device|type
    |requires_grad|is_(c[pu]\\w+|x\\w+|m[pet]\\w+|mkldnn|ipu|maia|vulkan|sparse\\w*|quantized|nested|floating_point
    |complex|signed|conj|neg|same_size|contiguous)|has_names|names|dim_order|result_type|promote_types|can_cast
    |item|tolist|equal|allclose|is_nonzero|__(len|bool|int|float|index|complex|contains)__""",
    re.VERBOSE,
)
_ARITHMETIC = re.compile(r"(__[ri]?)?(add|sub(tract)?|mul(tiply)?|(true_?)?div(ide)?|[lg][te])_{0,2}")
_LAYOUT_FACTS = ("stride", "is_contiguous", "dim_order")
_LOOPS = ("unbind", "lstm", "gru", "rnn_tanh", "rnn_relu")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")


class _Foreign(Exception):
    """An argument that is none of torch's business."""


def operate(r: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__iter__" and args[0].dim():
        return iter(operate(r, torch.unbind, *args))
    if name == "__len__" and args[0].dim():
        return args[0].shape[0]  # `len` itself would fix a symbolic size
    if name == "__hash__":
        return r.m.call(id, *args)
    if _ARITHMETIC.fullmatch(name) and len(args) == 2 and not kwargs:
        args = _as_operand(r, *args), _as_operand(r, *reversed(args))
    if name == _ATTENTION[0] and args and type(kwargs.get("scale")) is Scalar and args[0].dtype.itemsize >= 4:
        args, kwargs = (operate(r, torch.mul, args[0], kwargs["scale"]), *args[1:]), kwargs | {"scale": 1.0}
    try:
        plain = operand(r, args), operand(r, kwargs)
    except _Foreign as foreign:
        return _defer(r, function, name, foreign.args[0], args, kwargs)
    return _operate(r, function, name, *plain)


def _as_operand(r: Recording, number: Any, other: Any) -> Any:
    """A scalar as a 0-d tensor, where that promotes and computes as the number would."""
    if type(number) is not Scalar or number.is_fixed or type(other) is not fakes.FakeTensor:
        return number
    wide = torch.float64 if other.is_floating_point() else torch.int64
    is_exact = (other.is_floating_point() or type(number.value) is int) and not other.is_complex()
    if not is_exact or not (other.dim() or other.dtype in (torch.float32, wide)):
        return number
    if type(number.value) is int and not -(2**53) < number < 2**53:
        return number
    return r.tensor_for(number, wide if other.dim() else other.dtype)


def field(r: Recording, tensor: torch.Tensor, name: str, *value: Any) -> Any:
    if value:
        r.refuse(*_REFUSED.get(f"{name}=", (f"assigns to a tensor's .{name}", MOVE_OUT)))
    if name in ("shape", "dtype", "device", "ndim"):
        return getattr(tensor, name)
    if name == "requires_grad":
        r.asked_requires_grad = True
        r.demote()
    if name == "data":
        r.through_data.setdefault(runtime_api.storage_id(tensor), r.m.course.place())
        return _operate(r, torch.Tensor.detach, "detach", (tensor,), {})
    return _operate(r, getattr, name, (tensor, name), {})


def operand(r: Recording, value: Any) -> Any:
    """A copy for the tape, which later changes to a list do not reach."""
    kind = type(value)
    if kind is fakes.FakeTensor or kind in symbolic.SYMBOLIC or is_constant(value) or is_value(value):
        return value
    if kind is Scalar:
        return value.fix()
    if kind is slice:
        return slice(*operand(r, (value.start, value.stop, value.step)))
    if kind is dict:
        return {name: operand(r, item) for name, item in r.m.overlay.current(value).items()}
    if r.m.lookup(r.m.class_of(value), "__torch_function__") is MISSING:
        if issubclass(kind, (tuple, list)):
            items = [operand(r, item) for item in paths.contents(r.m.overlay.current(value))]
            return items if issubclass(kind, list) else torch.Size(items) if kind is torch.Size else tuple(items)
        if issubclass(kind, (int, float, str)) or (issubclass(kind, type) and not paths.is_python_class(value)):
            return value
    if pure.is_new_array(r.m, value):
        return value.copy()
    if kind is type(torch.FloatTensor):
        return value
    raise _Foreign(value)


def _defer(r: Recording, function: Any, name: str, foreign: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    m, cls = r.m, r.m.class_of(foreign)
    if m.lookup(cls, "__torch_function__") is not MISSING:
        result = m.call(m.call(getattr, foreign, "__torch_function__"), function, (cls,), args, kwargs)
        if result is not NotImplemented:
            return result
    elif re.fullmatch("__[a-z]+__", name) and "item" not in name and paths.builtin_base(cls).__module__ == "builtins":
        return NotImplemented  # so that the other operand gets its turn
    elif type(function) is types.FunctionType and callable(foreign):
        return m.rewritten(function)(*args, **kwargs)
    read = m.outside.read_of(foreign)
    what = f"a {cls.__name__}" if read is None else f"{m.reads.label(read)}, a {cls.__name__},"
    r.refuse(f"passes {what} to {name or function}", PASS_TENSORS)


def _operate(r: Recording, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _REFUSED:
        r.refuse(*_REFUSED[name])
    if name in ("as_strided", "as_strided_") and (len(args) > 3 or "storage_offset" in kwargs):
        r.refuse("passes a storage offset to as_strided", "Slice the tensor first.")
    if name in _ATTENTION:
        settings.guard_attention(r, next(tensors_in((args, kwargs))))
    if name == _ATTENTION[0] and len(args) > 2 and all(torch.is_tensor(arg) and arg.dim() > 1 for arg in args[1:3]):
        bool(args[1].shape[-2] == args[2].shape[-2])  # a guard, which the fake kernel omits
    if name in ("__getitem__", "__setitem__") and rewrites.scalar_index(args[1]) is not None:
        function = rewrites.index_by_scalar
    function = rewrites.traceable(function, name)
    entry = functools.partial(_on_device, r.devices[-1], function) if r.devices else function
    result = _run(r, entry, name, args, kwargs)
    if function is rewrites.index_by_scalar and result is not None:
        r.false_views += [(each, runtime_api.version(each), r.m.course.place()) for each in (args[0], result)]
    r.shapes.place_guards(in_loop=name in _LOOPS)

    if (result is None and function is not getattr) or any(True for _ in tensors_in(result)):
        frozen = name == "detach" or not torch.is_grad_enabled()
        tags = () if r.in_backward else ("frozen",) * frozen + ("recompute",) * bool(r.checkpoints)
        r.record(entry, args, kwargs, result, *tags)
        return result
    is_helper = type(function) is types.FunctionType and function.__module__.endswith("functional")
    if not (_FACTS.fullmatch(name) or is_helper or result is NotImplemented):
        r.refuse(f"asks a tensor for {name}, which no guard covers")
    if name in _LAYOUT_FACTS and r.in_backward:
        r.record(functools.partial(_expect, symbolic.hints(result), function), args, kwargs, None)
    return result


def _on_device(device: torch.device, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with device:
        return function(*args, **kwargs)


def _expect(wanted: Any, function: Any, *args: Any, **kwargs: Any) -> None:
    """AOTAutograd picks the layout of gradients itself."""
    if symbolic.hints(function(*args, **kwargs)) != wanted:
        raise NotImplementedError("a custom backward depends on the layout of its gradient")


def _run(r: Recording, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return r.run(function, args, kwargs)
    except fakes.READS_VALUE:
        r.refuse("branches on a tensor's value" if name == "__bool__" else "reads a tensor's value", NO_BRANCHES)
    except fakes.SIZED_BY_VALUE:
        repair = "Use a mask with torch.where."
        r.refuse("makes a tensor whose size depends on values", repair)
    except Exception as error:
        rules = runtime_api.operator_rules(function) if isinstance(function, runtime_api.OPERATOR_TYPES) else None
        if isinstance(error, fakes.NO_KERNEL) or (rules and not rules[0].startswith("aten::") and not rules[1][0]):
            r.refuse(f"calls {function}, which has no fake kernel", REGISTER)
        r.m.course.end(error)  # in case forward catches it, which eager might not have had to
