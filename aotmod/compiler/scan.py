"""Traces a scan's step once, and puts one loop operator into the graph, and one into its backward."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ..plan.constants import digest
from ..plan.model import Graph
from ..plan.paths import cell, contents
from ..runtime import graphs, loop
from . import portable, torch_api
from .capture import capture, is_random
from .containers import StandIn
from .raw import same_objects

if TYPE_CHECKING:
    from .observer import Observer

Tensors = list[torch.Tensor]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]

STEP_GRAPHS: dict[str, Graph] = {}  # for the loop's fake kernel

_PURE = "Return it from the step, as part of the carry or of y."


@torch.library.register_fake("aotmod::loop")
def _fake_loop(key: str, symbols: list[Any], carry: Tensors, xs: Tensors, shared: Tensors, reverse: bool) -> Tensors:
    inputs = [_like(tensor) for tensor in (*carry, *(x[0] for x in xs), *shared)]
    outputs = portable.interpret(STEP_GRAPHS[key], *symbols, *inputs)
    return [*inputs[: len(carry)], *(y.new_empty((xs[0].shape[0], *y.shape)) for y in outputs[len(carry) :])]


def _like(tensor: torch.Tensor, requires_grad: bool = False) -> torch.Tensor:
    return tensor.new_empty(
        tensor.shape, requires_grad=requires_grad and (tensor.is_floating_point() or tensor.is_complex())
    )


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def tracing_scans(observer: Observer) -> Iterator[None]:
    token = loop.tracer.set(lambda *args: _scan(observer, *args))
    try:
        yield
    finally:
        loop.tracer.reset(token)


def _closure_state(function: Any) -> list[Any]:
    """Enough to notice a step that rebinds, or adds to, a variable of the function around it."""
    values = [cell(item) for item in getattr(function, "__closure__", None) or ()]
    containers = (v for v in values if type(v) in (list, dict, set) and not isinstance(v, StandIn))
    return [*values, *(item for container in containers for item in (None, *contents(container)))]


def _scan(observer: Observer, user_step: Any, step: Step, carry: Tensors, xs: Tensors, reverse: bool) -> Tensors:
    """Every pass runs the step on the first slice, to learn what it closes over. Only the first pass traces it."""
    tensors, met = observer.tensors, {}
    with observer.quiet():
        if tensors.swap:
            observer.refuse("scans inside the step of another scan", "Use a Python loop for the inner one.")
        carry, xs = tensors.convert(carry), tensors.convert(xs)
        own = [*map(_fresh, carry), *(_fresh(x[0]) for x in xs)]
        before, writes = _closure_state(user_step), observer.write_count

    def run(inputs: Sequence[torch.Tensor], swap: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
        tensors.swap = swap
        try:
            new_carry, ys = observer.watch(step, list(inputs[: len(carry)]), list(inputs[len(carry) : len(own)]))
            return tensors.convert([*new_carry, *ys])
        finally:
            tensors.swap = None

    with observer.quiet():
        tensors.made = made = {id(tensor): tensor for tensor in own}
        run(own, lambda tensor: tensor if id(tensor) in made else met.setdefault(id(tensor), tensor))
        tensors.made, shared, after = None, list(met.values()), _closure_state(user_step)
        if observer.write_count != writes or not same_objects(before, after):
            observer.refuse("has a side effect in the step of a scan", _PURE)

        def body(*inputs: torch.Tensor) -> Tensors:
            swaps = dict(zip(met, inputs[len(own) :]))
            return list(map(_fresh, run(inputs, lambda tensor: swaps.get(id(tensor), tensor))))

        if not tensors.complete:
            observer.scans.append(_Loop(observer, body, carry, xs, shared))
        observer.scan_count += 1
        return observer.scans[observer.scan_count - 1].apply([*carry, *xs, *shared], reverse)


@dataclass
class _Body:
    key: str
    symbols: list[Any] = field(default_factory=list)

    def loop(self, *args: Any) -> Tensors:
        return torch.ops.aotmod.loop.default(self.key, self.symbols, *args)


class _Loop:
    """The step's joint graph, cut into a forward body that saves what is costly and a backward body."""

    def __init__(
        self, observer: Observer, body: Callable[..., Tensors], carry: Tensors, xs: Tensors, shared: Tensors
    ) -> None:
        self.symbols, self.steps = observer.shapes.symbols, {}
        self.carry_count, self.own_count = len(carry), len(carry) + len(xs)
        training = torch.is_grad_enabled() and any(t.requires_grad for t in (*carry, *xs, *shared))
        inputs = [_like(t, training) for t in carry] + [_like(x[0], x.requires_grad) for x in xs]
        inputs += [_like(t, t.requires_grad) for t in shared]
        computation, _, used, _ = capture(body, inputs, self.symbols, prune=False)
        if computation.mutated:
            observer.refuse("updates a tensor in place in the step of a scan", _PURE)
        self.graph, self.differentiable = computation.graph, computation.differentiable
        self.count = computation.output_count
        self.known = [self._value_of(symbol) for symbol in used]
        self.first = len(used)
        self.saved = self._choose_saved() if self.differentiable else []
        with torch.no_grad(), torch_api.no_autocast():
            inputs = [_like(t) for t in inputs]
            self.forward = self._body(self._forward, inputs)
            if self.differentiable:
                outputs = self._forward(*inputs)
                carried, sliced = self._backward_inputs(outputs[: self.count], inputs, outputs[self.count :])
                self.backward = self._body(
                    self._backward, [_like(t) for t in (*carried, *sliced, *inputs[self.own_count :])]
                )

    def _value_of(self, symbol: Any) -> Any:
        return self.symbols.values[list(self.symbols.hints).index(symbol)]

    def _body(self, function: Callable[..., Tensors], inputs: Tensors) -> _Body:
        computation, _, used, _ = capture(function, inputs, self.symbols, prune=False)
        key = digest(computation.graph.identity(), str(torch.get_default_dtype()))
        STEP_GRAPHS[key] = self.steps[key] = computation.graph
        return _Body(key, [self._value_of(symbol) for symbol in used])

    def _node(self, index: int) -> list[Any] | None:
        position = index - self.first - len(self.graph.inputs)
        return self.graph.nodes[position] if position >= 0 else None

    def _choose_saved(self) -> list[int]:
        """Backward computes views and pointwise operators again. It is given the rest, and the carry."""

        def is_cheap(node: list[Any]) -> bool:
            target = graphs.resolve(node[0])
            if target is operator.getitem:
                return is_cheap(self._node(graphs.operands(node)[0]))  # type: ignore[arg-type]
            pointwise = torch.Tag.pointwise in getattr(target, "tags", [torch.Tag.pointwise])
            return (pointwise or torch_api.is_view(target) or node[0].startswith("aten.sym_")) and not is_random(target)

        needed, saved = set(graphs.references(["list", *self.graph.outputs[self.count :]])), []
        for index in reversed(range(self.first + len(self.graph.inputs) + len(self.graph.nodes))):
            node = self._node(index)
            if index in needed and node and ("backward" in node[3] or is_cheap(node)):
                needed.update(graphs.operands(node))
            elif index in needed and (node or 0 <= index - self.first < self.carry_count):
                saved.append(index)
        return saved

    def _compute(self, given: dict[int, Any], wanted: list[Any]) -> list[Any]:
        values: Any = {**dict(enumerate(self.known)), **given}
        start, needed = self.first + len(self.graph.inputs), set(graphs.references(["list", *wanted]))
        for index in reversed(range(start, start + len(self.graph.nodes))):
            if index in needed and index not in values:
                needed.update(graphs.operands(self.graph.nodes[index - start]))
        for index in sorted(needed - values.keys()):
            name, *rest = self.graph.nodes[index - start]
            is_view = name in ("aten.view.default", "aten._unsafe_view.default")  # saved tensors have other strides
            values[index] = portable.call_node(["aten.reshape.default" if is_view else name, *rest[:2], []], values)
        return [graphs.argument(output, values) for output in wanted]

    def _forward(self, *inputs: torch.Tensor) -> Tensors:
        wanted = [*self.graph.outputs[: self.count], *(["ref", index] for index in self.saved)]
        return list(map(_fresh, self._compute(dict(enumerate(inputs, self.first)), wanted)))

    def _has_gradient(self, position: int) -> bool:
        return self.graph.outputs[self.count + position] is not None

    def _roles(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """The carries and the ys that take gradients, and the xs and shared tensors that get them."""
        given = [i for i in range(self.carry_count, len(self.graph.outputs) - self.count) if self._has_gradient(i)]
        carries = [i for i in range(self.carry_count) if i in self.differentiable or self._has_gradient(i)]
        ys = [i for i in self.differentiable if i >= self.carry_count]
        return carries, ys, [i for i in given if i < self.own_count], [i for i in given if i >= self.own_count]

    def _backward_inputs(self, gradients: Any, inputs: Any, saved: Any) -> tuple[Tensors, Tensors]:
        """The backward loop carries the carry's gradient and the sums for the shared tensors."""
        carries, ys, _, shared = self._roles()
        carried = [gradients[i] for i in carries] + [torch.zeros_like(inputs[i]) for i in shared]
        return carried, [*(gradients[i] for i in ys), *inputs[self.carry_count : self.own_count], *saved]

    def _backward(self, *args: torch.Tensor) -> Tensors:
        carries, ys, xs, shared = self._roles()
        rest, input_count = iter(args), len(self.graph.outputs) - self.count
        incoming, sums = dict(zip(carries, rest)), dict(zip(shared, rest))
        incoming |= zip(ys, rest)
        given = {self.first + input_count + k: incoming[i] for k, i in enumerate(self.differentiable)}
        given |= zip(range(self.first + self.carry_count, self.first + self.own_count), rest)
        given |= zip(self.saved, rest)
        given |= zip(range(self.first + self.own_count, self.first + input_count), rest)
        found = self._compute(given, self.graph.outputs[self.count :])
        outputs = [torch.zeros_like(incoming[i]) if found[i] is None else _fresh(found[i]) for i in carries]
        return outputs + [(sums[i] + found[i]).contiguous() for i in shared] + [_fresh(found[i]) for i in xs]

    def apply(self, inputs: Tensors, reverse: bool) -> Tensors:
        def forward(inputs: Sequence[torch.Tensor]) -> Tensors:
            parts = inputs[: self.carry_count], inputs[self.carry_count : self.own_count], inputs[self.own_count :]
            return self.forward.loop(*map(list, parts), reverse)

        if not self.differentiable:
            with torch.no_grad():
                return forward(inputs)
        scan = self

        class Scan(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
                outputs = forward(inputs)
                ctx.save_for_backward(*inputs[scan.carry_count :], *outputs[scan.count :])
                ctx.mark_non_differentiable(*(outputs[i] for i in range(scan.count) if i not in scan.differentiable))
                return tuple(outputs[: scan.count])

            @staticmethod
            def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
                kept = [*[None] * scan.carry_count, *ctx.saved_tensors]
                carried, sliced = scan._backward_inputs(gradients, kept[: len(inputs)], kept[len(inputs) :])
                outputs = scan.backward.loop(carried, sliced, kept[scan.own_count : len(inputs)], not reverse)
                carries, _, xs, shared = scan._roles()
                found = dict(zip([*carries, *shared, *xs], outputs))
                return tuple(found.get(i) if ctx.needs_input_grad[i] else None for i in range(len(inputs)))

        return list(Scan.apply(*inputs))
