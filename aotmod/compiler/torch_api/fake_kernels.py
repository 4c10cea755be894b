"""Replaces those of torch's fake kernels that differ from the real kernel in what they reject or return."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import infer_size, suggest_memory_format

from .fx import Operator
from .isolation import is_ours

_Kernel = Callable[..., torch.Tensor]
_Pair = tuple[torch.Tensor, torch.Tensor]

_RESIZES = """upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d""".split()
_DECOMPOSED_AT = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd


def _replace(op: Operator, kernel: Callable[..., object], *keys: DispatchKey) -> None:
    """Override entries of ``op.py_kernels``. The new kernel gets torch's original as its first argument."""
    op.py_kernels.update({key: functools.partial(kernel, op.py_kernels[key]) for key in keys})
    op._dispatch_cache.clear()


def _grouped_product(original: _Kernel, a: torch.Tensor, b: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Accept float32 and float16 in ``_grouped_mm``, whose meta kernel knows only bfloat16."""
    if not is_ours() or a.dtype is not b.dtype or a.dtype not in (torch.float32, torch.float16):
        return original(a, b, *args, **kwargs)
    offsets = args[0] if args else kwargs.get("offs")
    torch._check((offsets is None) == (a.dim() == b.dim() == 3) and {a.dim(), b.dim()} <= {2, 3})
    if a.dim() != b.dim():
        return a.new_empty([a.shape[-2], b.shape[-1]])
    groups = offsets.shape[0] if a.dim() == 2 else a.shape[0]  # type: ignore[union-attr]
    return a.new_empty([groups, a.shape[-2], b.shape[-1]])


def _dropout(original: _Kernel, input: torch.Tensor, p: float, train: bool | None) -> torch.Tensor:
    """Return the input itself when nothing is dropped, so that an update of the result reaches it."""
    return input if is_ours() and not (train and p != 0) else original(input, p, train)


def _zero(original: _Kernel, tensor: torch.Tensor) -> torch.Tensor:
    """Keep the order of the strides, as the real kernel does. Before torch 2.13 the fake one loses it."""
    return torch.empty_like(tensor) if is_ours() else original(tensor)


def _product_into(original: _Kernel, a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """Reject an ``out`` of another dtype, as the real ``matmul`` does. torch's decomposition would cast."""
    if is_ours() and out.dtype is not a.dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {a.dtype}, but got {out.dtype} instead")
    return original(a, b, out=out)


def _margin_loss(original: Callable[..., _Pair], input: torch.Tensor, target: torch.Tensor, reduction: int) -> _Pair:
    """Correct torch's decomposition, which counts places after the last label, and gives one sample's loss a dim."""
    loss, is_target = original(input, target, reduction)
    if not is_ours():
        return loss, is_target
    x, labels, is_label = map(torch.atleast_2d, (input, target, is_target.bool()))
    counts = (labels < 0).cumsum(-1) == 0
    margins = 1 - x.gather(-1, labels * counts).unsqueeze(-1) + x.unsqueeze(-2)
    losses = (margins.relu() * (counts.unsqueeze(-1) & ~is_label.unsqueeze(-2))).sum((-2, -1)) / x.shape[-1]
    return (losses.reshape(input.shape[:-1]), losses.mean(), losses.sum())[reduction], is_target


@torch.ops.aten.view.default.py_impl(DispatchKey.ZeroTensor)
def _view_of_zeros(zeros: torch.Tensor, size: list[int]) -> torch.Tensor:
    """View a ZeroTensor of forward-mode AD. torch's kernel would return a meta tensor that is not a fake tensor."""
    if not is_ours():
        return torch.ops.aten.view.default._op_dk(DispatchKey.ZeroTensor, zeros, size)
    return torch._efficientzerotensor(infer_size(size, zeros.numel()), dtype=zeros.dtype, device=zeros.device)


@contextlib.contextmanager
def resizing_kept_whole() -> Iterator[None]:
    """Keep ``interpolate`` as ATen's upsampling operators, whose decompositions pick other pixels at some scales."""
    with contextlib.ExitStack() as stack:
        for packet in (getattr(torch.ops.aten, name) for name in _RESIZES):
            for op in (packet.default, packet.vec):
                stack.callback(op._dispatch_cache.clear)
                stack.enter_context(mock.patch.dict(op.py_kernels))
                for key in _DECOMPOSED_AT:
                    op.py_kernels.pop(key, None)
                op._dispatch_cache.clear()
            packet.vec.py_kernels.update(dict.fromkeys(_DECOMPOSED_AT, functools.partial(_resize, packet.default)))
        yield


def _resize(op: _Kernel, image: torch.Tensor, size: list[int] | None, *rest: Any) -> torch.Tensor:
    *align_corners, scales = rest
    size = upsample_compute_output_size(image.shape, size, scales)
    return op(image, size, *align_corners, *(scales or ()))


def _resize_backward(follows_layout: bool, gradient: torch.Tensor, _: Any, size: Any, *__: Any, **___: Any) -> Any:
    layout = suggest_memory_format(gradient) if follows_layout else torch.contiguous_format
    return torch.empty(size, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


_replace(torch.ops.aten._grouped_mm.default, _grouped_product, DispatchKey.Meta)
_replace(torch.ops.aten.zero.default, _zero, DispatchKey.Meta)
_replace(torch.ops.aten.matmul.out, _product_into, DispatchKey.CompositeImplicitAutograd)
_replace(torch.ops.aten.dropout.default, _dropout, *_DECOMPOSED_AT)
_replace(torch.ops.aten.multilabel_margin_loss_forward.default, _margin_loss, DispatchKey.Autograd)
for _name in _RESIZES:  # most of their backwards have no fake kernel that takes symbolic sizes
    _backward = getattr(torch.ops.aten, f"{_name}_backward").default
    if DispatchKey.Meta not in _backward.py_kernels:
        _backward.py_impl(DispatchKey.Meta)(functools.partial(_resize_backward, "linear" in _name))
