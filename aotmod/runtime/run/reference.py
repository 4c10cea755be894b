"""Runs a computation operator by operator, for what its kernels cannot do: rare backward passes, and eager's errors."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...plan.errors import CompileError
from ...plan.ir import Computation, Graph, Region
from .. import torch_api
from ..source import number_symbols
from . import graphs, loop, opaque
from .graphs import Node, Values
from .layout import copy_exactly
from .randomness import States, drawing_from

Steps = dict[str, Graph]
Call = Callable[[Node, Values], Any]

_DONE = ("aten.copy_.default", opaque.EFFECT)  # what the kernels of a forward have done, and must not be done again
_USE_ORIGINAL = "Use the original module for this step."


def forward_only(
    computation: Computation, inputs: Sequence[object], updates: bool = False
) -> list[torch.Tensor] | None:
    """Return the outputs, with eager's random numbers but no effects. Inputs are updated only with ``updates``.

    Return None at the first of the user's operators, which must not run again, or if an output cannot be computed.
    """
    values, graph = dict(enumerate(inputs)), computation.graph
    forward = (item for item in graphs.numbered(graph).items() if "backward" not in item[1].tags)
    skipped = (opaque.EFFECT,) if updates else _DONE
    with torch.no_grad(), torch_api.no_autocast():
        for index, node in forward:
            if node.operator not in _DONE and _is_foreign(node, computation.steps):
                return None
            if node.operator not in skipped and all(used in values for used in graphs.operands(node)):
                values[index] = _on_aten(computation.steps, node, values)
    outputs = ["list", *graph.outputs[: computation.output_count]]
    return graphs.argument(outputs, values) if values.keys() >= set(graphs.references(outputs)) else None


def _is_foreign(node: Node, steps: Steps) -> bool:
    if node.operator in loop.OPERATORS:
        return any(graphs.is_users(inner.operator) for inner in steps[node.args[0]].nodes)
    return graphs.is_users(node.operator)


def partial_backward(
    graph: Graph,
    inputs: list[Any],
    gradient_count: int,
    steps: Steps,
    regions: Sequence[Region] = (),
    call: Call = graphs.call,
    repeat: Callable[..., object] = loop.repeat,
) -> tuple[Any, ...]:
    """Run a graph whose last inputs are gradients, some of them None because their outputs went unused.

    Zeros would not do: they turn an infinite slope into NaN, and give a gradient where eager leaves None.
    """
    symbols, values = number_symbols(inputs[: len(graph.hints)]), dict(enumerate(inputs))
    live: dict[int, bool] = {}  # for each value that stems from gradients: does it stem from a real one?
    for index in range(len(values) - gradient_count, len(values)):
        live[index] = values[index] is not None
        if not live[index]:
            values[index] = graphs.zeros(graph.inputs[index - len(symbols)], symbols)
    ends = {max(i or 0 for i in region["outputs"]): region for region in regions}
    constants: Values = {}
    unreached: dict[int, set[int]] = {}  # for each loop, its results that stem from no real gradient

    def run(index: int, node: Node, values: Values) -> object:
        sources = [live[used] for used in graphs.operands(node) if used in live]
        if node.operator in _DONE and not (any(sources) if sources else "backward" in node.tags):
            return None
        if node.operator in loop.OPERATORS and any(sources) and not all(sources):
            dead, unreached[index] = _dead_in_loop(steps[node.args[0]], node, live)
            if dead:
                live[index], step = True, functools.partial(run_step, steps[node.args[0]], dead=dead, call=call)
                return repeat(step, *(graphs.argument(data, values) for data in node.args[1:]))
        if node.operator == "operator:getitem" and node.args[1] in unreached.get(node.operand(0), ()):
            sources = [False]
        value = _unless_frozen(call, node, values)
        if sources and isinstance(value, (torch.Tensor, tuple, list)):
            live[index] = any(sources)
            if not any(sources) and isinstance(value, torch.Tensor) and value.is_floating_point():
                value = value if 0 in value.stride() else torch.zeros_like(value)
        values[index] = value
        if region := ends.get(index):
            given = [None if i is None else values[i] for i in region["inputs"]]
            outputs = _UserBackward.apply(graph, region, values, constants, *given)
            values.update((i, output) for i, output in zip(region["outputs"], outputs) if i is not None)
        return values[index]

    graphs.compute(graph, values, run=run)
    constants.update((index, _detached(value)) for index, value in values.items() if regions)
    return tuple(
        graphs.argument(output, values) if all(live.get(used, True) for used in graphs.references(output)) else None
        for output in graph.outputs
    )


def _dead_in_loop(step: Graph, node: Node, live: dict[int, bool]) -> tuple[set[int], set[int]]:
    """Return the values of a backward loop's step that stem only from missing gradients, and the unreached outputs.

    Each of its carries is a gradient, or starts from zeros.
    """
    _key, _symbols, initial, xs, *_ = node.args
    first, carry = len(step.hints), list(graphs.references(initial))
    operands = dict(enumerate(graphs.references(initial, xs), first))
    gradients = [place for place, used in operands.items() if used in live or place < first + len(carry)]
    real, outputs = {place for place in gradients if live.get(operands[place])}, [*graphs.references(*step.outputs)]
    while True:
        reached = graphs.stemming_from(step, real)
        if not (more := {first + i for i in range(len(carry)) if outputs[i] in reached} - real):
            break
        real |= more
    dead = graphs.stemming_from(step, gradients).difference(reached, gradients)
    return dead, {index for index, output in enumerate(outputs) if output not in reached}


def run_step(step: Graph, inputs: Sequence[object], dead: Container[int] = (), call: Call = graphs.call) -> list[Any]:
    def run(index: int, node: Node, values: Values) -> object:
        value = _unless_frozen(call, node, values)
        if index in dead and isinstance(value, torch.Tensor):
            return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
        return value

    return graphs.argument(["list", *step.outputs], graphs.compute(step, dict(enumerate(inputs)), run=run))


def _unless_frozen(call: Call, node: Node, values: Values) -> object:
    if "frozen" in node.tags or node.operator == opaque.EFFECT:
        with torch.no_grad():
            return _detached(call(node, values))
    if node.operator == "aten.copy.default" and torch.is_grad_enabled():  # it has no derivative, unlike copy_
        old, new = (graphs.argument(data, values) for data in node.args[:2])
        return copy_exactly(old.detach()).copy_(new)
    return call(node, values)


def _on_aten(steps: Steps, node: Node, values: Values) -> object:
    """Run a node on ATen, even a loop, so that autograd sees each of its steps."""
    if node.operator not in loop.OPERATORS:
        return graphs.call(node, values)
    key, *operands = (graphs.argument(data, values) for data in node.args)
    return loop.repeat(functools.partial(run_step, steps[key]), *operands)


def _detached(value: object) -> object:
    if isinstance(value, (tuple, list)):
        return list(map(_detached, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


class _UserBackward(torch.autograd.Function):
    """Joins a custom ``autograd.Function``'s outputs to its inputs by the nodes that its backward was traced to."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, region: Region, values: Values, constants: Values, *inputs: Any) -> Any:
        ctx.graph, ctx.region, ctx.constants = graph, region, constants
        ctx.set_materialize_grads(False)
        return tuple(None if i is None else values[i].clone() for i in region["outputs"])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        graph, region, values = ctx.graph, ctx.region, dict(ctx.constants)
        places = [*region["gradients"], *[None] * len(gradients)]
        given = [i for i in region["gradients"] if i is not None]
        if len(set(given)) < len(given) or any(g is not None and i is None for g, i in zip(gradients, places)):
            problem = "a double backward needs a part of a custom backward that was not traced"
            raise CompileError(f"{problem}. {_USE_ORIGINAL}")
        for index, gradient in zip(places, gradients):
            if index is not None:  # with the strides that it was traced with
                values[index] = torch.zeros_like(values[index]).add_(0 if gradient is None else gradient)
        for index in graphs.stemming_from(graph, given).difference(given):
            del values[index]
        graphs.compute(graph, values, [i for i in region["results"] if i is not None])
        return None, None, None, None, *(None if i is None else values[i] for i in region["results"])


def differentiable_backward(computation: Computation, inputs: list[Any], gradients: list[Any], states: States) -> Any:
    """Serve ``create_graph=True`` by running the joint graph again from the inputs, with autograd recording."""
    if not all(computation.regions):
        where = (
            "a custom backward in a scan or a rolled loop, or a scan or a Function.apply that an older release stored"
        )
        raise CompileError(f"create_graph=True cannot pass through {where}. {_USE_ORIGINAL}")
    with drawing_from(states):
        graph, steps = computation.graph, computation.steps
        call = functools.partial(_on_aten, steps)
        results = partial_backward(graph, inputs + gradients, len(gradients), steps, computation.regions, call)
    return results[computation.output_count :]
