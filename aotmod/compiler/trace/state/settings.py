"""Traces torch's global settings. One that ``forward`` reads gets a guard, and a change to one goes on the tape."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ....runtime import torch_api as runtime_api
from ...python import protocols
from ...torch_api import callees, fakes
from .recording import Recording
from .tape import Setter


def ask(r: Recording, getter: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if r.settings.devices and getter is runtime_api.function_mode_count:
        r.refuse("asks for the default device inside a block that sets it")
    is_changed = any(key[0] is getter and key[1:] == args for key in r.settings.changed)
    if is_changed or any(getter is known for known in callees.IN_STATE):
        return getter(*args, **kwargs)
    if (read := r.read_of(getter)) is None:
        take = r.vm.reads.take
        read = take(take(take(0, "module", callees.NATIVE_MODULE), "vars"), "item", getter.__name__)
    return r.vm.ask_again(read, args, kwargs)


def guard_attention(r: Recording, query: torch.Tensor) -> None:
    """Guard only the ``scaled_dot_product_attention`` switches that can matter: each costs every call some 50 ns."""
    flash, efficient, math, cudnn, overrideable, order, reduction = callees.ATTENTION_SWITCHES.values()
    names = [flash, efficient, math, cudnn]
    if query.device.type != "cpu":
        with fakes.without_modes():
            runtime_api.settle_attention_order(query.device)
        names += [overrideable, order]
    if query.element_size() < 4 or torch.is_autocast_enabled(query.device.type):
        names.append(reduction)
    for name in names:
        if type(answer := ask(r, callees.native(name))) is list:
            r.overlay.current(answer)


def change(r: Recording, setter: Callable[..., object], /, *args: object) -> None:
    getter = callees.native(callees.SETTERS[id(setter)])
    args = tuple(list(protocols.iterate(r.vm, arg)) if type(arg) is list else r.vm.host.specialise(arg) for arg in args)
    if type(before := ask(r, getter, *args[:-1])) is list:
        r.overlay.current(before)
    r.settings.tells_inference |= setter is callees.set_grad_enabled and bool(args[0])
    entry = Setter(getter, setter, r.settings.note)
    entry(*args)
    r.record(entry, args, {}, None)


@contextlib.contextmanager
def restored(r: Recording) -> Iterator[None]:
    """Put back each setting that the block changes."""
    around = r.settings.changed  # grad mode counts as changed from the start, since autograd turns it off unseen
    r.settings.changed = {(torch.is_grad_enabled,): (callees.set_grad_enabled, torch.is_grad_enabled())}
    try:
        yield
    finally:
        for (_, *key), (setter, before) in r.settings.changed.items():
            setter(*key, before)
        r.settings.changed = around


@contextlib.contextmanager
def as_at_start(r: Recording) -> Iterator[None]:
    """Run the block with the settings that the call began with, and undo its changes afterwards."""
    changed = dict(r.settings.changed)
    with restored(r):
        for (getter, *key), (setter, before) in changed.items():
            Setter(getter, setter, r.settings.note)(*key, before)
        yield


def differing(r: Recording) -> list[object]:
    """Return the getters of the settings that differ from those that the call began with."""
    return [getter for (getter, *key), (_, before) in r.settings.changed.items() if getter(*key) != before]


@contextlib.contextmanager
def kept(r: Recording) -> Iterator[None]:
    """Put back the settings as ``restored`` does, but refuse a block that succeeds and leaves one changed."""
    with restored(r):
        yield
        if differing(r):
            r.refuse("changes one of torch's global settings")


def enter_inference(r: Recording, block: object) -> None:
    """Trace ``torch.inference_mode`` as ``torch.no_grad``, which keeps track of views."""
    if not protocols.truth(r.vm, r.vm.call(getattr, block, "mode")):
        r.refuse("leaves inference mode", "Use torch.enable_grad().")
    r.settings.inference_blocks.append(torch.is_grad_enabled())
    change(r, callees.set_grad_enabled, False)


def leave_inference(r: Recording, *_: object) -> None:
    change(r, callees.set_grad_enabled, r.settings.inference_blocks.pop())


def in_inference(r: Recording) -> bool:
    r.settings.tells_inference = True
    return r.settings.in_inference
