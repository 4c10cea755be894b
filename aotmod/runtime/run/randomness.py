"""Saves and restores random state, and never sets back a generator from which another thread has drawn."""

import contextlib
import contextvars
import copy
import functools
import importlib
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import torch_api
from ..native import loader

Generator = Any  # a device for its default one, "random" or "numpy" for the global one, or an object of the user's
States = dict[Any, Any]  # by generator

_CPU = torch.device("cpu")
_MODULES = {"random": "random", "numpy.random": "numpy"}
_NAMES = {generator: name for name, generator in _MODULES.items()}
_PRIVATE: dict[Generator, Callable[[], Any]] = {
    _CPU: torch.Generator,
    "random": random.Random,
    "numpy": lambda: _numpy().RandomState(type(_numpy().get_bit_generator())(0)),
}
_private: contextvars.ContextVar[dict[Generator, Any] | None] = contextvars.ContextVar("generators", default=None)


def _numpy() -> Any:
    return importlib.import_module("numpy.random")


def module(name: str) -> Any:
    """Return the module that a link draws from, or the private generator that replaces it in this thread."""
    return (_private.get() or {}).get(_MODULES.get(name, "")) or importlib.import_module(name)


def generator_classes() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())


def is_generator(value: object) -> bool:
    return type(value) in generator_classes()


def own(generator: Generator) -> Any:
    """Return one of the user's generators, or the private one that replaces it in this thread."""
    return (_private.get() or {}).get(_CPU if generator is torch.default_generator else generator, generator)


def _getter_and_setter(generator: Generator) -> tuple[Callable[[], object], Callable[..., object]]:
    if type(generator) is not torch.device or generator.type == "cpu":
        found = own(torch.default_generator if type(generator) is torch.device else generator)
        found = module(_NAMES[found]) if type(found) is str else found
        if is_generator(found) and hasattr(found, "bit_generator"):
            return lambda: found.bit_generator.state, functools.partial(setattr, found.bit_generator, "state")
        return (found.getstate, found.setstate) if hasattr(found, "getstate") else (found.get_state, found.set_state)
    if generator.type == "cuda" and torch.cuda.is_initialized():  # as below, in a third of the time
        default = torch.cuda.default_generators[generator.index]
        # While a CUDA graph is captured nothing is drawn, and the state cannot be read.
        get = lambda: None if torch_api.is_capturing() else default.get_state()
        return get, lambda state: state is None or default.set_state(state)
    device = torch.get_device_module(generator)
    return lambda: device.get_rng_state(generator), lambda state: device.set_rng_state(state, generator)


def states(generators: Iterable[Generator]) -> States:
    return {generator: _getter_and_setter(generator)[0]() for generator in generators}


def restore(saved: States) -> None:
    for generator, state in saved.items():
        _getter_and_setter(generator)[1](state)


def bernoulli_mask(count: int, probability: float) -> torch.Tensor:
    """Draw what ``bernoulli_`` does for so many bools. The support extension draws the same numbers faster."""
    mask = torch.empty(count, dtype=torch.bool, device=_CPU)
    is_native = loader.support and not torch_api.dispatch_mode_count() and _draws_like_aten()
    if is_native and loader.support.bernoulli(mask, probability, torch.default_generator):
        return mask
    return mask.bernoulli_(probability)


@functools.cache
def _draws_like_aten() -> bool:
    """Tell whether ``bernoulli_`` takes a double from the generator for each element. Some builds of torch use MKL."""
    generators, masks = [torch.Generator(), torch.Generator()], torch.empty(2, 1000, dtype=torch.bool, device=_CPU)
    masks[0].bernoulli_(0.7, generator=generators[0])
    is_drawn = loader.support.bernoulli(masks[1], 0.7, generators[1])
    return is_drawn and torch.equal(*masks) and torch.equal(*(each.get_state() for each in generators))


def in_use() -> list[Generator]:
    """Return torch's default generators, without initialising CUDA."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return [_CPU, *(torch.device("cuda", index) for index in gpus)]


def has_other_threads() -> bool:
    return threading.active_count() > 1


class _Redirecting(torch_api.QuietMode):
    """Makes the CPU's random operators draw from ``generator``."""

    supports_higher_order_operators = True

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = getattr(func, "namespace", "") == "aotmod"
        if not (is_ours or torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())):
            return func(*args, **kwargs)
        names = [name for name, _ in torch_api.parameters(func)]
        given = dict(zip(names, args)) | kwargs
        device = given.get("device") or next((arg.device for arg in given.values() if torch.is_tensor(arg)), _CPU)
        if device != _CPU and not is_ours:
            return func(*args, **kwargs)
        if "generator" in names:
            return func(**given | {"generator": given.get("generator") or self._generator})
        with self:  # its kernel calls one that takes a generator
            return torch_api.run_cpu_kernel(func, *args, **kwargs)


@contextlib.contextmanager
def _privately(saved: States) -> Iterator[None]:
    made = {generator: make() for generator, make in _PRIVATE.items() if generator != "numpy" or "numpy" in sys.modules}
    token = _private.set(made | {generator: copy.deepcopy(generator) for generator in saved if is_generator(generator)})
    try:
        with _Redirecting(made[_CPU]):
            yield
    finally:
        _private.reset(token)


@contextlib.contextmanager
def _swapped(saved: States) -> Iterator[None]:
    now = states(saved)
    restore(saved)
    try:
        yield
    finally:
        restore(now)


@contextlib.contextmanager
def drawing_from(saved: States) -> Iterator[None]:
    """Make graphs and links draw from these states, and leave the generators as they were."""
    with _privately(saved) if saved and has_other_threads() and not _private.get() else contextlib.nullcontext():
        with _swapped(saved):
            yield


def rewind(before: States, repeat: Callable[[], object]) -> bool:
    """Undo the draws since ``before``, which ``repeat`` makes again. Return False if another thread has drawn too."""
    if has_other_threads() and (before := _unlike(before, states(before))):
        with drawing_from(before):
            with contextlib.suppress(Exception):
                repeat()
            after = states(before)
        before = _unlike(before, after)
        if _unlike(states(each for each in before if each in _PRIVATE or is_generator(each)), after):
            return False
    restore(before)
    return True


def _unlike(some: States, others: States) -> States:
    return {generator: state for generator, state in some.items() if not _equal(state, others[generator])}


def _equal(first: object, second: object) -> bool:
    leaves = (torch_api.pytree.tree_leaves(state) for state in (first, second))
    return all(bool((a == b).all()) if hasattr(a, "all") and b is not None else a == b for a, b in zip(*leaves))


def same_random_state() -> contextlib.AbstractContextManager[None]:
    """Restore torch's, Python's and NumPy's generators after a block in which a tool runs the user's own code."""
    modules = ["random", "numpy"] if "numpy" in sys.modules else ["random"]
    return _swapped(states([*in_use(), *modules]))
