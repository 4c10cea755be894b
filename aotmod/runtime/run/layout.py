"""How tensors lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def span(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of memory a tensor stretches over."""
    return 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride))


def memory_order(strides: Sequence[int]) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if that is their own order."""
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return None if order == sorted(order) else order


def lay_out(tensor: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """The tensor itself if it is dense in this order, or else a copy that is."""
    if order is None:
        return tensor.contiguous()
    if (permuted := tensor.permute(order)).is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(dim) for dim in range(len(order))])


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def copy_exactly(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the very same strides, whatever gaps or repeats they leave."""
    if tensor.is_contiguous():
        return tensor.clone()
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())
