"""The functions that users call."""

import copy
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from . import stacks, twin
from .dispatch import catalog, extensions, fallbacks, process, worker
from .dispatch import site as dispatch
from .dispatch.callee import Callee
from .dispatch.finder import raise_eagers_error
from .dispatch.site import Site
from .options import Options
from .plan import wording
from .plan.errors import CompileError
from .plan.paths import Call
from .runtime.call.describe import definition
from .runtime.call.variant import MISS, Variant
from .runtime.run import graphs

Model = TypeVar("Model", bound=nn.Module)
_NO_TARGET: Any = object()


def compile(
    target: Any = _NO_TARGET,
    *,
    example_inputs: Any = None,
    example_kwargs: dict[str, Any] | None = None,
    backend: Any = "auto",
    dynamic: bool | None = None,
    strict: bool = False,
) -> Any:
    """Compile a module or a function. With no target, return a decorator.

    A module gives a twin: an instance of the same class that shares all its state, while the module stays eager.
    With example inputs, the build is made before this returns.
    """
    options, example = Options(backend, dynamic, strict), _example(example_inputs, example_kwargs)
    if target is _NO_TARGET:
        return functools.partial(compile, example_inputs=example_inputs, example_kwargs=example_kwargs, **vars(options))
    if isinstance(target, nn.Module):
        compiled = _compile_module(target, options)
    elif callable(target) and not isinstance(target, type):
        compiled = twin.compile_callable(twin.uncompiled(target), options)
    else:
        raise TypeError(f"target must be an nn.Module or a function, not {target!r:.80}")
    if example:
        _build_ahead(compiled, *example)
    return compiled


def compile_layers(model: Model, *, select: Any = None, **options: Any) -> Model:
    """Compile, in place, the layers of the model's outermost stacks, or those that ``select`` picks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {model!r:.80}")
    valid = ["example_inputs", "example_kwargs", *(field.name for field in dataclasses.fields(Options))]
    for name in options.keys() - set(valid):
        raise TypeError(f"compile_layers has no option {name!r}. Its options are select, {', '.join(valid)}.")
    example = _example(options.pop("example_inputs", None), options.pop("example_kwargs", None))
    settings, layers = Options(**options), stacks.find_layers(model, select)
    if not layers:
        classes = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
        raise ValueError(
            f"{'select picks no layer' if select else 'there is no stack of layers'} in {type(model).__name__}. "
            f"Name the layers with select=LayerClass, a tuple of classes or a predicate. The model has: {classes}."
        )
    for layer in layers:
        twin.convert(layer, settings)
    if example:
        args, kwargs = example
        _build_ahead(nn.Sequential(*layers) if args and not kwargs else nn.ModuleList(layers), args, kwargs)
    return model


def uncompile(model: Model) -> Model:
    """Undo ``compile_layers`` in place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {model!r:.80}")
    for module in model.modules():
        twin.restore(module)
    return model


def _example(inputs: object, kwargs: object) -> tuple[tuple[object, ...], dict[str, object]] | None:
    if not isinstance(inputs, (tuple, list, torch.Tensor, type(None))):
        raise TypeError(f"example_inputs must be a tuple of arguments or one tensor, not {type(inputs).__name__}")
    if kwargs is not None and not (isinstance(kwargs, dict) and all(isinstance(key, str) for key in kwargs)):
        raise TypeError(f"example_kwargs must be a dict of keyword arguments, not {kwargs!r:.80}")
    if inputs is None and kwargs is None:
        return None
    return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs or ()), dict(kwargs or {})


def _compile_module(module: nn.Module, options: Options) -> nn.Module:
    if not stacks.is_stack(module):
        return twin.make_twin(module, options)
    stack = copy.copy(twin.share_state(module))
    twins = {id(layer): _compile_module(layer, options) for layer in module.children()}
    stack._modules = {name: twins.get(id(layer)) for name, layer in module._modules.items()}
    return stack


def call_for(target: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
    """Return the ``Call`` that a site would get for a call of ``target``, whether or not that is compiled."""
    if isinstance(target, nn.Module):
        if own := twin.own_forward(target):
            return Call(own, None, args, kwargs)
        return Call(twin.uncompiled(twin.original_class(target).forward), target, args, kwargs)
    if args and isinstance(args[0], nn.Module):
        return Call(twin.uncompiled(target), args[0], args[1:], kwargs)
    return Call(twin.uncompiled(target), None, args, kwargs)


def _build_ahead(compiled: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
    """Build for example inputs without running them, and return example inputs for the next layer."""
    site = twin.site_of(compiled)
    if site is None:
        for layer in compiled.children():
            following = _build_ahead(layer, args, kwargs)
            if isinstance(compiled, nn.Sequential) or _same_shape(following, args):
                args = following
        return args
    variant = site.prepare(call_for(compiled, args, kwargs))
    if not (variant and variant.plan.example and args):
        return args
    spec, requires_grad = variant.plan.example
    return graphs.zeros(spec, {}).detach().requires_grad_(requires_grad), *args[1:]


def _same_shape(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return bool(a) and getattr(a[0], "shape", None) == getattr(b[0], "shape", ())


def trace(module: Any, /, *args: Any, **kwargs: Any) -> torch.fx.GraphModule:
    """Return the forward graph of one call, with every tensor that it reads lifted to an input. Nothing is built.

    ``input_paths`` says where each input lives, and ``example_inputs`` holds this call's.
    """
    if not callable(module):
        raise TypeError(f"module must be an nn.Module or a function, not {module!r:.80}")
    with process.importing_compiler():
        from .compiler.graph import listing
        from .compiler.trace import tracer
    call = call_for(module, args, kwargs)
    with process.lock:
        traced = tracer.trace(call, tracer.History(dynamic=False), promote=False, flat=True)
        process.counts["traces"] += 1
        if traced.error is not None:
            raise_eagers_error(call, traced.error)
        plan, name = traced.plan, getattr(module, "__name__", type(module).__name__)
        if plan.fallback:
            raise CompileError(plan.fallback.for_user().message(name))
        if plan.links:
            file, line = next((link.place for link in plan.links if link.place), definition(call.fn))
            raise CompileError(
                f"{name} is more than one graph: {file}:{line} needs Python between two kernels, as a read of a "
                "tensor's value does.\naotmod.compile takes it as it is, and aotmod.explain lists its graphs."
            )
        if (probed := Variant(plan, name).probe(*call)) is MISS:
            raise CompileError(fallbacks.unsteady(call).message(name))
        inputs = probed[len(plan.build_symbols) :]
        return listing.lifted_graph(traced.computations[plan.build], wording.input_paths(plan), inputs)


def compiled_callees(compiled: object) -> Iterator[tuple[str, Site, Callee]]:
    """Yield the name, the site and the ``Callee`` of each compiled layer or function in ``compiled``."""
    if isinstance(compiled, nn.Module):
        parents: dict[int, Site] = {}  # by the id of a module: the site of the nearest compiled one above it
        for name, module in compiled.named_modules():
            forward = twin.original_class(module).forward
            if site := twin.site_of(module) or twin.site_of(forward):
                callee = site.callees.get(id(module)) or site.callees.get(id(twin.own_forward(module)))
                yield name or type(module).__name__, site, callee or Callee()
            elif site := parents.get(id(module)):  # if the parent ran eagerly, this may have been compiled
                if callee := (own := site.child_site(type(module))).callees.get(id(module)):
                    yield name, own, callee
            parents |= {id(child): site for child in module.children() if site}
    elif site := twin.site_of(compiled):
        known = site.callees.get(id(twin.uncompiled(compiled)))
        for callee in [known] if known else list(site.callees.values()) or [Callee()]:
            yield site.title, site, callee
            borrowers = (module() for record in list(callee.borrowers.values()) for module in record.modules)
            for module in {id(module): module for module in borrowers if module is not None}.values():
                if inner := (own := site.child_site(type(module))).callees.get(id(module)):
                    yield type(module).__name__, own, inner


class on_miss:
    """Choose what a call does when no variant fits: "build", "background", "eager" or "raise".

    It takes effect at once, for all threads. As a context manager it restores the earlier mode.
    """

    def __init__(self, mode: str) -> None:
        if mode not in process.MODES:
            raise ValueError(f"mode must be one of {', '.join(map(repr, process.MODES))}, not {mode!r}")
        self._before, process.chosen_mode = process.chosen_mode, mode

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        process.chosen_mode = self._before


def wait(timeout: float | None = None) -> bool:
    """Wait up to ``timeout`` seconds for background builds and the C++ extensions, and tell whether all are done."""
    start = time.monotonic()
    return worker.wait(timeout) and extensions.wait(timeout and max(timeout - (time.monotonic() - start), 0))


@dataclasses.dataclass(frozen=True)
class Stats:
    traces: int = 0
    builds: int = 0
    disk_hits: int = 0
    eager_calls: int = 0


def stats() -> Stats:
    """Return the counts for the whole process, since it began or since ``reset``."""
    return Stats(**process.counts)


def reset() -> None:
    """Forget the counts, and every plan and build in memory. Compiled modules go on working."""
    worker.cancel()
    with process.lock:
        process.reset()
        catalog.reset()
        dispatch.reset()
