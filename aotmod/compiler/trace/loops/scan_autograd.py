"""Cuts a step's joint graph into the bodies of two loop operators: one for the forward, and one for the backward."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from ....plan.constants import digest
from ....plan.ir import Computation, Graph
from ....runtime.run import graphs
from ....runtime.run.loop import STEP_GRAPHS
from ....runtime.torch_api import no_autocast
from ...graph import portable
from ...graph.capture import capture
from ...graph.loops import like
from ...graph.partition import partition
from ...torch_api import symbolic
from ..state.recording import Recording
from ..state.tape import Tensors

Step = Callable[..., Tensors]
PURE_STEP = "Return it from the step, as part of the carry or of y."


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _zeros(shape: Sequence[int], template: torch.Tensor) -> torch.Tensor:
    return torch.zeros(shape, dtype=template.dtype, device=template.device)


def _halves(computation: Computation, own_count: int) -> tuple[Graph, Graph]:
    """Partition the joint graph. What is the same in every step is recomputed in the backward, not saved for each."""
    graph, first = computation.graph, len(computation.graph.hints)
    changing = graphs.stemming_from(graph, range(first, first + own_count))
    nodes = [
        node if index in changing else node._replace(tags=[*node.tags, "recompute"])
        for index, node in graphs.numbered(graph).items()
    ]
    return partition(dataclasses.replace(computation, graph=dataclasses.replace(graph, nodes=nodes)))


def _run(graph: Graph, inputs: list[object], dead: Container[int] = ()) -> list[Any]:
    def run(index: int, node: graphs.Node, values: graphs.Values) -> object:
        if node.operator in ("aten.view.default", "aten._unsafe_view.default"):  # saved tensors have other strides
            node = node._replace(operator="aten.reshape.default")
        value = portable.call_node(node._replace(tags=["frozen"] if "frozen" in node.tags else []), values)
        # A dead value would otherwise be zero times a slope, which may be infinite.
        return _zeros(value.shape, value) if index in dead and isinstance(value, torch.Tensor) else value

    values = graphs.compute(graph, dict(enumerate(inputs)), run=run)
    return [graphs.argument(output, values) for output in graph.outputs]


class _Roles(NamedTuple):
    """Lists, for one backward, the carries and ys that have gradients, and the xs and shared tensors that get them."""

    carries: tuple[int, ...]
    ys: tuple[int, ...]
    xs: tuple[int, ...]
    shared: tuple[int, ...]


class Loop:
    """The step's inputs are the carry, then a slice of each x, then the shared tensors that it closes over."""

    def __init__(
        self, r: Recording, step: Step, carry: Tensors, xs: Tensors, shared: Tensors, tracked: list[bool]
    ) -> None:
        self.symbols, self._serial = r.symbols, len(r.loops.bodies)
        self.is_custom = False  # whether its step has a backward that the user wrote
        self.steps: dict[str, Graph] = {}
        self._backwards: dict[_Roles, Callable[..., Tensors]] = {}
        self.carry_count, self.own_count = len(carry), len(carry) + len(xs)
        inputs = [like(t, flag and torch.is_grad_enabled()) for t, flag in zip(carry, tracked)]
        inputs += [like(x[0], x.requires_grad) for x in xs] + [like(t, t.requires_grad) for t in shared]
        body = lambda *given: list(map(_fresh, step(*given)))
        computation, _, used, _ = capture(body, inputs, self.symbols, prune=False, is_users=True)
        if computation.mutated:
            r.refuse("updates a tensor in place in the step of a scan", PURE_STEP)
        self.differentiable, self.count = computation.differentiable, computation.output_count
        self.known = self._values_of(used)
        self.forward_graph = self.backward_graph = computation.graph
        if self.differentiable:
            self.forward_graph, self.backward_graph = _halves(computation, self.own_count)
        # The backward's saved inputs. It has the xs and the shared tensors anyway, and the rest are stacked for it.
        self.saved = [output[1] - len(used) for output in self.forward_graph.outputs[self.count :]]
        self.stacked = [i for i, place in enumerate(self.saved) if not self.carry_count <= place < len(inputs)]
        self.forward = self._loop(self._forward_body, inputs)

    def _values_of(self, symbols: list[sympy.Symbol]) -> list[torch.SymInt]:
        return [self.symbols.values[list(self.symbols.hints).index(symbol)] for symbol in symbols]

    def _loop(self, body: Step, inputs: Tensors) -> Callable[..., Tensors]:
        with torch.no_grad(), no_autocast():
            computation, _, used, _ = capture(body, list(map(like, inputs)), self.symbols, prune=False)
        serial = [self._serial] if computation.random else []  # or two equal loops would be merged, and draw only once
        key = digest(computation.graph.identity(), str(torch.get_default_dtype()), *serial)
        STEP_GRAPHS[key] = self.steps[key] = computation.graph
        op, symbols = getattr(torch.ops.aotmod.loop, "random" if serial else "default"), self._values_of(used)

        def run(carry: Tensors, xs: Tensors, shared: Tensors, reverse: bool) -> Tensors:
            is_real = type(xs[0]) in (torch.Tensor, torch.nn.Parameter)
            return op(key, list(map(symbolic.hint, symbols)) if is_real else symbols, carry, xs, shared, reverse)

        return run

    def _stemming_from(self, outputs: Iterable[int]) -> set[int]:
        """Return the values of the backward that depend on the gradients of some of the step's outputs."""
        first = len(self.known) + len(self.saved)
        return graphs.stemming_from(self.backward_graph, (first + self.differentiable.index(i) for i in outputs))

    def _forward_body(self, *inputs: torch.Tensor) -> Tensors:
        results = _run(self.forward_graph, [*self.known, *inputs])
        return [*results[: self.count], *(_fresh(results[self.count + i]) for i in self.stacked)]

    def _roles(self, used: set[int]) -> _Roles:
        """Find the roles, given the outputs that have gradients. A carry gets one too if those depend on it."""
        while True:
            reached, results = self._stemming_from(used), self.backward_graph.outputs
            inputs = [i for i, result in enumerate(results) if reached.intersection(graphs.references(result))]
            more = {i for i in inputs if i < self.carry_count and i in self.differentiable} - used
            if not more:
                break
            used = used | more
        carries = {i for i in (*used, *inputs) if i < self.carry_count}
        xs = [i for i in inputs if self.carry_count <= i < self.own_count]
        parts = carries, used - carries, xs, [i for i in inputs if i >= self.own_count]
        return _Roles(*(tuple(sorted(part)) for part in parts))

    def _backward_body(self, roles: _Roles, outputs: Tensors, *args: torch.Tensor) -> Tensors:
        """Run one backward step, whose carry is the carry's gradient and the shared tensors' summed gradients."""
        rest = iter(args)
        incoming, sums = dict(zip(roles.carries, rest)), dict(zip(roles.shared, rest))
        incoming |= zip(roles.ys, rest)
        inputs = dict(zip(range(self.carry_count, self.own_count), rest))
        stacked = dict(zip(self.stacked, rest))
        inputs |= enumerate(rest, self.own_count)
        given = [stacked[i] if i in stacked else inputs[place] for i, place in enumerate(self.saved)]
        for i in self.differentiable:
            shape = outputs[i].shape if i < self.carry_count else outputs[i].shape[1:]
            given.append(incoming[i] if i in incoming else _zeros(shape, outputs[i]))
        dead = self._stemming_from(self.differentiable) - self._stemming_from(incoming.keys() & self.differentiable)
        found = _run(self.backward_graph, [*self.known, *given], dead)
        carried = [torch.zeros_like(incoming[i]) if found[i] is None else _fresh(found[i]) for i in roles.carries]
        carried += [(sums[i] + found[i]).contiguous() for i in roles.shared]
        return carried + [_fresh(found[i]) for i in roles.xs]

    def backward(self, gradients: Sequence[Any], inputs: Tensors, outputs: Tensors, reverse: bool) -> dict[int, Any]:
        roles = self._roles({i for i in self.differentiable if gradients[i] is not None})
        carried = [torch.zeros_like(outputs[i]) if gradients[i] is None else gradients[i] for i in roles.carries]
        carried += [torch.zeros_like(inputs[i]) for i in roles.shared]
        sliced = [*(gradients[i] for i in roles.ys), *inputs[self.carry_count : self.own_count], *outputs[self.count :]]
        shared = inputs[self.own_count :]
        if roles not in self._backwards:  # the first pass runs a backward too, with the same gradients missing
            body = functools.partial(self._backward_body, roles, outputs)
            self._backwards[roles] = self._loop(body, [*carried, *(x[0] for x in sliced), *shared])
        found = self._backwards[roles](carried, sliced, shared, not reverse)
        return dict(zip((*roles.carries, *roles.shared, *roles.xs), found))

    def apply(self, inputs: Tensors, reverse: bool) -> Tensors:
        loop, outputs = self, []

        class Scan(torch.autograd.Function):
            is_plain_loop = not self.is_custom

            @staticmethod
            def forward(ctx: torch.autograd.function.FunctionCtx, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
                parts = inputs[: loop.carry_count], inputs[loop.carry_count : loop.own_count], inputs[loop.own_count :]
                outputs.extend(loop.forward(*parts, reverse))
                ctx.save_for_backward(*inputs[loop.carry_count :])
                ctx.set_materialize_grads(False)
                ctx.mark_non_differentiable(*(outputs[i] for i in range(loop.count) if i not in loop.differentiable))
                return tuple(outputs[: loop.count])

            @staticmethod
            def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
                found = loop.backward(gradients, [*inputs[: loop.carry_count], *ctx.saved_tensors], outputs, reverse)
                return tuple(found.get(i) if ctx.needs_input_grad[i] else None for i in range(len(inputs)))

        return list(Scan.apply(*inputs))
