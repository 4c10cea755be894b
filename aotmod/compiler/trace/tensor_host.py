"""Tells the interpreter about tensors: which fake tensors and symbols replace real values, and how to use them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...plan import paths
from ...plan.constants import MISSING, is_constant
from ...runtime import torch_api as runtime_api
from ...runtime.call.describe import describe
from ..python.host import Host
from ..python.interpreter import Handler
from ..python.reads import Reads
from ..python.run import make_interpreter
from ..python.texts import GIVEN, Text
from ..torch_api import callees, fakes, symbolic
from ..torch_api.fakes import is_fake
from . import handlers, subclasses
from .autograd import leaves
from .foreign import arrays, draws
from .foreign.calls import Foreign
from .loops import for_loops, lazy_sequences, while_loops
from .loops.iterations import restart_peeled
from .ops import operators
from .regional import RegionalTracer, TraceChild
from .state import inputs, scalars
from .state.choices import Choices
from .state.recording import Recording
from .state.shapes import History

_LOOKS_INTO_TEXT = "looks into a text that holds a tensor's values", "Only print, log, store or return it."
_CHANGEABLE = (bool, int, float, str, type(None), torch.Tensor, torch.nn.Parameter)
_MARKERS = (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)


class TensorHost(Host):
    libraries = ("torch", "numpy", "typing_extensions")
    tuples = (torch.Size,)
    own_fields = callees.MODULE_FIELDS
    hooks = runtime_api.OWN_HOOK_NAMES

    def __init__(
        self, reads: Reads, history: History, choices: Choices, state: dict[str, object], trace_child: TraceChild
    ) -> None:
        self.r = Recording(make_interpreter(reads, self), history, choices, state, subclasses.operate)
        self.children = RegionalTracer(self.r, trace_child)

    def wrap(self, read: int) -> object:
        r, value = self.r, self.r.vm.reads.values[read]
        if type(value) is int or type(value) is float:
            return r.shapes.number(read)
        if type(value) is Foreign:  # its parent's, whose outline the plan of a repeated child could not guard
            r.refuse("is given what NumPy has computed")
        if type(value).__module__ == "numpy" and is_constant(value):
            return arrays.number(r, read)
        if type(value) is str and r.choices.given_texts and r.vm.reads.is_given(read):
            r.vm.reads.guard(read, "kind", "str")
            r.overlay.has_texts = True
            return Text(self, GIVEN, read)
        if issubclass(type(value), torch.nn.Module) and not r.choices.flat:
            self.children.note(value)
        if issubclass(type(value), runtime_api.OPERATOR_TYPES):
            r.vm.reads.guard(read, "pin", describe(value))
            return value
        if not issubclass(type(value), torch.Tensor):
            return NotImplemented
        if runtime_api.is_wrapper(value):
            return subclasses.lift(r, read)
        r.inputs[read] = inputs.lift(r.vm, r.shapes, read, r.choices.promote and r.grad_mode)
        return r.inputs[read].fake

    def class_of(self, value: Any) -> type:
        kind = type(value)
        if kind is lazy_sequences.LazySequence:
            value.give_up()
        if kind is Text or kind is Foreign:
            return str if kind is Text else type(value.slot.value)
        if wrapper := self.r.subclasses.wrappers.get(id(value)):
            return wrapper.cls
        if kind is fakes.FakeTensor or kind is scalars.Scalar:
            return torch.Tensor if kind is fakes.FakeTensor else type(value.value)
        return symbolic.SYMBOLIC.get(kind, kind) if type(kind) is type else kind

    def claims(self, method: object) -> bool:
        return bool(draws.global_generator(method))

    def take_over(self, function: object, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        if self.r.choices.flat or not args or not issubclass(type(args[0]), torch.nn.Module):
            return MISSING
        return self.children.call(function, args[0], args[1:], kwargs)

    def iterations(self, iterable: object, can_break: bool) -> Iterator[object] | None:
        return while_loops.iterations(self.r, iterable, can_break)

    def comprehension(self, iterable: object) -> Iterator[object] | None:
        return for_loops.roll(self.r, iterable, collects=True)

    def collect(self, items: list[Any], item: object) -> None:
        lazy_sequences.collect(self.r, items, item)

    def begin_round(self, is_while: bool) -> None:
        while_loops.begin_round(self.r, is_while)

    def before_use(self, container: object) -> None:
        if stacked_list := self.r.loops.lists.get(id(container)):
            stacked_list.give_up()

    def before_read(self, read: int) -> None:
        """Refuse state that a custom backward reads: it may change after forward, where its guard is checked."""
        vm = self.r.vm
        if self.r.autograd.is_early and type(vm.reads.values[read]) in _CHANGEABLE:
            if (
                vm.frames.is_users(vm.frames.frame())
                and _is_state(vm.reads, read)
                and not subclasses.holds(self.r, read)
            ):
                cause = f"reads {vm.reads.label(read)} in a custom backward"
                vm.refuse(cause, "Pass it to forward and keep it on ctx.")

    def repair(self, args: Sequence[object]) -> str:
        return operators.REGISTER if any(map(self.is_proxy, args)) else ""

    def is_instance(self, value: object, cls: type) -> bool | None:
        if not self.is_proxy(value):
            return None
        if cls is fakes.FakeTensor:  # libraries ask this before they branch on a tensor's values
            return True
        if type(cls) is type(torch.FloatTensor):
            return isinstance(value, cls)
        read = self.r.read_of(value)
        own = self.attributes(value) if read is None else vars(self.r.vm.reads.values[read])
        # Their metaclasses look for a mark on the tensor. Where there is none, a guard for each would only cost time.
        if any(cls is marker for marker in _MARKERS) and not own:
            return type.__subclasscheck__(cls, self.r.vm.class_of(value))
        return None

    def makes_attributes(self, obj: object) -> bool:
        return type(obj) in callees.LAZY_NAMESPACES

    def is_symbol(self, value: object) -> bool:
        return type(value) in (torch.SymInt, torch.SymFloat, torch.SymBool, scalars.Scalar, Text)

    def hint(self, number: object) -> object:
        if type(number) is Text and number.maker == GIVEN:
            return self.r.vm.reads.values[number.args[0]]
        return self.specialise(number) if type(number) is Text else scalars.value_of(number)

    def before_telling_apart(self, left: object, right: object) -> None:
        r = self.r
        for each in left, right:
            if type(each) is Foreign and r.vm.class_of(left) is r.vm.class_of(right):
                r.refuse("asks whether a foreign call has returned a new object", "Copy it in either case.")
            if id(each) in r.loops.rows and self.is_proxy(left) and self.is_proxy(right):
                restart_peeled(r, r.loops.rows[id(each)][1])

    def printable(self, value: object) -> object:
        return value.slot if type(value) is Foreign else value

    def example(self, wrapped: Any) -> object:
        if not self.is_proxy(wrapped):
            return self.hint(wrapped)
        return torch.zeros((), dtype=wrapped.dtype, device="cpu").expand(symbolic.hints(tuple(wrapped.shape)))

    def snapshot(self, proxy: Any) -> tuple[torch.Tensor, object]:
        r = self.r
        if r.is_nested:
            r.refuse("makes a text of a tensor inside a custom Function, a transform or the step of a scan")
        copy = r.operate(torch.clone, r.operate(torch.detach, proxy))
        return copy, operators.label_of(r, proxy)

    def recompute(self, read: int, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Trace a memoised function past its cache, unless it has an effect or makes a tensor, and so must run once."""
        r, vm = self.r, self.r.vm
        if id(vm.reads.values[read]) in r.choices.remembered:
            return MISSING
        marks = lambda: (vm.overlay.writes, len(r.tapes[-1].entries), len(r.segments.list))
        before, r.recomputing = marks(), [*r.recomputing, id(vm.reads.values[read])]
        result = vm.call(vm.outside.access(read, "getattr", "__wrapped__"), *args, **kwargs)
        if marks() != before:
            r.choices.remembered.update(r.recomputing)
            r.restart()
        r.recomputing.pop()
        return result

    def specialise(self, number: Any) -> Any:
        if type(number) is Text and number.maker == GIVEN:
            self.r.vm.reads.guard(number.args[0], "const", text := self.hint(number))
            return text
        if type(number) is Text:
            is_known = lambda leaf: not self.is_proxy(leaf) and is_constant(self.hint(leaf))
            return number.made(
                lambda leaf: self.specialise(leaf) if is_known(leaf) else self.r.refuse(*_LOOKS_INTO_TEXT)
            )
        if self.is_symbol(number):
            return self.r.shapes.specialise(number)
        if not issubclass(type(number), tuple):
            return number
        items = list(map(self.specialise, tuple.__iter__(number)))
        is_same = all(new is old for new, old in zip(items, tuple.__iter__(number)))
        return number if is_same else paths.builtin_base(type(number)).__new__(type(number), items)

    def source(self, number: object) -> int | None:
        return self.r.shapes.read_of(number)

    def note_key(self, key: int) -> None:
        self.r.shapes.note_index(key)

    def is_proxy(self, value: object) -> bool:
        return is_fake(value)

    def attributes(self, proxy: Any) -> dict[str, object]:
        return self.r.attributes.setdefault(id(proxy), (proxy, {}))[1]

    def field(self, proxy: Any, name: str, *value: object) -> object:
        return (subclasses if id(proxy) in self.r.subclasses.wrappers else leaves).field(self.r, proxy, name, *value)

    def handler(self, callee: object) -> Handler | None:
        return while_loops.handler(self.r, callee) or handlers.find(self.r, callee)


def _is_state(reads: Reads, read: int) -> bool:
    """Tell whether a read is of state, and not of a default, a tuple's item, a setting or math's or torch's own."""
    entry, holder = reads.list[read], reads.list[reads.list[read].parent]
    module = reads.values[holder.parent] if paths.is_attribute(reads.list, read) else None
    is_special = holder.arg == "__kwdefaults__" or str(entry.arg).startswith("__")
    is_constant = module is math or module is torch or issubclass(type(reads.values[entry.parent]), tuple)
    return not (is_special or is_constant or entry.accessor.startswith("call"))
