"""Gives each tensor that ``forward`` reaches a fake, and watches what is done with tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from ...plan.constants import MISSING
from ...plan.errors import SCAN_REPAIR
from ...plan.paths import ARGS, raw_state
from ...runtime import torch_api as runtime_api
from ..torch_api import fakes as fakes_api
from ..torch_api import fx
from ..torch_api import symbolic as symbolic_api
from . import rewrites, trust
from .containers import StandIn
from .failure import MOVE_OUT, NO_BRANCHES, PASS_TENSORS, REGISTER, Restart

if TYPE_CHECKING:
    from .observer import Observer

MAX_OPERATIONS = 2000

_REFUSED = {
    **dict.fromkeys(
        ("data_ptr", "untyped_storage", "storage", "storage_offset", "numpy", "__array__", "__dlpack__", "set_"),
        ("reads a tensor's memory, as an extension function does", REGISTER),
    ),
    **dict.fromkeys(("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"), ("reads a tensor's values", MOVE_OUT)),
    **dict.fromkeys(
        ("backward", "grad", "grad_fn", "is_leaf", "retain_grad", "register_hook", "_version", "_base", "is_inference"),
        ("works with the autograd graph itself", MOVE_OUT),
    ),
    "data=": ("assigns to a tensor's .data", "Use copy_ under torch.no_grad()."),
    "grad=": ("assigns to a tensor's .grad", MOVE_OUT),
}
_LOOPS = ("__iter__", "unbind", "lstm", "gru", "rnn_tanh", "rnn_relu")
_QUERIES = ("size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "is_complex", "__len__", "__hash__")


@dataclass
class Input:
    read: int
    real: torch.Tensor
    size: list[Any]
    stride: list[Any]
    requires_grad: bool
    promoted: bool = False  # the plan holds whether or not the real tensor requires grad


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list, dict)) and not isinstance(value, StandIn):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


class Tensors(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.inputs: dict[int, Input] = {}  # by read
        self.fakes: dict[int, torch.Tensor] = {}  # by read; for one pass
        self.complete = False  # the first pass is over, and with it the list of inputs
        self.asked_requires_grad = False
        self.through_data: set[int] = set()  # storages reached by .data, whose updates autograd does not count
        self.false_views: list[tuple[torch.Tensor, int]] = []  # traced as copies, so their versions must not change
        self.swap: Callable[[torch.Tensor], torch.Tensor] | None = None  # set by a scan, for its step
        self.made: dict[int, Any] | None = None  # the results of operators, by id, while a scan asks for them
        self._operations = 0

    def begin_pass(self, fakes: dict[int, torch.Tensor] | None) -> None:
        self.fakes, self.complete, self._operations = {}, fakes is not None, 0
        for read, fake in (fakes or {}).items():
            self._adopt(read, fake)

    def _adopt(self, read: int, fake: torch.Tensor) -> None:
        if type(self.inputs[read].real) is torch.nn.Parameter:
            fakes_api.pose_as_parameter(fake)
        self.fakes[read] = fake
        self.observer.stand_for(fake, read)

    def fake_for(self, read: int) -> torch.Tensor:
        if read not in self.fakes:
            with fakes_api.without_function_modes():
                self._lift(read)
        return self.fakes[read]

    def _lift(self, read: int) -> None:
        observer = self.observer
        reads, real = observer.reads, observer.reads.values[read]
        if not runtime_api.is_plain_tensor(real):
            reads.guard(reads.take(read, "plain"), "const", False)
            kind = (
                "nested"
                if real.is_nested
                else str(real.layout)
                if real.layout is not torch.strided
                else type(real).__name__
            )
            observer.refuse(f"uses {reads.label(read)}, which is not a plain dense tensor ({kind})", PASS_TENSORS)
        if self.complete:
            observer.refuse("reads other tensors each time it runs", MOVE_OUT)
        size, stride = observer.shapes.layout(read)
        reads.guard(read, "tensor")
        is_first = (reads.list[read].parent, reads.list[read].arg) == (ARGS, 0)
        promoted = is_first and observer.choices.promote and torch.is_grad_enabled() and real.is_floating_point()
        self.inputs[read] = entry = Input(read, real, size, stride, real.requires_grad or promoted, promoted)
        self._adopt(read, self.new_fake(entry, leaf=real.is_leaf and not promoted))

    def new_fake(self, entry: Input, leaf: bool = True) -> torch.Tensor:
        symbols = self.observer.shapes.symbols
        fake = symbols.tensor(entry.size, entry.stride, entry.real.dtype, entry.real.device)
        fake.requires_grad_(entry.requires_grad)
        if entry.requires_grad and not leaf:
            with torch.enable_grad(), symbols.mode:
                return _Earlier.apply(fake)
        return fake

    def attribute(self, fake: torch.Tensor, name: str) -> Any:
        """An attribute that the user put on the real tensor."""
        read, frame = self.observer.read_of(fake), sys._getframe()
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        if read is not None and not trust.is_trusted(frame.f_globals.get("__name__")):
            value = self.observer.see_step(self.observer.reads.take(read, "vars"), "item", name)
            if value is not MISSING:
                return value
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def holds_traced(self, value: Any, depth: int = 4) -> bool:
        for leaf in leaves(value):
            if isinstance(leaf, (StandIn, *fakes_api.TRACED_TENSORS, *symbolic_api.SYMBOLIC)):
                return True
            if depth and not isinstance(leaf, type) and id(leaf) not in self.observer.reads.first:
                if self.holds_traced(raw_state(leaf), depth - 1):
                    return True
        return False

    def convert(self, value: Any) -> Any:
        """An operator's argument, with fakes for real tensors and plain containers for stand-ins."""
        if isinstance(value, StandIn):
            value = value.plain()
        if type(value) in (tuple, list):
            return type(value)(map(self.convert, value))
        if type(value) is dict:
            return {key: self.convert(item) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        if not isinstance(value, fakes_api.TRACED_TENSORS):
            if id(value) not in self.observer.reads.first:
                self.observer.refuse(
                    "uses a tensor that no attribute, argument or variable leads to", "Keep it in a buffer."
                )
            value = self.fake_for(self.observer.reads.first[id(value)])
        return self.swap(value) if self.swap else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        observer = self.observer
        if observer.muted:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        is_query = name == "__get__" or name in _QUERIES
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
        # The autograd rule of a user's operator, and a library's own function, are code to be watched.
        is_users = isinstance(func, fx.OPERATORS) or trust.is_users(getattr(func, "__module__", None) or "torch")
        with observer.quiet():
            args, kwargs = self.convert(args), self.convert(kwargs or {})
            self._check(name, is_query, args, kwargs)
        tags = {"recompute"} if observer.frames.checkpoints else set()
        with observer.quiet(fully=not is_users, unless=is_users), fx.tagging(tags):
            result = self._call(func, name, args, kwargs)
            if name in ("detach", "data") or (not torch.is_grad_enabled() and not is_query):
                tags.add("frozen")
        if self.made is not None:
            self.made.update((id(leaf), leaf) for leaf in leaves(result) if all(leaf is not arg for arg in args))
        if name in _LOOPS:
            observer.shapes.place_guards(lambda: list(observer.frames.place))
        return result

    def _check(self, name: str, is_query: bool, args: Any, kwargs: Any) -> None:
        observer = self.observer
        if name in _REFUSED and not observer.frames.checkpoints:
            observer.refuse(*_REFUSED[name])
        if name in ("as_strided", "as_strided_") and (len(args) > 3 or "storage_offset" in kwargs):
            observer.refuse("passes a storage offset to as_strided", "Slice the tensor first.")
        if name in ("requires_grad_", "requires_grad="):
            observer.refuse("changes requires_grad", MOVE_OUT)
        if name == "requires_grad" and not observer.frames.checkpoints:
            self.asked_requires_grad = True
            if any(entry.promoted for entry in self.inputs.values()):
                observer.choices.promote = False
                raise Restart
        if name == "data" and not self.complete:
            self.through_data.add(runtime_api.storage_id(args[0]))
        if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
            switches = observer.reads.take(observer.reads.take(0, "module", fakes_api.SWITCHES_MODULE), "vars")
            for switch in fakes_api.ATTENTION_SWITCHES:
                observer.reads.constant(observer.reads.take(switches, "item", switch), "call")
        self._operations += 0 if is_query else _cost(name, args, kwargs)
        if self._operations > MAX_OPERATIONS:
            observer.refuse(
                f"takes the graph past its limit of {MAX_OPERATIONS} operations",
                f"Compile the layers inside, or shorten the loop. {SCAN_REPAIR}",
                place=observer.frames.last_loop,
            )

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        refuse = self.observer.refuse
        try:
            if name in ("__getitem__", "__setitem__") and (found := rewrites.scalar_index(args[0], args[1])):
                result = rewrites.index_by_scalar(args[0], *found, *args[2:])
                if result is not None and not self.complete:
                    self.false_views += [(each, runtime_api.version(each)) for each in (args[0], result)]
                return result
            return rewrites.traceable(func, name, kwargs)(*args, **kwargs)
        except fakes_api.READS_VALUE:
            refuse("branches on a tensor's value" if name == "__bool__" else "reads a tensor's value", NO_BRANCHES)
        except fakes_api.SIZED_BY_VALUE:
            refuse(
                "makes a tensor whose size depends on values",
                "Use a mask with torch.where, or compile the layers inside.",
            )
        except Exception as error:
            if "fake impl" in str(error) or type(error).__name__ == "UnsupportedOperatorException":
                refuse(f"calls {func}, which has no fake kernel", REGISTER)
            self.observer.error = error  # in case forward catches it, which eager might not have had to
            raise


def _cost(name: str, args: Any, kwargs: Any) -> int:
    """About how many operations a call adds to the graph."""
    if name in ("__iter__", "unbind"):
        return symbolic_api.hint(args[0].shape[args[1] if args[1:] else kwargs.get("dim", 0)])
    return 8 * symbolic_api.hint(args[0].shape[args[-1] is True]) if name in _LOOPS else 1


class _Earlier(torch.autograd.Function):
    """Makes a fake into the result of some earlier computation, which may be updated in place as a leaf may not."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def is_input_node(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is _Earlier or hasattr(node, "variable")
