"""Traces ``nn.TransformerEncoder`` where eager drops the padding by means of a nested tensor, and returns zeros there.

The encoder's own ``forward`` decides whether it does. From there on, the layers run on dense tensors with a mask.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from ....runtime import torch_api as runtime_api
from ...python import protocols
from ...torch_api import callees
from ..data_dependent import eager_ops, value_reads
from ..state.recording import Recording

FORWARD = nn.TransformerEncoder.forward
_REPAIR = "Make the encoder with enable_nested_tensor=False."


class _Nests(Exception):
    """The encoder is about to make a nested tensor of a batch and a mask of its tokens."""


def is_deciding(r: Recording) -> bool:
    frame, code = r.frames.frame(), FORWARD.__code__
    place = frame and (frame.f_code.co_filename, frame.f_code.co_firstlineno)
    return place == (code.co_filename, code.co_firstlineno)


def _nest(r: Recording, batch: torch.Tensor, mask: torch.Tensor, mask_check: bool = True) -> NoReturn:
    if not is_deciding(r):
        r.refuse("makes a nested tensor", "Use a dense tensor and a mask.")
    raise _Nests(batch, mask)


def _forward(r: Recording, encoder: nn.Module, /, *args: object, **kwargs: object) -> object:
    try:
        return r.vm.rewritten(FORWARD)(encoder, *args, **kwargs)
    except _Nests as nests:
        x, mask = nests.args
    if x.shape[:2] != mask.shape or not r.operate(torch.Tensor.__bool__, r.operate(torch.any, mask)):
        r.frames.abort(RuntimeError("the padding mask does not fit the batch, or leaves no token"))
    padding = r.operate(_padding, mask)
    x = r.operate(_cleared, x, padding)
    for layer in protocols.iterate(r.vm, r.vm.call(getattr, encoder, "layers")):
        _check_plain(r, layer)
        x = r.vm.call(layer, x, src_key_padding_mask=padding)
    r.ask_requires_grad()
    if x.requires_grad:
        r.refuse("takes gradients through a nested tensor", _REPAIR)
    x, norm = r.operate(_cleared, x, padding), r.vm.call(getattr, encoder, "norm")
    return x if norm is None else r.vm.call(norm, x)


def _padding(mask: torch.Tensor) -> torch.Tensor:
    return torch.arange(mask.shape[1], device=mask.device) >= mask.sum(1, keepdim=True)


def _cleared(x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    return x.masked_fill(padding[..., None], 0).contiguous()


def _check_plain(r: Recording, layer: nn.Module) -> None:
    """Refuse a layer that would show the nested tensor to the user's code, or draw random numbers for it."""
    get = lambda obj, name: r.vm.call(getattr, obj, name)
    is_own = r.vm.call(getattr, get(layer, "forward"), "__func__", None) is nn.TransformerEncoderLayer.forward
    modules = protocols.iterate(r.vm, r.vm.call(get(layer, "modules")))
    hooks = (get(module, name) for module in modules for name in runtime_api.OWN_HOOK_NAMES)
    if not is_own or any(protocols.truth(r.vm, each) for each in (get(layer, "training"), *hooks)):
        r.refuse("passes a nested tensor to a layer that has hooks or its own forward, or is training", _REPAIR)


def _is_left_aligned(r: Recording, batch: torch.Tensor, mask: torch.Tensor) -> Any:
    return value_reads.answer(r, eager_ops.name_of(callees.IS_LEFT_ALIGNED), (batch, mask), {})


HANDLERS: dict[int, Callable[..., object]] = {
    id(FORWARD): _forward,
    id(callees.NEST): _nest,
    id(callees.IS_LEFT_ALIGNED): _is_left_aligned,
}
