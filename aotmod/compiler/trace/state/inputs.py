"""Makes a fake tensor for each real tensor that ``forward`` reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ....plan.paths import ARGS
from ....runtime import torch_api as runtime_api
from ...python.interpreter import Interpreter
from ...torch_api import fakes, symbolic
from .shapes import Shapes

_UNWRAPPING = "full_tensor", "to_padded_tensor", "to_dense", "dequantize"


@dataclass
class Input:
    real: torch.Tensor
    size: list[Any]
    stride: list[Any]
    requires_grad: bool
    promoted: bool  # the plan holds whether or not the real tensor requires grad
    fake: Any = None

    def new_fake(self, shapes: Shapes, leaf: bool = True) -> torch.Tensor:
        fake = shapes.symbols.tensor(self.size, self.stride, self.real.dtype, self.real.device)
        fake.requires_grad_(self.requires_grad)
        if self.requires_grad and not leaf:
            with shapes.symbols.mode:
                return with_history(fake)
        return fake


def lift(vm: Interpreter, shapes: Shapes, read: int, promote: bool) -> Input:
    reads, real = vm.reads, vm.reads.values[read]
    if not runtime_api.is_plain_tensor(real):
        reads.constant(read, "plain")
        kind = "nested" if real.is_nested else type(real).__name__ if real.layout is torch.strided else real.layout
        vm.refuse(f"uses {reads.label(read)}, which is not a plain dense tensor ({kind})", repair_for(type(real)))
    size, stride = shapes.layout(read)
    reads.guard(read, "tensor")
    is_first = (reads.list[read].parent, reads.list[read].arg) == (ARGS, 0)
    promoted = is_first and promote and real.is_floating_point()
    entry = Input(real, size, stride, real.requires_grad or promoted, promoted)
    entry.fake = entry.new_fake(shapes, leaf=real.is_leaf and not promoted)
    return entry


def repair_for(cls: type) -> str:
    """Return how to do without a tensor of this class."""
    if cls in (torch.Tensor, torch.nn.Parameter):
        return "Use a dense tensor."
    if not runtime_api.is_wrapper_class(cls):
        return "Use its as_subclass(torch.Tensor) instead."
    own = (f"its {name}()" for name in _UNWRAPPING if getattr(cls, name, None) is not getattr(torch.Tensor, name, None))
    return f"Use {next(own, 'a plain tensor of its values')} instead."


def is_plain(fake: torch.Tensor) -> bool:
    return fake.layout is torch.strided and not (fake.is_conj() or fake.is_neg())


def has_layout(fake: torch.Tensor, size: Sequence[object], stride: Sequence[object]) -> bool:
    """Tell whether its sizes and strides are these very expressions, without adding a guard."""
    now, given = [*fake.shape, *fake.stride()], [*size, *stride]
    return list(map(symbolic.expression, now)) == list(map(symbolic.expression, given))


def example(fake: torch.Tensor) -> torch.Tensor:
    """Return a real tensor to trace a child on. Its memory is never touched."""
    size, stride = symbolic.hints(fake.shape), symbolic.hints(fake.stride())
    tensor = torch.empty_strided(size, stride, dtype=fake.dtype, device=fake.device, requires_grad=fake.requires_grad)
    return tensor if fake.is_leaf else with_history(tensor)


def with_history(leaf: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return _Earlier.apply(leaf)


class _Earlier(torch.autograd.Function):
    """Gives a tensor a ``grad_fn``, so that it may be updated in place, which autograd forbids for a leaf."""

    @staticmethod
    def forward(ctx: object, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def is_input_node(node: object) -> bool:
    return fakes.function_of(node) is _Earlier or hasattr(node, "variable")
