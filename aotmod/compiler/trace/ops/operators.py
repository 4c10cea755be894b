"""Runs one call of an operator on fake tensors and records it, unless it must be rewritten, run eagerly or refused."""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ....plan import paths
from ....plan.constants import MISSING, is_constant
from ....runtime import torch_api as runtime_api
from ....runtime.call import output
from ...python.frames import MOVE_OUT, PASS_TENSORS
from ...python.handlers import pure
from ...python.outside import is_value
from ...torch_api import fakes, symbolic
from ...torch_api.fakes import is_fake
from ..data_dependent import eager_ops, inner_values, value_reads
from ..state import settings
from ..state.features import FalseView
from ..state.recording import Recording
from ..state.scalars import Scalar
from ..state.tape import map_leaves, tensors_in
from . import data_attribute, rewrites, rnn_cells, scalar_operands, unsafe_splits

REGISTER = """Register it as an operator with a fake kernel, which gives the shapes of its results:
    @torch.library.custom_op("mylib::name", mutates_args=())
    def name(x: torch.Tensor) -> torch.Tensor: ...
    @name.register_fake
    def _(x): return torch.empty_like(x)"""

MANY_WEIGHTS = 48
_T = TypeVar("_T")
_READS_MEMORY = "data_ptr untyped_storage storage storage_offset numpy __array__ __dlpack__ set_ share_memory_".split()
_ADDS_HOOK = "retain_grad", "register_hook", "register_post_accumulate_grad_hook"
_REFUSED = {
    **dict.fromkeys(_READS_MEMORY, ("reads a tensor's memory, as an extension function does", REGISTER)),
    **dict.fromkeys(("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"), ("reads a tensor's values", MOVE_OUT)),
    **dict.fromkeys(_ADDS_HOOK, ("works with the autograd graph itself", MOVE_OUT)),
    **dict.fromkeys(("record_stream", "pin_memory"), ("works with streams or pinned memory", MOVE_OUT)),
    "as_subclass": ("makes a tensor subclass", PASS_TENSORS),
}
# An operator may tell Python only these: facts that a tensor's guard covers, and the values of constants.
FACTS = re.compile(
    """shape|size|n?dim(ension)?|stride|numel|nelement|dtype|device|layout|element_size|itemsize|nbytes|get_device|type
    |requires_grad|is_(c[pu]\\w+|x\\w+|m[pet]\\w+|mkldnn|ipu|maia|vulkan|sparse\\w*|quantized|nested|floating_point
    |complex|signed|conj|neg|same_size|contiguous)|has_names|names|dim_order|result_type|promote_types|can_cast
    |unbind|item|tolist|equal|allclose|is_nonzero|__(len|bool|int|float|index|complex|contains)__""",
    re.VERBOSE,
)
_OUT_OF_PLACE = {
    f"{name}_": getattr(torch.Tensor, name) for name in "masked_fill add sub addcmul addcdiv lerp clamp pow".split()
} | {"fill_": torch.full_like}
_UPDATES = re.compile(r"[a-z]\w*_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__")
_LOOPS = ("unbind", "lstm", "gru", "rnn_tanh", "rnn_relu")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")


class _Foreign(Exception):
    """An argument is of a kind that no operator takes."""


def operate(r: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__iter__" and args[0].dim():
        return iter(operate(r, torch.unbind, *args))
    if name == "__len__" and args[0].dim():
        return args[0].shape[0]  # `len` itself would specialise a symbolic size
    if name == "__hash__":
        return r.vm.call(id, *args)
    if r.choices.opened and function in r.choices.opened and not r.is_nested:
        if function is torch.lstm_cell:
            return rnn_cells.open_lstm_cell(r.operate, *operand(r, args), **kwargs)
        return r.vm.rewritten(function)(*args, **kwargs)
    if r.symbols.unbacked:
        args, kwargs = tuple(_as_scalar(r, arg) for arg in args), {k: _as_scalar(r, v) for k, v in kwargs.items()}
    if (result := scalar_operands.call(r, function, args, kwargs)) is not MISSING:
        return result
    try:
        if any(map(_is_volatile, (*args, *kwargs.values()))):
            return _with_floats(r, function, name, args, kwargs)
        plain = operand(r, args), operand(r, kwargs)
    except _Foreign as foreign:
        return _defer(r, function, name, foreign.args[0], args, kwargs)
    return _operate(r, function, name, *plain)


def _as_scalar(r: Recording, value: object) -> object:
    """Turn an unbacked ``SymFloat`` into a ``Scalar``, since most operators would specialise it."""
    return r.shapes.scalars.of(value) if type(value) is torch.SymFloat and r.symbols.is_unbacked(value) else value


def _is_volatile(value: object) -> bool:
    return scalar_operands.is_open(value) and value.is_volatile and type(value.value) is float


def _with_floats(r: Recording, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Make a call that takes volatile floats an eager operator if possible, and otherwise specialise them."""
    if r.is_regional:
        r.refuse("passes a changing float to an operator")  # so that the child is inlined
    if name in _OUT_OF_PLACE and function is getattr(torch.Tensor, name) and args[0].is_floating_point():
        return operate(r, torch.Tensor.copy_, args[0], operate(r, _OUT_OF_PLACE[name], *args, **kwargs))
    args = tuple(arg if _is_volatile(arg) else operand(r, arg) for arg in args)
    kwargs = {key: arg if _is_volatile(arg) else operand(r, arg) for key, arg in kwargs.items()}
    if r.can_link() and not _may_update(function, name, args, kwargs):
        present = map_leaves(lambda each: each.value if type(each) is Scalar else each, (args, kwargs))
        draws = r.draws
        with contextlib.suppress(*fakes.READS_VALUE, fakes.SIZED_BY_VALUE):
            result = run(r, function, *present)
            if (result := eager_ops.with_floats(r, function, args, kwargs, result, r.draws > draws)) is not MISSING:
                return result
    return _operate(r, function, name, operand(r, args), operand(r, kwargs))


def _may_update(function: object, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    if type(function) is types.FunctionType:
        kwargs = dict(zip(inspect.signature(function).parameters, args)) | kwargs
    is_told = any(kwargs.get(key) not in (None, False) for key in ("inplace", "max_norm"))
    is_given = any(kwargs.get(key) is not None for key in ("out", "running_mean"))
    return is_told or is_given or bool(_UPDATES.fullmatch(name)) or (name.endswith("_norm") and "layer" not in name)


def field(r: Recording, tensor: torch.Tensor, name: str, *value: Any) -> object:
    """Get a native attribute of a tensor, or set it if a value is given."""
    if name == "data":
        return (data_attribute.assign if value else data_attribute.alias_of)(r, tensor, *value)
    if value:
        r.refuse(f"assigns to a tensor's .{name}", MOVE_OUT)
    if name in ("shape", "dtype", "device", "ndim"):
        return getattr(tensor, name)
    if name == "requires_grad":
        r.ask_requires_grad()
    return _operate(r, getattr, name, (tensor, name), {})


def label_of(r: Recording, tensor: torch.Tensor) -> object:
    """Return the label that a tensor prints with. An input is its own, since only each call knows its ``grad_fn``."""
    r.ask_requires_grad()
    return tensor if r.read_of(tensor) is not None else output.label_of(tensor)


def operand(r: Recording, value: Any, allowed: type | None = None) -> Any:
    """Return an argument as the tape keeps it. Containers are copied, so that later changes do not reach it."""
    kind = type(value)
    if (
        kind is fakes.FakeTensor
        or kind is allowed
        or kind in symbolic.SYMBOLIC
        or is_constant(value)
        or is_value(value)
    ):
        return value
    if kind is Scalar and value.is_volatile and not value.is_specialised and type(value.value) is int and r.can_link():
        return value_reads.unbacked_int(r, value)
    if r.vm.host.is_symbol(value):
        return r.vm.host.specialise(value)
    if kind is slice:
        return slice(*operand(r, (value.start, value.stop, value.step)))
    if kind is dict:
        return {name: operand(r, item, allowed) for name, item in r.overlay.current(value).items()}
    if r.vm.lookup(r.vm.class_of(value), "__torch_function__") is MISSING:
        if issubclass(kind, (tuple, list)):
            items = [operand(r, item, allowed) for item in paths.contents(r.overlay.current(value))]
            return items if issubclass(kind, list) else torch.Size(items) if kind is torch.Size else tuple(items)
        if issubclass(kind, (int, float, str)) or (issubclass(kind, type) and not paths.is_python_class(value)):
            return value
    if pure.is_new_array(r.vm, value):
        return value.copy()
    if kind is type(torch.FloatTensor):
        return value
    raise _Foreign(value)


def _defer(
    r: Recording, function: object, name: str, foreign: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Leave the call to a foreign argument's ``__torch_function__`` or reflected method, or trace into the function."""
    vm, cls = r.vm, r.vm.class_of(foreign)
    if cls is torch.ScriptObject and eager_ops.takes_packed_weights(function):
        return eager_ops.with_packed_weights(r, function, *operand(r, (args, kwargs), cls))
    if vm.lookup(cls, "__torch_function__") is not MISSING and not r.subclasses.disabled:
        result = vm.call(vm.call(getattr, foreign, "__torch_function__"), function, (cls,), args, kwargs)
        if result is not NotImplemented:
            return result
    elif re.fullmatch("__[a-z]+__", name) and "item" not in name and paths.builtin_base(cls).__module__ == "builtins":
        return NotImplemented  # so that the other operand is asked
    elif type(function) is types.FunctionType and callable(foreign):
        return vm.rewritten(function)(*args, **kwargs)
    read = vm.outside.read_of(foreign)
    what = f"a {cls.__name__}" if read is None else f"{vm.reads.label(read)}, a {cls.__name__},"
    r.refuse(f"passes {what} to {name or function}", PASS_TENSORS)


def _operate(r: Recording, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    callee = function
    if name in _REFUSED:
        r.refuse(*_REFUSED[name])
    if name in ("as_strided", "as_strided_") and (len(args) > 3 or "storage_offset" in kwargs):
        r.refuse("passes a storage offset to as_strided", "Slice the tensor first.")
    if name in _ATTENTION:
        settings.guard_attention(r, next(tensors_in((args, kwargs))))
    if name == _ATTENTION[0] and len(args) > 2 and all(torch.is_tensor(arg) and arg.dim() > 1 for arg in args[1:3]):
        bool(args[1].shape[-2] == args[2].shape[-2])  # a guard, which the fake kernel omits
    if name in value_reads.CONVERSIONS and _is_unknown(name, args[0]):
        with inner_values.outside_functions(r, args[0]) as tensor:
            return value_reads.convert(r, name, tensor)
    if name in ("squeeze", "squeeze_"):  # the one operator whose meaning changes if an unbacked size is 1
        for size in filter(r.symbols.is_unbacked, _squeezed(*args, **kwargs)):
            bool(size == 1)
    if name in ("where", "__getitem__", "__setitem__", "index_put", "index_put_"):
        args, kwargs = _with_bool_masks(r, int(function is not torch.where), args, kwargs)
    if name in ("__setitem__", "index_put", "index_put_") and args[2:] and torch.is_grad_enabled():
        args = args[0], _without_masks(r, *args[:3]), *args[2:]
    through_data = data_attribute.aliases_among(r, (args, kwargs))
    targets = args[:1] if _UPDATES.fullmatch(name) else kwargs.get("out")
    updates_data = r.choices.data_links and data_attribute.separate_updates(r, targets)
    if name == "__getitem__" and r.choices.index_reads and rewrites.scalar_index(args[1]) is not None and r.can_link():
        index = next(part for part in tensors_in(args[1]) if not part.dim())
        return operate(r, function, args[0], _replaced(args[1], index, value_reads.convert(r, "__index__", index)))
    if name in ("__getitem__", "__setitem__") and rewrites.has_symbolic_ints(args[1]):
        function = rewrites.index_by_symbols
    if name in ("__getitem__", "__setitem__") and rewrites.scalar_index(args[1]) is not None:
        function = rewrites.index_by_scalar
    if name.startswith("unsafe_") and function in unsafe_splits.UNSAFE:
        function = unsafe_splits.traceable(r, function, next(tensors_in((args, kwargs))))
    function = rewrites.traceable(function, name)
    entry = functools.partial(_on_device, r.settings.devices[-1], function) if r.settings.devices else function
    outs = [(out, runtime_api.version(out)) for out in tensors_in(kwargs.get("out"))]
    try:
        r.values.last_read = None
        result: Any = run(r, entry, args, kwargs)
    except (*fakes.READS_VALUE, fakes.SIZED_BY_VALUE):
        return _by_values(r, function, name, args, kwargs)
    if any(runtime_api.version(out) == before for out, before in outs):  # as matrix_rank does with a fake
        r.refuse(f"passes out= to {name}, which a trace cannot follow", "Copy the result instead.")
    if function is rewrites.index_by_scalar and result is not None:
        versions = runtime_api.version(args[0]), runtime_api.version(result)
        r.aliases.false_views.append(FalseView(args[0], result, versions, r.frames.place()))
    data_attribute.count_updates(r, through_data)
    r.shapes.place_guards(in_loop=name in _LOOPS)
    if callee in (torch.Tensor.to, torch.Tensor.cuda) and eager_ops.is_upload(r, args[0], result):
        return eager_ops.upload(r, callee, args, kwargs, result)

    if (result is None and function is not getattr) or any(True for _ in tensors_in(result)):
        wanted = {"frozen": name == "detach" or not torch.is_grad_enabled(), "recompute": r.autograd.checkpoints}
        tags = [tag for tag, applies in wanted.items() if applies and not r.autograd.in_backward]
        r.record(entry, args, kwargs, result, *tags, opens=callee)
        if updates_data or _ends_an_update(r, name, args):
            r.cut()
        return result
    is_helper = type(function) is types.FunctionType and function.__module__.endswith("functional")
    if not (FACTS.fullmatch(name) or is_helper or result is NotImplemented):
        r.refuse(f"asks a tensor for {name}, which no guard covers")
    if name in ("stride", "is_contiguous", "dim_order") and r.autograd.in_backward:
        r.record(functools.partial(_expect, symbolic.hints(result), function), args, kwargs, None)
    return result


def _ends_an_update(r: Recording, name: str, args: tuple[object, ...]) -> bool:
    """With many weights, the optimizer's work on each is a segment, so that weights of one shape share a graph."""
    is_weight = len(r.autograd.trained) > MANY_WEIGHTS and bool(args) and id(args[0]) in r.autograd.trained
    return is_weight and name != "mul_" and bool(_UPDATES.fullmatch(name)) and r.can_link()


def _on_device(device: torch.device, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with device:
        return function(*args, **kwargs)


def _expect(wanted: object, function: Callable[..., object], *args: object, **kwargs: object) -> None:
    """Check a fact about layout again during a capture, which picks the layout of gradients itself."""
    if symbolic.hints(function(*args, **kwargs)) != wanted:
        raise NotImplementedError("a custom backward depends on the layout of its gradient")


def _is_unknown(name: str, tensor: torch.Tensor) -> bool:
    """Tell whether a conversion needs the real value. Otherwise the fake tensor answers, if only by raising."""
    is_number = name != "__index__" or not (tensor.is_floating_point() or tensor.is_complex())
    return name == "tolist" or (not fakes.is_constant(tensor) and is_number and bool(tensor.numel() == 1))


def _squeezed(input: torch.Tensor, *dims: int | list[int], dim: int | list[int] | None = None) -> list[int]:
    named = [each for given in (*dims, dim) for each in (given if isinstance(given, (tuple, list)) else [given])]
    return [input.shape[each] for each in named if each is not None and input.dim()] or list(input.shape)


def _with_bool_masks(r: Recording, place: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Convert the masks of bytes in the argument at ``place``. Eager takes them, and the fake kernels do not."""
    to_bool = lambda each: operate(r, torch.Tensor.bool, each) if is_fake(each) and each.dtype is torch.uint8 else each
    named = {key: map_leaves(to_bool, kwargs[key]) for key in ("condition", "indices") if key in kwargs}
    return (*args[:place], *map_leaves(to_bool, args[place : place + 1]), *args[place + 1 :]), kwargs | named


def _without_masks(r: Recording, tensor: torch.Tensor, index: Any, value: object) -> object:
    """Replace masks by indices, since the gradient of the written value has a row for each true element."""
    parts = list(index) if type(index) in (tuple, list) else [index]
    if not (torch.is_tensor(value) and value.requires_grad and any(map(_is_mask, parts))):
        return index
    widths = [part.dim() if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    found: list[object] = []
    dim = 0
    for part, width in zip(parts, widths):
        if _is_mask(part) and tuple(part.shape) != tuple(tensor.shape[dim : dim + width]):
            r.frames.abort(IndexError("the shape of a mask does not match the tensor's"))
        found += operate(r, torch.where, part) if _is_mask(part) else [part]
        dim += tensor.dim() - sum(widths) if part is ... else width
    return tuple(found)


def _is_mask(index: object) -> bool:
    return torch.is_tensor(index) and index.dtype is torch.bool and index.dim() > 0


def _by_values(
    r: Recording, function: Callable[..., object], name: str, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Trace an operator that ``FakeTensorMode`` cannot run because it depends on the values of tensors."""
    read = r.values.last_read
    if name in ("equal", "allclose", "__contains__") and eager_ops.name_of(function):
        with inner_values.outside_functions(r, (args, kwargs)) as operands:
            return value_reads.answer(r, eager_ops.name_of(function), *operands)
    updates, given = _may_update(function, name, args, kwargs), list(tensors_in((args, kwargs)))
    if name in ("split", "split_with_sizes", "tensor_split") and given[1:]:
        read = given[1]
    if read is not None and any(read is tensor for tensor in given) and (updates or not read.is_floating_point()):
        number = value_reads.convert(r, "tolist" if read.dim() and "split" in name else "item", read)
        return operate(r, function, *_replaced(args, read, number), **_replaced(kwargs, read, number))
    if updates or (result := eager_ops.sized_by_values(r, function, args, kwargs)) is MISSING:
        r.refuse(f"calls {name or function}, whose result only its real inputs can tell", MOVE_OUT)
    return result


def _replaced(value: Any, old: torch.Tensor, new: object) -> Any:
    return map_leaves(lambda each: new if each is old else each, value)


def run(r: Recording, function: Callable[..., _T], args: tuple[object, ...], kwargs: dict[str, object]) -> _T:
    """Call a function on fake tensors, without recording it."""
    try:
        return r.run(function, args, kwargs)
    except (*fakes.READS_VALUE, fakes.SIZED_BY_VALUE):
        raise
    except Exception as error:
        if fakes.only_lacks_kernel(error) and eager_ops.name_of(function) and r.can_link():
            raise fakes.SIZED_BY_VALUE(*error.args) from None  # so that it becomes an eager operator
        rules = runtime_api.operator_rules(function) if isinstance(function, runtime_api.OPERATOR_TYPES) else None
        if isinstance(error, fakes.NO_KERNEL) or (rules and not rules[0].startswith("aten::") and not rules[1][0]):
            r.refuse(f"calls {function}, which has no fake kernel", REGISTER)
        r.frames.abort(error)  # in case forward catches it, which eager might not have had to
