"""Lets a check run a graph with no side effects, and with no risk to the GPU's context."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ....runtime.run import graphs, opaque, randomness
from ....runtime.run.layout import memory_of
from ....runtime.torch_api import pytree
from ...graph import opaque_calls
from ...torch_api import fx
from .trials import fill, is_inexact

aten = torch.ops.aten

_EMPTY = {
    getattr(aten, name)
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
}
_INDICES = (torch.int64, torch.int32)
# These check floats or masks. Any other operator that checks values checks integers.
_CHECKING = (aten.binary_cross_entropy, aten._assert_async, aten.masked_scatter, aten.masked_scatter_)
# These only move values. Triton's tuner clears a large buffer of ints with one, hundreds of times for each kernel.
_MOVING = (aten._to_copy, aten.copy_, aten.copy, aten.cat, aten.zero_, aten.fill_)


class MockOps(fx.DispatchMode):
    """Mocks the user's operators, which may do anything, and random ones, whose draws other threads would miss.

    Their results are made up, the same in every run, and their tensor arguments are kept in ``operands``. A loop is
    mocked too, since its step is checked separately. With ``poison``, uninitialised memory holds NaN.
    """

    supports_higher_order_operators = True

    def __init__(self, poison: bool = False) -> None:
        super().__init__()
        self.operands: dict[tuple[str, int, tuple[int, ...]], torch.Tensor] = {}
        self._poison, self._draws = poison, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, fx.HigherOrderOperator) or func in (opaque_calls.CALL, opaque_calls.EFFECT):
            kernel = fx.dense_kernel(func) if isinstance(func, fx.HigherOrderOperator) else opaque.call
            with self:
                return kernel(*args, **kwargs)
        if func is aten.native_dropout.default and args[0].is_cpu and args[2] is not False and 0 < args[1] < 1:
            with self:  # the CPU's kernels draw only the mask
                mask = randomness.bernoulli_mask(args[0].numel(), 1 - args[1])
            mask = mask.as_strided(args[0].shape, torch.empty_like(args[0]).stride())
            return args[0] * mask * (1 / (1 - args[1])), mask
        is_random = fx.draws_numbers(func, args)
        if not (is_random or graphs.is_users(str(func)) or fx.would_be_dropped(func)):
            _screen(func, args, kwargs)
            result = func(*args, **kwargs)
            if func.overloadpacket in _EMPTY:
                memory_of(result).fill_((torch.nan if is_inexact(result) else 1) if self._poison else 0)
            return result
        if is_random:
            self._draws += 1
        given = fx.arguments_by_name(func, args, kwargs)
        self._note(str(func), given)
        with fx.FakeMode() as mode:
            fake_args, fake_kwargs = pytree.tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
            fakes = func(*fake_args, **fake_kwargs)
        generator = torch.Generator().manual_seed(self._draws if is_random else 0)
        for tensor in pytree.tree_leaves([given[name] for name in fx.updated_arguments(func)]):
            if tensor is not None:
                tensor.copy_(fill(torch.empty(tensor.shape, dtype=tensor.dtype), generator))

        def made_up(fake: torch.Tensor) -> torch.Tensor:
            return fill(torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device), generator)

        return pytree.tree_map_only(torch.Tensor, made_up, fakes)

    def _note(self, name: str, given: dict[str, object]) -> None:
        """Keep the elementwise maximum over all calls, since a backend may reorder, merge or repeat them."""
        for position, tensor in enumerate(leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor)):
            key = name, position, tuple(tensor.shape)
            value = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).cpu()
            self.operands[key] = torch.maximum(self.operands[key], value) if key in self.operands else value.clone()


def _screen(op: fx.Operator, args: Sequence[object], kwargs: dict[str, object]) -> None:
    """Raise whatever the operator would raise on the CPU, to keep the values that it refuses away from a GPU.

    A GPU's kernel checks an index or a probability with a device-side assert, after which every call of CUDA in the
    process fails. The CPU's kernel for the same operator raises an ordinary error, so it gets the values first.
    """
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_checking = op.overloadpacket in _CHECKING
    is_safe = fx.is_pointwise(op) or fx.is_view(op) or op.overloadpacket in _MOVING
    if all(t.is_cpu for t in tensors) or not is_checking and (is_safe or all(t.dtype not in _INDICES for t in tensors)):
        return

    def on_host(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if is_checking or not value.is_floating_point():
            return value.to("cpu", copy=True)
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")  # a table may be large, and is not checked

    args, kwargs = pytree.tree_map(on_host, (args, kwargs))
    with contextlib.suppress(NotImplementedError):  # it has no kernel for the CPU
        op(*args, **kwargs)
