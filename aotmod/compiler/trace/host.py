"""Tells the machine that runs Python about tensors: what stands in for them, and which calls are torch's."""

from __future__ import annotations

import contextvars
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from ...plan import paths
from ...plan.constants import MISSING
from ...runtime import torch_api as runtime_api
from ...runtime.call.describe import describe
from ...runtime.run import loop
from ..python import operators as python_operators
from ..python import process, protocols, pure
from ..python.host import Host
from ..python.machine import Native
from ..python.reads import Reads
from ..python.run import make_machine
from ..python.texts import Text
from ..torch_api import callees, fakes, symbolic
from . import (
    checkpoints,
    functions,
    gradients,
    inputs,
    leaves,
    operators,
    optimizers,
    recurrent,
    rolling,
    scalars,
    scan,
    series,
    settings,
    transforms,
    values,
)
from .children import Children, TraceInside
from .choices import Choices
from .recording import Recording
from .shapes import History

_VALUE_CLASSES = (torch.device, torch.dtype, torch.finfo, torch.iinfo, SDPBackend)
_LOOKS_INTO_TEXT = "looks into a text that holds a tensor's values", "Only print, log, store or return it."
_DRAWS = "random uniform randint randrange getrandbits gauss normalvariate betavariate rand randn normal beta".split()
_MARKERS = (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)


def start_recording(
    reads: Reads, history: History, choices: Choices, state: dict[str, Any], trace_inside: TraceInside
) -> Recording:
    host = _TensorHost()
    host.r = Recording(make_machine(reads, host), history, choices, state)
    host.children = Children(host.r, trace_inside)
    return host.r


class _TensorHost(Host):
    libraries = ("torch", "numpy", "typing_extensions")
    tuples = (torch.Size,)
    own_fields = callees.MODULE_FIELDS
    hooks = runtime_api.OWN_HOOK_NAMES
    r: Recording
    children: Children

    def stand_in(self, read: int) -> Any:
        r, value = self.r, self.r.m.reads.values[read]
        if type(value) is int or type(value) is float:
            return r.shapes.number(read)
        if issubclass(type(value), torch.nn.Module) and not r.choices.flat:
            self.children.note(value)
        if issubclass(type(value), runtime_api.OPERATOR_TYPES):
            r.m.reads.guard(read, "pin", describe(value))
            return value
        if not issubclass(type(value), torch.Tensor):
            return NotImplemented
        r.inputs[read] = inputs.lift(r.m, r.shapes, read, r.choices.promote and r.grad_mode)
        return r.inputs[read].fake

    def class_of(self, value: Any) -> type:
        kind = type(value)
        if kind is series.Series:
            value.give_up()
        if kind is Text:
            return str
        if kind is fakes.FakeTensor or kind is scalars.Scalar:
            return torch.Tensor if kind is fakes.FakeTensor else type(value.value)
        return symbolic.SYMBOLIC.get(kind, kind) if type(kind) is type else kind

    def claims(self, method: Any) -> bool:
        return bool(_generator_of(method))

    def take_over(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.r.choices.flat or not args or not issubclass(type(args[0]), torch.nn.Module):
            return MISSING
        return self.children.call(function, args[0], args[1:], kwargs)

    def steps(self, iterable: Any) -> Iterator[Any] | None:
        return rolling.steps(self.r, iterable)

    def before_use(self, container: Any) -> None:
        if growing := self.r.loops.lists.get(id(container)):
            growing.give_up()

    def before_read(self, read: int) -> None:
        """A guard is checked when forward runs, which is too early for state that may change before backward."""
        m = self.r.m
        if self.r.in_backward and type(m.reads.values[read]) in (bool, int, float):
            if m.course.is_users(m.course.frame()) and _is_state(m.reads, read):
                m.refuse(f"reads {m.reads.label(read)} in a custom backward", "Pass it to forward and keep it on ctx.")

    def repair(self, args: Sequence[Any]) -> str:
        return operators.REGISTER if any(map(self.is_proxy, args)) else ""

    def is_instance(self, value: Any, cls: Any) -> bool | None:
        if not self.is_proxy(value):
            return None
        if cls is fakes.FakeTensor:  # libraries ask this before they branch on a tensor's values
            return True
        if type(cls) is type(torch.FloatTensor):
            return isinstance(value, cls)
        read = self.r.m.outside.read_of(value)
        own = self.attributes(value) if read is None else vars(self.r.m.reads.values[read])
        # Their metaclasses look for a mark on the tensor. Where there is none, a guard for each would only cost time.
        if any(cls is marker for marker in _MARKERS) and not own:
            return type.__subclasscheck__(cls, self.r.m.class_of(value))
        return None

    def makes_attributes(self, obj: Any) -> bool:
        return type(obj) in callees.LAZY_NAMESPACES

    def is_symbol(self, value: Any) -> bool:
        return type(value) in (torch.SymInt, torch.SymFloat, torch.SymBool, scalars.Scalar, Text)

    def hint(self, number: Any) -> Any:
        return self.fix(number) if type(number) is Text else scalars.value_of(number)

    def example(self, stand_in: Any) -> Any:
        if not self.is_proxy(stand_in):
            return scalars.value_of(stand_in)
        return torch.zeros((), dtype=stand_in.dtype, device="cpu").expand(symbolic.hints(tuple(stand_in.shape)))

    def snapshot(self, proxy: Any) -> tuple[Any, Any]:
        r = self.r
        if r.tapes[1:]:
            r.refuse("makes a text of a tensor inside a custom Function or the step of a scan")
        copy = operators.operate(r, torch.clone, operators.operate(r, torch.detach, proxy))
        return copy, operators.label_of(r, proxy)

    def recompute(self, read: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Unless it has an effect, or makes a tensor: then it matters that it runs only once."""
        r, m = self.r, self.r.m
        if id(m.reads.values[read]) in r.choices.remembered:
            return MISSING
        marks = lambda: (m.overlay.writes, len(r.tapes[-1].entries), len(r.pieces.list))
        before, r.recomputing = marks(), [*r.recomputing, id(m.reads.values[read])]
        result = m.call(m.outside.step(read, "getattr", "__wrapped__"), *args, **kwargs)
        if marks() != before:
            r.choices.remembered.update(r.recomputing)
            r.restart()
        r.recomputing.pop()
        return result

    def fix(self, number: Any) -> Any:
        if type(number) is Text:
            return number.made(lambda leaf: self.r.refuse(*_LOOKS_INTO_TEXT) if self.is_proxy(leaf) else self.fix(leaf))
        if self.is_symbol(number):
            return self.r.shapes.fix(number)
        if not issubclass(type(number), tuple):
            return number
        items = list(map(self.fix, tuple.__iter__(number)))
        is_same = all(new is old for new, old in zip(items, tuple.__iter__(number)))
        return number if is_same else paths.builtin_base(type(number)).__new__(type(number), items)

    def source(self, number: Any) -> int | None:
        return self.r.shapes.read_of(number)

    def note_key(self, key: int) -> None:
        self.r.shapes.note_slot(key)

    def is_proxy(self, value: Any) -> bool:
        return type(value) is fakes.FakeTensor

    def attributes(self, proxy: Any) -> dict[str, Any]:
        return self.r.attributes.setdefault(id(proxy), (proxy, {}))[1]

    def field(self, proxy: Any, name: str, *value: Any) -> Any:
        return leaves.field(self.r, proxy, name, *value)

    def _or_as_usual(self, model: Any, usual: Any, m: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = model(self.r, *args, **kwargs)
        return usual(m, *args, **kwargs) if result is MISSING else result

    def model(self, callee: Any) -> Callable[..., Any] | None:
        if lazily := series.MODELS.get(id(callee)):
            return functools.partial(self._or_as_usual, lazily, self.r.m.own_model(callee))
        if model := _MODELS.get(id(callee)) or _find(callee):
            return lambda m, /, *args, **kwargs: model(self.r, *args, **kwargs)
        return None


def _is_state(reads: Reads, read: int) -> bool:
    """As against a global, a default, an element of a tuple, or a setting."""
    holder = reads.list[read].parent
    is_global = reads.list[holder].arg in ("__globals__", "__kwdefaults__") or (
        paths.is_attribute(reads.list, read)
        and issubclass(type(reads.values[reads.list[holder].parent]), types.ModuleType)
    )
    return not (is_global or issubclass(type(reads.values[holder]), tuple) or reads.list[read].step.startswith("call"))


def _bound(model: Callable[..., Any], callee: Any) -> Callable[..., Any]:
    return lambda r, /, *args, **kwargs: model(r, callee, *args, **kwargs)


def _find(callee: Any) -> Callable[..., Any] | None:
    owner = getattr(callee, "__objclass__", None) if type(callee) in pure.NATIVE_METHODS else None
    if callees.is_operator(callee):
        is_registered = issubclass(type(callee), runtime_api.OPERATOR_TYPES)
        return _bound(functions.call_operator if is_registered else series.operate, callee)
    if type(callee) is types.FunctionType and id(callee.__code__) in callees.TRANSFORMED:
        return _bound(transforms.call, callee)
    if generator := _generator_of(callee):
        return lambda r, /, *args, **kwargs: values.draw(r, generator, callee.__name__, args, kwargs)
    if id(callee) in callees.SETTERS:
        return _bound(settings.change, callee)
    if any(callee is getter for getter in callees.IN_STATE) or callees.is_getter(callee):
        return _bound(settings.ask, callee)
    if callees.is_function_apply(callee):
        return functions.apply
    if owner is torch.Size:
        return _bound(_size_method, callee)
    if any(callee is cls or owner is cls for cls in _VALUE_CLASSES) and callee.__name__ != "__getattribute__":
        return lambda r, /, *args, **kwargs: pure.call(callee, r.m, *args, **kwargs)
    return _bound(_inline, callee) if callees.only_wraps(callee) else None


def _generator_of(callee: Any) -> str:
    """Whether it is a function of ``random`` or of ``numpy.random`` that draws one number, and of which."""
    name = (
        getattr(callee, "__name__", None) if type(callee).__name__.endswith(("function_or_method", "method")) else None
    )
    if name in _DRAWS and callee is getattr(random, name, None):
        return "random"
    return "numpy" if name in _DRAWS and callee is getattr(sys.modules.get("numpy.random"), name, None) else ""


def _round(r: Recording, number: Any, ndigits: Any = None) -> Any:
    digits = () if ndigits is None else (ndigits,)
    if type(number) is not scalars.Scalar:
        return python_operators.models.find(round)(r.m, number, *digits)  # type: ignore[misc]
    return r.shapes.scalars.compute(round, "round({}, {})" if digits else "round({})", number, *digits)


def _inline(r: Recording, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled function becomes part of this graph."""
    return r.m.call(r.m.call(getattr, compiled, "__wrapped__"), *args, **kwargs)


def _size_method(r: Recording, method: Any, size: Any, /, *args: Any) -> Any:
    if method.__name__ in ("__getitem__", "__mul__", "__rmul__"):
        return method(size, protocols.fixed_index(r.m, *args))
    if method.__name__ == "numel":
        return r.m.call(functools.reduce, operator.mul, size, 1)
    if method.__name__ in ("__add__", "__radd__"):
        return method(size, *args) if issubclass(type(args[0]), tuple) else NotImplemented
    return pure.call(method, r.m, size, *args)


def _make_size(r: Recording, sizes: Any = ()) -> torch.Size:
    return torch.Size([protocols.index(r.m, size) for size in protocols.iterate(r.m, sizes)])


def _variable(r: Recording, data: Any, requires_grad: Any = False) -> Any:
    return leaves.require(r, operators.operate(r, torch.Tensor.detach, data), requires_grad)


def _has_torch_function(r: Recording, *args: Any) -> bool:
    """torch's own layers ask before they take a fused path that has no backward and no fake kernel."""
    m, frame = r.m, r.m.course.frame()
    if frame and str(frame.f_globals["__name__"]).startswith("torch.nn.modules."):
        return True
    values = [item for arg in args for item in (protocols.iterate(m, arg) if type(arg) in (tuple, list) else [arg])]
    return any(not m.host.is_proxy(v) and m.lookup(m.class_of(v), "__torch_function__") is not MISSING for v in values)


def _context_value(r: Recording, variable: Any, /, *default: Any) -> Any:
    if variable is loop.tracer:
        return Native(functools.partial(scan.record, r))
    return process.get_variable(r.m, variable, *default)


def _math(function: Any, r: Recording, /, *args: Any) -> Any:
    if {scalars.Scalar, torch.SymFloat}.isdisjoint(map(type, args)) or not all(
        r.m.class_of(arg) in (int, float) for arg in args
    ):
        return pure.call(function, r.m, *args)
    return r.shapes.scalars.compute(function, f"math.{function.__name__}({', '.join(['{}'] * len(args))})", *args)


def _call_module(r: Recording, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Past any compiled form of its call, which does the same."""
    return r.m.call(r.m.call(getattr, module, runtime_api.PLAIN_CALL), *args, **kwargs)


def _backward_hook(r: Recording, *_: Any) -> None:
    r.refuse("calls a module that has a backward hook", "Put the hook on the compiled layer itself.")


_MODELS: dict[int, Callable[..., Any]] = {
    **{id(function): lambda r, *args: 0 for function in callees.NO_EFFECT},
    **{id(function): _has_torch_function for function in callees.HAS_TORCH_FUNCTION},
    **{id(function): functools.partial(_math, function) for function in scalars.FUNCTIONS},
    **optimizers.MODELS,
    **recurrent.MODELS,
    id(torch.Tensor.backward): gradients.tensor_backward,
    id(torch.autograd.backward): gradients.backward,
    id(torch.autograd.grad): gradients.grad,
    id(torch.Tensor.requires_grad_): leaves.require,
    id(torch.func.jvp): transforms.jvp,
    id(torch.func.vjp): transforms.vjp,
    id(torch.nn.Module.__call__): _call_module,
    id(torch.Size): _make_size,
    id(round): _round,
    id(torch.device.__enter__): lambda r, device: r.devices.append(device) or device,
    id(torch.device.__exit__): lambda r, *_: r.devices.pop() and None,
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
