"""Finds the real value of a fake tensor, by replaying the segments and links so far on copies of the inputs."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ....plan.constants import is_constant
from ....plan.ir import Computation
from ....plan.plans import Link
from ....runtime import torch_api as runtime_api
from ....runtime.chain import links
from ....runtime.run import graphs, loop, opaque, randomness, reference
from ....runtime.run.layout import copy_exactly
from ...torch_api import fakes
from ..state import settings
from ..state.features import RealTensors
from ..state.recording import Recording
from ..state.scalars import value_of
from ..state.segments import PendingLink, Segment
from ..state.tape import Replay, Tape, tensors_in
from . import real_loops

SHARED_BYTES = 1 << 20  # a larger parameter is copied only if it is seen to be updated


class _OnlyTorch(runtime_api.QuietMode):
    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if str(func) in loop.OPERATORS:
            with self:
                return loop.repeat(functools.partial(reference.run_step, loop.STEP_GRAPHS[args[0]]), *args[1:])
        if graphs.is_users(str(func)):
            raise _Foreign
        return func(*args, **(kwargs or {}))


class _Foreign(Exception):
    """The replay has reached a custom operator, which may have any side effect."""


def real(r: Recording, values: object) -> Any:
    """Return this call's real values of numbers, and of tensors that finished segments and links have made or taken."""
    updated = {source for source, entry in r.inputs.items() if runtime_api.version(entry.fake)}
    if r.values.real is None or not r.values.real.shared.isdisjoint(updated):
        r.values.real = RealTensors(
            Replay(r.replay_places, functools.partial(_real_value, {})), randomness.states(randomness.in_use())
        )
    state = r.values.real
    for source, entry in r.inputs.items():
        if source not in state.bound:
            tensor = entry.real.detach()
            if type(entry.real) is torch.nn.Parameter and tensor.nbytes > SHARED_BYTES and source not in updated:
                state.shared.add(source)
            else:
                tensor = copy_exactly(tensor)
            if r.saves.has_backward and entry.requires_grad:
                with torch.enable_grad():
                    tensor = tensor.requires_grad_() if entry.real.is_leaf else copy_exactly(tensor.requires_grad_())
            state.replay.bind([entry.fake], [tensor])
            state.bound.add(source)
    with running(r):
        for items in real_loops.grouped(r.segments.list[state.done :]):
            if items[1:]:
                real_loops.RealLoops(r, functools.partial(_run, r)).repeat(state.replay, items)
            else:
                _run(r, state.replay, *items)
        state.done = len(r.segments.list)
        return state.replay.value(values)


def _real_value(copies: dict[int, object], symbol: object) -> object:
    """Return a symbol's value in this call. Each replay has its own copy of an array or a generator."""
    if is_constant(value := value_of(symbol)):
        return value
    return copies[id(symbol)] if id(symbol) in copies else copies.setdefault(id(symbol), copy.deepcopy(value))


def _seeds(link: PendingLink) -> bool:
    return not link.results and any(type(getattr(each, "value", None)) is torch.Generator for each in link.operands)


@contextlib.contextmanager
def running(r: Recording) -> Iterator[None]:
    """Run a block on real tensors. It draws the numbers that the call will draw, and an error in it is the user's."""
    assert r.values.real
    drawn = r.values.real.random if r.draws else {}
    try:
        with fakes.without_autocast_cache(), randomness.drawing_from(drawn), _OnlyTorch(), fakes.without_saving_hooks():
            yield
            drawn.update(randomness.states(drawn))
    except _Foreign:
        cause = "reads a value after a custom operator, which a trace must not run"
        r.refuse(cause, "Compile the code before that line and the code after it apart.")
    except Exception as error:
        r.values.real.error = error
        r.frames.abort(error)


def _run(r: Recording, replay: Replay, item: PendingLink | Segment) -> None:
    with settings.as_at_start(r):
        if isinstance(item, Segment):
            replay.run(Tape([*item.settings, *item.entries]))
        elif made := list(tensors_in(item.results)):
            replay.bind(made, _results(r, item, replay.value(item.operands)))
        elif item.operation in r.segments.computations or item.operation in links.FLAGS or _seeds(item):
            _results(r, item, replay.value(item.operands))


def _results(r: Recording, item: PendingLink, operands: list[object]) -> Sequence[object]:
    if (computation := r.segments.computations.get(item.operation)) is None:
        return links.kernels_of(Link(item.operation, [], item.source))(operands)
    return _Layer.apply(computation, *operands)


class _Layer(torch.autograd.Function):
    """Runs a repeated child on real tensors. Its backward runs its forward again."""

    @staticmethod
    def forward(ctx: Any, computation: Computation, *operands: object) -> tuple[torch.Tensor, ...]:
        ctx.computation, ctx.random = computation, randomness.states(randomness.in_use()) if computation.random else {}
        ctx.operands = [each.detach() if torch.is_tensor(each) else each for each in operands]
        results = reference.forward_only(computation, list(operands), updates=True)
        if results is None or opaque.has_effects(computation.graph):
            raise _Foreign
        results = [result.detach() for result in results]
        ctx.mark_non_differentiable(*(t for i, t in enumerate(results) if i not in computation.differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        computation = ctx.computation
        given = [gradients[index] for index in computation.differentiable]
        found = reference.differentiable_backward(computation, ctx.operands, given, ctx.random)
        return *[None] * (1 + len(computation.graph.hints)), *found
