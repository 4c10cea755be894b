"""Fake kernels in place of those of torch's that refuse what the real kernel takes."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import DispatchKey

from .isolation import is_ours

_GROUPED = torch.ops.aten._grouped_mm.default
_torchs = _GROUPED.py_kernels[DispatchKey.Meta]


def _grouped_product(a: torch.Tensor, b: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """torch's own knows bfloat16 alone."""
    if not is_ours() or a.dtype is not b.dtype or a.dtype not in (torch.float32, torch.float16):
        return _torchs(a, b, *args, **kwargs)
    offsets = args[0] if args else kwargs.get("offs")
    torch._check((offsets is None) == (a.dim() == b.dim() == 3) and {a.dim(), b.dim()} <= {2, 3})
    groups = [offsets.shape[0] if a.dim() == 2 else a.shape[0]] * (a.dim() == b.dim())  # type: ignore[union-attr]
    return a.new_empty([*groups, a.shape[-2], b.shape[-1]])


_GROUPED.py_kernels[DispatchKey.Meta] = _grouped_product
_GROUPED._dispatch_cache.clear()
