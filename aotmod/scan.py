"""``scan``: a recurrence whose step is traced once, whatever the length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .runtime import torch_api
from .runtime.run import loop

pytree = torch_api.pytree
Tensors = list[torch.Tensor]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, dim: int = 0, reverse: bool = False
) -> Any:
    """Run ``carry, y = step(carry, x)`` for each slice ``x`` of ``xs`` along ``dim``, and return ``(carry, ys)``.

    The carry, ``xs`` and ``y`` are tensors, or tuples, lists and dicts of tensors and None. ``ys`` is stacked along
    ``dim`` in the order of ``xs``, also with ``reverse=True``, which starts from the last slice.
    """
    if type(dim) is not int:
        raise TypeError(f"dim must be an int, not {dim!r}")
    carry, inputs = _Tree("init", init), _Tree("xs", xs)
    _check_lengths(inputs, dim)
    outputs: list[_Tree] = []

    def flat_step(state: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
        result = step(carry.rebuild(state), inputs.rebuild(x))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"step must return a pair (carry, y), not {_summary(result)}")
        new_carry, y = _Tree("carry", result[0]), _Tree("y", result[1])
        carry.check_like(new_carry)
        outputs[:] = outputs or [y]
        if not tracer:
            outputs[0].check_like(y)
        return new_carry.tensors, y.tensors

    tracer, state = loop.tracer.get(), carry.tensors
    if tracer:
        results = tracer(step, flat_step, state, [x.movedim(dim, 0) for x in inputs.tensors], bool(reverse))
        state, ys = results[: len(state)], [y.movedim(0, dim) for y in results[len(state) :]]
    else:
        slices, steps = list(zip(*(x.unbind(dim) for x in inputs.tensors))), []
        for x in reversed(slices) if reverse else slices:
            state, y = flat_step(state, list(x))
            steps.append(y)
        ys = [torch.stack(column).movedim(0, dim) for column in zip(*(reversed(steps) if reverse else steps))]
    return carry.rebuild(state), outputs[0].rebuild(ys)


def _summary(value: Any) -> str:
    return f"{type(value).__name__} of {len(value)}" if isinstance(value, (tuple, list)) else type(value).__name__


class _Tree:
    """The tensors in a nest of containers, each with its path."""

    def __init__(self, name: str, value: Any) -> None:
        leaves, self.structure = pytree.tree_flatten_with_path(value)
        self.name = name
        self.present = [leaf is not None for _, leaf in leaves]
        self.paths = [path for path, leaf in leaves if leaf is not None]
        self.tensors: Tensors = [leaf for _, leaf in leaves if leaf is not None]
        for index, leaf in enumerate(self.tensors):
            if not isinstance(leaf, torch.Tensor):
                raise TypeError(f"{self.path(index)} must be a tensor or None, not {type(leaf).__name__}")

    def path(self, index: int) -> str:
        return self.name + pytree.keystr(self.paths[index])

    def rebuild(self, tensors: Any) -> Any:
        rest = iter(tensors)
        return pytree.tree_unflatten([next(rest) if present else None for present in self.present], self.structure)

    def check_like(self, later: _Tree) -> None:
        if (later.structure, later.present) != (self.structure, self.present):
            old, new = (
                str(tree.rebuild(["Tensor"] * len(tree.tensors))).replace("'Tensor'", "Tensor")
                for tree in (self, later)
            )
            raise ValueError(f"scan: {later.name} changes structure from {old} to {new}")
        for index, (before, after) in enumerate(zip(self.tensors, later.tensors)):
            if before.dtype != after.dtype:
                raise ValueError(f"scan: {later.path(index)} changes dtype from {before.dtype} to {after.dtype}")
            if before.shape != after.shape:
                raise ValueError(
                    f"scan: {later.path(index)} changes shape from {tuple(before.shape)} to {tuple(after.shape)}"
                )


def _check_lengths(inputs: _Tree, dim: int) -> None:
    if not inputs.tensors:
        raise ValueError("scan: xs holds no tensor, so there is no axis to scan over")
    for index, x in enumerate(inputs.tensors):
        if not -x.dim() <= dim < x.dim():
            raise ValueError(f"scan: dim is {dim}, but {inputs.path(index)} has shape {tuple(x.shape)}")
        length = inputs.tensors[0].shape[dim]
        if x.shape[dim] != length:
            raise ValueError(
                f"scan: {inputs.path(0)} has length {length} along dim {dim}, "
                f"but {inputs.path(index)} has {x.shape[dim]}"
            )
        if length == 0:
            raise ValueError(
                f"scan: {inputs.path(index)} is empty along dim {dim}: its length is 0, and must be at least 1"
            )
