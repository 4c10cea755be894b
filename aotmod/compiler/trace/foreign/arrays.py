"""Traces NumPy on arrays whose numbers a trace must not take as constant, and turns such arrays into tensors."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ....plan.constants import MISSING
from ....runtime.torch_api import version
from ...python.handlers import pure
from ...torch_api import symbolic
from ..data_dependent import real_tensors
from ..state.features import BorrowedArray
from ..state.recording import Recording
from ..state.scalars import Scalar
from . import calls
from .calls import Foreign, Source, is_array, numpy

_MODULES = "numpy", "numpy.linalg", "numpy.fft"
_KNOWN = "shape ndim size dtype itemsize nbytes strides device".split()  # from the outline
_COPYING = {torch.tensor: True, torch.as_tensor: False, torch.asarray: False}


def find(r: Recording, callee: Any) -> Callable[..., object] | None:
    """Return the handler of one of NumPy's pure functions or methods."""
    if callee is types.GetSetDescriptorType.__get__:
        return functools.partial(_field, r)
    if callee is torch.from_numpy:
        return functools.partial(to_tensor, r)
    if callee is torch.Tensor.numpy:
        return functools.partial(_to_array, r)
    owner = callee.__objclass__ if type(callee) in pure.NATIVE_METHODS else callee
    name = callee.__name__ if numpy() and pure.is_pure(callee) else ""
    if name in ("", "__getattribute__", "__setattr__", "__hash__"):
        return None
    path = [name] if owner is callee else [owner.__name__, name]
    for module in filter(sys.modules.__contains__, _MODULES):
        if vars(sys.modules[module]).get(path[0]) is owner:
            return functools.partial(_call, r, callee, ".".join([f"module({module!r})", *path]))
    return None


def number(r: Recording, read: int) -> object:
    """Guard only the class of a NumPy float that keeps changing, such as a schedule's. Else return NotImplemented."""
    value = r.vm.reads.values[read]
    if value.dtype.kind != "f" or value.itemsize > 8 or not r.shapes.keeps_changing(read, value.item()):
        return NotImplemented
    r.vm.outside.access(read, "type")
    return Foreign(Scalar(r.shapes.scalars, value, read))


def _leaves(r: Recording, value: Any) -> Iterator[object]:
    if type(value) in (tuple, list):
        yield from (leaf for item in r.overlay.current(value) for leaf in _leaves(r, item))
    else:
        yield from (value.start, value.stop, value.step) if type(value) is slice else [value]


def is_unknown(r: Recording, value: object) -> bool:
    """Tell whether it is a ``Foreign``, or an array from outside."""
    return type(value) is Foreign or (is_array(value) and r.read_of(value) is not None)


def is_number(value: object) -> bool:
    return type(value) is Foreign and isinstance(value.slot.value, numpy().generic)


def _keeps_changing(r: Recording, number: object) -> bool:
    """Tell whether a number has too many values for a variant each. A size may have one."""
    if type(number) is Scalar:
        return number.is_volatile and not number.is_specialised
    symbols = symbolic.expression(number).free_symbols if type(number) in symbolic.SYMBOLIC else ()
    return any(symbol not in r.shapes.sources or r.shapes.sources[symbol].attribute == "value" for symbol in symbols)


def _call(r: Recording, function: Any, path: str, /, *args: Any, **kwargs: Any) -> object:
    if not calls.can_call(r):
        args = tuple(arg.slot.specialise() if type(arg) is Foreign and arg.slot.read else arg for arg in args)
    name, given = function.__name__, list(_leaves(r, (*args, *kwargs.values())))
    if not any(is_unknown(r, leaf) or (_keeps_changing(r, leaf) and calls.can_call(r)) for leaf in given):
        return pure.call(function, r.vm, *args, **kwargs)
    if name == "__len__" and (shape := r.vm.call(getattr, args[0], "shape")):
        return shape[0]
    if name == "__iter__":
        count = r.vm.host.specialise(r.vm.call(len, args[0]))
        return map(functools.partial(r.vm.special, args[0], "__getitem__"), range(count))
    if args[1:] and r.vm.host.is_proxy(args[1]) and name[:2] == "__" and is_number(args[0]):
        return NotImplemented  # so that the tensor is asked
    # An array from outside may share its memory with a tensor that the call has updated.
    calls.prepare(r, "calls NumPy", cut=any(version(entry.fake) for entry in r.inputs.values()))
    source = Source(r)
    if (result := calls.link(r, source, source.call(path, args, kwargs))) is None:
        r.refuse("changes a NumPy array in place", "Use a form that returns its result.")
    return result


def _field(r: Recording, field: Any, obj: object, cls: object = None) -> object:
    if type(obj) is not Foreign or field.__name__ == "__class__":
        return r.vm.own_handler(types.GetSetDescriptorType.__get__)(r.vm, field, obj, cls)  # type: ignore[misc]
    if field.__name__ in _KNOWN:
        return getattr(obj.slot.value, field.__name__)
    calls.prepare(r, "calls NumPy")
    source = Source(r)
    return calls.link(r, source, f"{source.of(obj)}.{field.__name__}")


def _to_array(r: Recording, tensor: torch.Tensor, /, *, force: object = False) -> object:
    if force is True:
        tensor = r.operate(torch.Tensor.cpu, r.operate(torch.detach, tensor))
    if r.vm.call(getattr, tensor, "requires_grad") or not tensor.is_cpu or id(tensor) in r.subclasses.wrappers:
        return r.operate(torch.Tensor.numpy, tensor)  # which refuses
    calls.prepare(r, "calls NumPy", tensors=tensor)
    r.values.borrowed.append(BorrowedArray(tensor, version(tensor), r.frames.place()))
    source = Source(r)
    return calls.link(r, source, f"{source.of(tensor)}.detach().numpy()", real_tensors.real(r, [tensor]))


def to_tensor(r: Recording, array: Any, /) -> torch.Tensor:
    """Trace ``torch.from_numpy``. An array from outside becomes an input, by a read that calls that function."""
    vm = r.vm
    if r.vm.class_of(array) is not getattr(numpy(), "ndarray", None):
        vm.refuse_call(torch.from_numpy)
    if r.read_of(array) is not None:
        function = vm.reads.take(vm.reads.take(vm.reads.take(0, "module", "torch"), "vars"), "item", "from_numpy")
        return r.operate(torch.detach, vm.ask_again(function, [array], {}))
    if type(array) is Foreign:
        calls.prepare(r, "calls NumPy")
        source, example = Source(r), array.slot.value
        like = torch.from_numpy(example[(slice(0),) * example.ndim + (...,)].copy())
        if min(example.strides, default=0) < 0 or any(stride % example.itemsize for stride in example.strides):
            r.frames.abort(ValueError("a tensor cannot have these strides"))
        strides = [stride // example.itemsize for stride in example.strides]
        tensor = r.symbols.tensor(list(example.shape), strides, like.dtype, like.device)
        source.link(r, "operator", f"[torch.from_numpy({source.of(array)})]", [tensor])
    else:
        example, tensor = array, r.operate(torch.tensor, array, device="cpu")
    contents = example.tobytes() if example is array else None
    r.values.borrowed.append(BorrowedArray(tensor, version(tensor), r.frames.place(), example, contents))
    return tensor


def operate(r: Recording, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Trace an operator that makes a tensor of unknown arrays. For any other call, return MISSING."""
    is_legacy = function is torch.Tensor or (type(function) is type(torch.FloatTensor) and not function.is_cuda)
    if len(args) != 1 or not (is_legacy or function in _COPYING):
        return MISSING
    array, unknown = args[0], [is_unknown(r, leaf) for leaf in _leaves(r, args[0])]
    if not unknown or not all(unknown) or (is_legacy and is_number(array)):
        return MISSING
    if r.vm.class_of(array) is not numpy().ndarray:
        if len({r.vm.call(getattr, leaf, "dtype") for leaf in _leaves(r, array)}) > 1:  # torch promotes otherwise
            return MISSING
        array = r.vm.call(numpy().asarray, array)
    if is_legacy:
        dtype = torch.get_default_dtype() if function is torch.Tensor else function.dtype
        return r.operate(torch.Tensor.to, to_tensor(r, array), dtype, **kwargs)
    if _COPYING[function]:
        return r.vm.call(torch.asarray, to_tensor(r, array), copy=True, **{"requires_grad": False} | kwargs)
    return r.vm.call(function, to_tensor(r, array), **kwargs)


def as_operand(r: Recording, function: Any, place: object, value: Any) -> object:
    """Return an operator's argument with NumPy's unknown numbers as Python's, and its unknown indices as tensors."""
    if type(value) is tuple:
        return tuple(as_operand(r, function, place, item) for item in value)
    if is_number(value) and function not in _COPYING:  # those would take their dtype from it
        return r.vm.call(numpy().generic.item, value)
    if place == 1 and is_unknown(r, value) and getattr(function, "__name__", "") in ("__getitem__", "__setitem__"):
        if r.vm.call(getattr, value, "dtype").kind in "bi":
            index = to_tensor(r, value)
            return index if index.dtype is torch.bool else r.operate(torch.Tensor.long, index)
    return value


def check_borrowed(r: Recording) -> None:
    """Refuse if a tensor and the array whose memory it has could tell that they do not share it in a graph."""
    updated = [entry.real for entry in r.inputs.values() if version(entry.fake) and entry.real.is_cpu]
    memories = [(real.untyped_storage().data_ptr(), real.untyped_storage().nbytes()) for real in updated]
    for tensor, before, place, array, contents in r.values.borrowed:
        start = 0 if array is None else array.ctypes.data
        is_input = any(address <= start < address + size for address, size in memories)
        if is_input or version(tensor) != before or (contents is not None and contents != array.tobytes()):
            r.refuse("updates memory that a tensor shares with a NumPy array", "Copy it first.", place)
