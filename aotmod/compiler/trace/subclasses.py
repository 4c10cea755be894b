"""Traces tensor subclasses that wrap other tensors, by interpreting their ``__torch_function__`` and dispatch.

A wrapper's fake tensor only gives its layout, and goes on no tape. Its inner tensors are attributes like any others, so
graphs and kernels stay plain, and whatever the subclass's code reads gets a guard.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from ...plan.constants import MISSING
from ...plan.paths import ROOTS, slot_names
from ...runtime import torch_api as runtime_api
from ...runtime.call import wrapper_versions
from ..python import protocols
from ..python.frames import Unsupported
from ..torch_api import callees, fakes, fx, schemas
from ..torch_api.fakes import is_fake
from .autograd import custom_functions, leaves
from .ops import operators
from .state import inputs, settings
from .state.features import Blame, Wrapper
from .state.recording import Recording
from .state.tape import Tensors, map_leaves, tensors_in

_FREEZE = "Freeze it with requires_grad_(False), or call the module under torch.no_grad()."


def lift(r: Recording, read: int) -> torch.Tensor:
    """Guard the class and the layout of a wrapper from outside, and return its fake tensor."""
    real = r.vm.reads.values[read]
    r.vm.outside.guard_class(read)
    with fakes.without_function_modes():
        entry = inputs.Input(real, *r.shapes.layout(read), real.requires_grad, False)
        entry.fake = entry.new_fake(r.shapes)
    r.subclasses.inputs[read], r.subclasses.wrappers[id(entry.fake)] = entry, Wrapper(entry.fake, type(real), 0, {})
    if entry.requires_grad and r.grad_mode:
        r.refuse(f"uses {_named(r, entry.fake, read)}, which requires grad", _FREEZE)
    return entry.fake


def holds(r: Recording, read: int) -> bool:
    """Tell whether a read is of a part of a wrapper. A backward may use those, as it uses a saved tensor's values."""
    while read >= len(ROOTS) and read not in r.subclasses.inputs:
        read = r.vm.reads.list[read].parent
    return read in r.subclasses.inputs


def make(r: Recording, cls: type, /, size: Any, strides: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Trace ``Tensor._make_wrapper_subclass``."""
    names = "storage_offset", "memory_format", "dtype", "layout", "device", "pin_memory", "requires_grad"
    size, strides, options = operators.operand(r, (size, strides, dict(zip(names, args, strict=False)) | kwargs))
    offset, order = options.pop("storage_offset", None), options.pop("memory_format", None)
    if options.get("requires_grad"):
        r.refuse(f"makes a {cls.__name__} that requires grad", _FREEZE)
    if options.pop("layout", None) not in (None, torch.strided) or args[len(names) :]:
        r.refuse(f"makes a {cls.__name__} that is not dense")
    plain = {name: options.pop(name, None) for name in ("dtype", "device")}
    if unknown := [name for name, value in options.items() if value]:
        r.refuse(f"makes a {cls.__name__} with {unknown[0]}")
    fake = r.run(torch.empty, (size,), plain | {"memory_format": order})
    if strides is not None:
        fake = r.symbols.tensor(size, strides, fake.dtype, fake.device)
    r.subclasses.wrappers[id(fake)] = Wrapper(fake, cls, offset or 0, {})
    return fake


def operate(r: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Trace any operator, by the code of the wrappers among its arguments if there are any."""
    name = getattr(function, "__name__", "")
    if name == "__hash__" or not (found := _wrappers_in(r, args, kwargs)):
        return operators.operate(r, function, *args, **kwargs)
    if name == "__iter__":
        return iter(operate(r, torch.Tensor.unbind, *args))
    with _blaming(r, found[0]):
        if not _has_function(r, found):
            return _natively(r, function, name, args, kwargs)
        if type(function) is types.FunctionType:  # it arranges its arguments for `handle_torch_function`
            return r.vm.rewritten(function)(*args, **kwargs)
        return _ask(r, "__torch_function__", function, found, args, kwargs)


def field(r: Recording, wrapper: torch.Tensor, name: str, *value: object) -> object:
    """Get a native attribute of a wrapper, or set a slot if a value is given."""
    made, read = r.subclasses.wrappers[id(wrapper)], r.read_of(wrapper)
    if name in slot_names(made.cls):
        if value and read is None:
            made.slots[name] = value[0]
        elif value and read is not None:
            r.overlay.store_slot(read, name, *value)
        if (found := made.slots.get(name, MISSING) if read is None else r.overlay.slot(read, name)) is MISSING:
            raise AttributeError(f"{made.cls.__name__!r} object has no attribute {name!r}")
        return found
    with _blaming(r, wrapper):
        if value:
            r.refuse(f"assigns to its .{name}")
        if name == "grad":
            return leaves.gradient(r, wrapper)
        if _has_function(r, [wrapper]):
            getter = r.vm.call(getattr, r.vm.lookup(torch.Tensor, name), "__get__")
            return _ask(r, "__torch_function__", getter, [wrapper], (wrapper,), {})
        r.asked_requires_grad |= name == "requires_grad"
        result = _natively(r, getattr, name, (wrapper, name), {})
        if name == "data":  # which has a version counter of its own
            r.subclasses.bases.pop(id(result), None)
        return result


def _wrappers_in(r: Recording, *values: Any) -> Tensors:
    found: Tensors = []
    for value in values if r.subclasses.wrappers else ():
        if id(value) in r.subclasses.wrappers:
            found.append(value)
        elif type(value) in (tuple, list, dict):
            items = r.overlay.current(value)
            found += _wrappers_in(r, *(items.values() if type(value) is dict else items))
    return found


def _named(r: Recording, wrapper: torch.Tensor, read: int | None) -> str:
    name = r.subclasses.wrappers[id(wrapper)].cls.__name__
    kind = f"{'an' if name[0] in 'AEIO' else 'a'} {name}"
    return kind if read is None else f"{r.vm.reads.label(read)}, {kind}"


@contextlib.contextmanager
def _blaming(r: Recording, wrapper: torch.Tensor) -> Iterator[None]:
    """Blame a failure on the wrapper and on the line that uses it, since a user cannot change its class's code."""
    try:
        yield
    except (Unsupported, Exception) as failure:
        repair = inputs.repair_for(r.subclasses.wrappers[id(wrapper)].cls)
        r.subclasses.blame = Blame(failure, _named(r, wrapper, r.read_of(wrapper)), repair, r.frames.place())
        raise


def _has_function(r: Recording, wrappers: Tensors) -> bool:
    return any(has_torch_function(r, wrapper) for wrapper in wrappers)


def has_torch_function(r: Recording, value: object) -> bool:
    if r.subclasses.disabled or (is_fake(value) and id(value) not in r.subclasses.wrappers):
        return False
    method = r.vm.lookup(r.vm.class_of(value), "__torch_function__")
    return method is not MISSING and method is not callees.NO_TORCH_FUNCTION


def _ask(r: Recording, protocol: str, function: object, wrappers: Tensors, args: Any, kwargs: Any) -> Any:
    """Offer a call to one wrapper of each class, subclasses first, until one takes it."""
    vm, asked = r.vm, list[torch.Tensor]()
    for wrapper in wrappers:
        cls, known = vm.class_of(wrapper), list(map(vm.class_of, asked))
        if cls not in known and (protocol == "__torch_dispatch__" or has_torch_function(r, wrapper)):
            asked.insert(next((i for i, base in enumerate(known) if base in cls.__mro__), len(known)), wrapper)
    classes = tuple(map(vm.class_of, asked))
    rest = (kwargs,) if kwargs or protocol == "__torch_dispatch__" else ()
    for wrapper in asked:
        result = vm.call(vm.call(getattr, wrapper, protocol), function, classes, args, *rest)
        if result is not NotImplemented:
            return result
    r.frames.abort(TypeError(f"no {protocol} takes this call"))


def _natively(r: Recording, function: object, name: str, args: Any, kwargs: Any) -> object:
    """Let torch break a call into the operators that reach ``__torch_dispatch__``, and trace each of those."""
    dispatcher = _Dispatcher(r)
    args, kwargs = dispatcher.copy(operators.operand(r, (args, kwargs)))
    result = dispatcher.run(function, args, kwargs, torch.is_grad_enabled())
    is_fact = operators.FACTS.fullmatch(name) or result is NotImplemented
    if not (dispatcher.count or is_fact or torch.is_tensor(result)):
        r.refuse(f"asks it for {name}, which no guard covers")
    return dispatcher.original(result)


class _Dispatcher(runtime_api.QuietMode):
    """Runs a native function on copies of fake tensors, and traces the operators that it calls on the originals."""

    def __init__(self, r: Recording) -> None:
        super().__init__()
        self.r, self.count = r, 0
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by a copy's id: it, and its original

    def copy(self, values: object, is_result: bool = False) -> Any:
        copies = {}
        for key, fake in {id(fake): fake for fake in tensors_in(values)}.items():
            copy = self.r.symbols.tensor(fake.shape, fake.stride(), fake.dtype, fake.device)
            if fake.requires_grad and not is_result:
                with self.r.symbols.faking():
                    copy = inputs.with_history(copy.requires_grad_())  # so that it may be updated in place
            copies[key], self._originals[id(copy)] = copy, (copy, fake)
        return map_leaves(lambda each: copies.get(id(each), each), values)

    def original(self, values: Any) -> Any:
        if isinstance(values, tuple) and type(values) not in (tuple, torch.Size):
            return type(values)(self.original(list(values)))
        return map_leaves(lambda each: self._originals.get(id(each), (each, each))[1], values)

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], grad: bool, pack: Any = None) -> Any:
        """Call the function as eager would. Autocast acts on it, and so must not act again on its operators."""
        r, casting = self.r, [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        with contextlib.ExitStack() as stack:
            for device in casting:
                stack.enter_context(_changed(r, torch.set_autocast_enabled, device))
            self._resume = fakes.present_dispatch_state()
            stack.enter_context(self._resume())
            stack.enter_context(torch.inference_mode(r.settings.in_inference))
            for device in casting:
                torch.set_autocast_enabled(device, True)
            hooks = torch.autograd.graph.saved_tensors_hooks(pack or (lambda t: t), lambda t: t)
            with torch.set_grad_enabled(grad), hooks if pack else fakes.without_saving_hooks():
                with fakes.without_autocast_cache(), r.symbols.faking(), self:
                    return function(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if op is fakes.DEVICE:
            return fakes.device_of(args[0])
        self.count += 1
        with fakes.without_modes(), self._resume():
            result = _operator(self.r, op, *self.original((args, kwargs or {})))
            return self.copy(operators.operand(self.r, result), is_result=True)


@contextlib.contextmanager
def _changed(r: Recording, setter: Callable[..., object], *key: object) -> Iterator[None]:
    """Turn off a setting that is on, for a block of the tape."""
    settings.change(r, setter, *key, False)
    try:
        yield
    finally:
        settings.change(r, setter, *key, True)


def _operator(r: Recording, op: fx.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Trace an operator as it passes autograd, and then reaches a wrapper's ``__torch_dispatch__``."""
    r.settings.tells_inference = True  # there torch does not decompose operators first
    named = functools.reduce(functools.partial(r.vm.call, getattr), ("ops", *str(op).split(".")), torch)
    if not (wrappers := _wrappers_in(r, args, kwargs)):
        return r.vm.call(named, *args, **kwargs)
    if any(callees.dispatches_natively(r.vm.class_of(wrapper)) for wrapper in wrappers):
        r.refuse("runs in C++")
    if torch.Tag.inplace_view in op.tags:
        r.refuse("changes its shape in place")
    if fx.updated_arguments(op):
        _update(r, _wrappers_in(r, args[:1], kwargs.get("out")))

    def dispatch() -> object:
        result = _ask(r, "__torch_dispatch__", named, wrappers, args, kwargs)
        for base in r.subclasses.bases_among(args[:1]).values() if op.is_view else ():
            r.subclasses.bases.update((id(view), base) for view in _wrappers_in(r, result))
        return result

    if not torch.is_grad_enabled():
        return dispatch()
    if not any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
        with _changed(r, callees.set_grad_enabled):
            return dispatch()
    if fx.updated_arguments(op) or any(wrapper.requires_grad for wrapper in wrappers):
        r.refuse(f"is given to {op} with a gradient")
    return _differentiated(r, op, args, kwargs)


def _update(r: Recording, wrappers: Tensors) -> None:
    if wrappers and r.subclasses.saved:
        r.refuse("updates it while a backward may read it")  # eager would tell by its version
    r.subclasses.updated |= r.subclasses.bases_among(wrappers)


def _differentiated(r: Recording, op: fx.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Trace an operator whose gradient is torch's own formula, which in its turn dispatches to the wrapper."""
    dispatcher, results = _Dispatcher(r), []
    copies = dispatcher.copy((args, kwargs))
    sources = list({id(copy): copy for copy in tensors_in(copies) if copy.requires_grad}.values())

    def forward(context: FunctionCtx) -> Tensors:
        saved: Tensors = []

        def pack(copy: torch.Tensor) -> torch.Tensor:
            saved.append(copy)
            return copy

        results.append(dispatcher.run(op, copies[0], copies[1], True, pack))
        outputs = list(tensors_in(results))
        r.subclasses.saved |= r.subclasses.bases_among(dispatcher.original(saved))
        context.save_for_backward(*(t for t in dispatcher.original(saved) if id(t) not in r.subclasses.wrappers))
        context.mark_non_differentiable(*dispatcher.original([copy for copy in outputs if not copy.requires_grad]))
        return dispatcher.original(outputs)

    def backward(context: FunctionCtx, gradients: Sequence[torch.Tensor | None]) -> list[object]:
        pairs = [pair for pair in zip(tensors_in(results), dispatcher.copy(list(gradients))) if pair[0].requires_grad]
        given = [output for output, _ in pairs], sources, [gradient for _, gradient in pairs]
        found = dispatcher.run(torch.autograd.grad, given, {"retain_graph": True, "allow_unused": True}, False)
        return list(dispatcher.original(found))

    call = custom_functions.CustomCall(r, forward, backward)
    outputs = iter(call.record(dispatcher.original(sources), (True,) * len(sources)))
    return map_leaves(lambda each: next(outputs) if is_fake(each) else each, results[0])


def _with_aliasing(r: Recording, op: Any, args: Any, kwargs: Any, result: object) -> object:
    """Trace ``return_and_correct_aliasing``. Wrappers have no memory to share, so only updates matter."""
    given = fx.arguments_by_name(op, r.overlay.current(args), r.overlay.current(kwargs))
    updated = [given[name] for name in schemas.returned_arguments(op) if name in fx.updated_arguments(op)]
    return (tuple(updated) if updated[1:] else updated[0]) if updated else result


def _storage_offset(r: Recording, tensor: torch.Tensor) -> object:
    """Tell the offset to a subclass's constructor, which hands it on. Each input's fake tensor has none of its own."""
    frame, wrapper = r.frames.frame(), r.subclasses.wrappers.get(id(tensor))
    if not frame or frame.f_code.co_name != "__new__":
        return operate(r, torch.Tensor.storage_offset, tensor)
    offset = wrapper.offset if wrapper else tensor.storage_offset()
    for read, entry in (r.inputs | r.subclasses.inputs).items():
        if type(read) is int and runtime_api.storage_id(entry.fake) == runtime_api.storage_id(tensor):
            start = r.vm.ask_again(r.vm.reads.take(read, "getattr", "storage_offset"), (), {})
            return offset + start * entry.fake.element_size() // tensor.element_size()
    return offset


def _disable(r: Recording, step: int) -> None:
    r.subclasses.disabled += step


def _make_block(cls: type, r: Recording) -> object:
    if cls is callees.NO_FUNCTIONS and (r.settings.devices or r.settings.at_start["default device"]):
        r.refuse("turns off the mode that sets the default device")
    return cls()


def _without_function(r: Recording, function: object, _: object, args: Any = (), kwargs: Any = None) -> object:
    _disable(r, 1)
    try:
        return r.vm.call(function, *protocols.iterate(r.vm, args), **r.overlay.current(kwargs or {}))
    finally:
        _disable(r, -1)


HANDLERS: dict[int, Callable[..., object]] = {
    id(runtime_api.make_wrapper): make,
    id(torch.Tensor.storage_offset): _storage_offset,
    id(wrapper_versions.bump): _update,
    id(wrapper_versions.watch): lambda r, _, wrappers: r.subclasses.saved.update(r.subclasses.bases_among(wrappers)),
    id(callees.CORRECT_ALIASING): _with_aliasing,
    id(callees.NO_TORCH_FUNCTION): _without_function,
}
for _block in (callees.NO_SUBCLASS_FUNCTIONS, callees.NO_FUNCTIONS):
    HANDLERS[id(_block)] = functools.partial(_make_block, _block)
    HANDLERS[id(_block.__enter__)] = lambda r, block: _disable(r, 1)
    HANDLERS[id(_block.__exit__)] = lambda r, *_: _disable(r, -1)
