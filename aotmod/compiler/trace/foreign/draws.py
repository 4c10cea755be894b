"""Traces draws from the generators of ``random`` and NumPy, and from a ``torch.Generator`` of the user's own."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from ....plan.constants import MISSING, is_constant
from ....runtime.run import randomness
from ...python.handlers import attributes
from ...python.interpreter import RANDOM
from ...torch_api import fakes
from ..data_dependent import eager_ops
from ..ops import operators
from ..state import settings
from ..state.recording import Recording
from ..state.scalars import Scalar, value_of
from ..state.tape import map_leaves, tensors_in
from . import calls
from .calls import Foreign, Source

_NOT_DRAWS = "getstate setstate get_state set_state shuffle spawn bytes randbytes".split()
_SURE = "random uniform randint randrange getrandbits gauss normalvariate betavariate rand randn normal beta".split()


def global_generator(callee: object) -> str:
    """Return "random" or "numpy" for a function of ``random`` or ``numpy.random`` that uses its global generator."""
    is_method = type(callee).__name__.endswith(("function_or_method", "method"))
    name, numpy = getattr(callee, "__name__", "") if is_method else "", sys.modules.get("numpy.random")
    if _is_draw(random.Random, name) and callee is getattr(random, name, None):
        return "random"
    return "numpy" if numpy and _is_draw(numpy.RandomState, name) and callee is getattr(numpy, name, None) else ""


def _is_draw(cls: type, name: str) -> bool:
    is_listed = name == "manual_seed" if cls is torch.Generator else name[:1] not in "_" and name not in _NOT_DRAWS
    return is_listed and hasattr(cls, name)


def find(r: Recording, callee: Any) -> Callable[..., object] | None:
    if generator := global_generator(callee):
        return functools.partial(_draw_globally, r, generator, callee.__name__)
    numpy = sys.modules.get("numpy.random")
    if callee is torch.Generator or (numpy and (callee is numpy.default_rng or callee is numpy.RandomState)):
        return functools.partial(_make, r, callee)
    if numpy and callee is type(numpy.Generator.random).__get__:  # Cython's functions bind as Python's do
        return functools.partial(attributes.bind_function, r.vm)
    is_function = type(callee).__name__ in ("function", "method_descriptor", "cython_function_or_method")
    name = getattr(callee, "__name__", "") if is_function else ""
    for cls in (cls for cls in randomness.generator_classes() if name and getattr(cls, name, None) is callee):
        if name in _NOT_DRAWS:  # rather than take a branch for each number that it draws
            return lambda *_, **__: r.refuse(*RANDOM)
        if _is_draw(cls, name):
            return functools.partial(_draw, r, name)
    return None


def _make(r: Recording, maker: Any, /, *args: object, **kwargs: object) -> object:
    if maker is not torch.Generator and any(seed is None for seed in (*args, *kwargs.values()) or [None]):
        r.refuse("makes a generator with no seed", "Make it once, and keep it.")
    calls.prepare(r, "makes a generator")
    source, owner = Source(r), "torch" if maker is torch.Generator else "importlib.import_module('numpy.random')"
    return calls.link(r, source, source.call(f"{owner}.{maker.__name__}", args, kwargs))


def _draw_globally(r: Recording, generator: str, name: str, /, *args: object, **kwargs: object) -> object:
    state = r.values.generators.get(generator) or randomness.states([generator])[generator]
    module = "numpy.random" if generator == "numpy" else generator
    with randomness.drawing_from({generator: state}):
        result = _link(r, Source(r), f"module({module!r})", name, args, kwargs)
        r.values.generators |= randomness.states([generator])
    return result


def _draw(r: Recording, name: str, generator: object, /, *args: object, **kwargs: object) -> object:
    source = Source(r)
    owner = source.of(_slot(r, generator))
    if name != "manual_seed":
        return _link(r, source, owner, name, args, kwargs)
    calls.prepare(r, "seeds a generator", cut=bool(r.draws))  # it may be torch's default one
    source.link(r, "compute", f"[{source.call(f'{owner}.{name}', args, kwargs)}][:0]")
    return generator


def _slot(r: Recording, generator: object) -> Scalar:
    """Return a generator's operand. Its example is a copy, so that a trace draws nothing from the user's."""
    is_known = type(generator) is Foreign or r.read_of(generator) is not None
    if not is_known or r.vm.class_of(generator) not in randomness.generator_classes():
        r.refuse(*RANDOM)
    slot = calls.slot_of(r, generator)
    if slot.read is not None:
        r.values.generators[slot.name] = None
    return slot


def _link(r: Recording, source: Source, owner: str, name: str, args: Any, kwargs: Any) -> object:
    given = (*args, *kwargs.values())
    if name == "seed" and any(seed is None for seed in given or [None]):
        r.refuse(*RANDOM)
    if name in ("choice", "choices", "sample") and any(_holds_objects(r, each) for each in given):
        r.refuse(*RANDOM)
    calls.prepare(r, "draws a random number")
    return calls.link(
        r, source, source.call(f"{owner}.{name}", args, kwargs), is_sure=name in _SURE and is_constant(given)
    )


def _holds_objects(r: Recording, items: Any) -> bool:
    """Tell whether a sequence holds what a link would hand back as a copy that can be told from it."""
    held = r.overlay.current(items) if type(items) in (tuple, list) else ()
    return any(type(item) in (list, torch.Size) or _holds_objects(r, item) for item in held)


def operate(r: Recording, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Trace an operator that is given a ``generator`` as an eager one. For any other call, return MISSING."""
    if (generator := kwargs.get("generator")) is None or not (path := eager_ops.name_of(function)):
        return MISSING
    if r.vm.class_of(generator) is not torch.Generator or kwargs.get("out") is not None or kwargs.get("requires_grad"):
        r.refuse(*RANDOM)
    if set(settings.differing(r)) - {torch.is_grad_enabled}:
        r.refuse("draws from a generator while one of torch's settings is changed", "Draw before that block.")
    slot, target = _slot(r, generator), args[0] if path.endswith("_") else None
    if target is not None:  # which numbers go where depends on the layout
        args = r.operate(torch.Tensor.new_empty_strided, target, target.shape, target.stride()), *args[1:]
    kept = functools.partial(_operand, r)
    args, kwargs = tuple(map(kept, args)), {name: kept(each) for name, each in kwargs.items() if name != "generator"}
    draws, present = r.draws, map_leaves(lambda each: value_of(each) if type(each) is Scalar else each, (args, kwargs))
    try:
        template = operators.run(r, function, *present)
    except (*fakes.READS_VALUE, fakes.SIZED_BY_VALUE):
        r.refuse(*RANDOM)
    r.draws = draws
    calls.prepare(r, "draws from a generator", cut=bool(draws) or any(True for _ in tensors_in((args, kwargs))))
    [result] = eager_ops.link(r, function, args, kwargs | {"generator": slot}, [template], False, source=Source(r))
    return result if target is None else r.operate(torch.Tensor.copy_, target, result)


def _operand(r: Recording, value: object) -> object:
    """Keep a float that changes as a scalar, since a link can take any."""
    is_float = r.vm.host.is_symbol(value) and r.vm.class_of(value) is float
    return r.shapes.scalars.of(value) if is_float else operators.operand(r, value)
