"""Traces an ``autograd.Function``, or an operator with a custom backward. Each half runs once, onto a tape of its own.

A *region* says where one lies in the joint graph, so that a double backward can use the user's backward too. It names
the nodes of its ``inputs`` and ``outputs``, of the ``gradients`` that its backward takes and of the ``results``.
"""

import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ....runtime import torch_api as runtime_api
from ....runtime.torch_api import no_autocast
from ...python import protocols
from ...torch_api import fakes, fx
from ...torch_api.fakes import is_fake
from ..ops import operators
from ..state import settings
from ..state.autograd_graph import autograd_nodes, count_user_backwards, has_own_backward
from ..state.inputs import is_input_node
from ..state.recording import Recording
from ..state.tape import Replay, Tape, Tensors, map_leaves, tensors_in

_Optionals = Sequence[torch.Tensor | None]


def record_backwards(r: Recording, outputs: Tensors, given: Iterable[torch.Tensor] = ()) -> int:
    """Run the custom backwards between some tensors and the inputs or ``given``. Return how many there are."""
    ends = [get_gradient_edge(tensor) for tensor in given if tensor.grad_fn is not None]
    outputs = [output for output in outputs if output.grad_fn is not None]
    nodes = list(autograd_nodes(outputs, *(end.node for end in ends)))
    if any(map(has_own_backward, nodes)):
        edges = [*ends, *(GradientEdge(node, 0) for node in nodes if is_input_node(node))]
        with r.backward(is_early=True), r.symbols.faking(), no_autocast():
            with torch.autograd.set_multithreading_enabled(False):
                fakes.run_backward(outputs, [torch.empty_like(output) for output in outputs], edges)
    return count_user_backwards(nodes)


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensors], backward: object, *inputs: torch.Tensor) -> object:
        ctx.run_backward = backward
        return tuple(forward(ctx))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> object:
        return None, None, *ctx.run_backward(ctx.saved_tensors, gradients)


class CustomCall:
    """Records one use of a custom backward. ``forward`` takes the user's ctx, and ``backward`` the gradients too."""

    def __init__(self, r: Recording, forward: Callable[..., Tensors], backward: Callable[..., list[object]]) -> None:
        self.r, self._forward, self._backward = r, forward, backward
        self._context: Any = FunctionCtx()
        self._backwards: dict[tuple[bool, ...], tuple[Tape, _Optionals, object]] = {}  # by the missing gradients
        self._tapes: list[Tape] = []

    def record(self, inputs: Tensors, needs_grad: tuple[object, ...]) -> Tensors:
        self._context.needs_input_grad, self._is_tracked = needs_grad, any(map(_needs_grad, inputs))
        versions = list(map(runtime_api.version, inputs))
        with self.r.symbols.faking():
            outputs = list(_Bridge.apply(self._record_forward, self._record_backward, *inputs))
        updated = {id(tensor) for tensor, before in zip(inputs, versions) if runtime_api.version(tensor) != before}
        if self._is_tracked and updated.difference(map(id, self._marks[1])).intersection(map(id, self._outputs)):
            self.r.refuse("updates an input of a custom Function through .data, and returns it", "Use ctx.mark_dirty.")
        self.r.record(self, (Replay, *inputs), {}, outputs, inner=self._tapes)
        return outputs

    def _record_forward(self, ctx: FunctionCtx) -> Tensors:
        self.r.autograd.forwards += 1
        try:
            with self.r.nested_tape() as self._tape:
                self._outputs = self._forward(self._context)
        finally:
            self.r.autograd.forwards -= 1
        own, wrappers = vars(self._context), self.r.subclasses.wrappers
        self._saved = list(own.get("to_save", ()))
        if self._is_tracked:
            self.r.subclasses.saved |= self.r.subclasses.bases_among(self._saved)
        names = "to_save", "dirty_tensors", "non_differentiable"
        self._marks: list[Any] = [
            [None if id(each) in wrappers else each for each in own.get(name, ())] for name in names
        ]
        if self._is_tracked and any(id(output) in wrappers for output in self._outputs):
            self.r.demote()
            self.r.refuse("makes a tensor subclass that requires grad", "Call the module under torch.no_grad().")
        self._outputs = [output for output in self._outputs if id(output) not in wrappers]
        self._materialize = own.get("materialize_grads", True)
        self._tapes.append(self._tape)
        for tape in (*self.r.tapes[1:], self._tape):
            tape.note(list(tensors_in((self._outputs, self._marks))))
        self._mark(ctx, *self._marks)
        return self._outputs

    def _mark(self, ctx: FunctionCtx, saved: Tensors, dirty: Tensors, non_differentiable: Tensors) -> None:
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*non_differentiable)
        ctx.set_materialize_grads(self._materialize)

    def _record_backward(self, saved: _Optionals, gradients: _Optionals) -> list[object]:
        self._context.saved_tensors = tuple(own if given is None else given for own, given in zip(self._saved, saved))
        with self.r.nested_tape((saved, gradients)) as tape, settings.kept(self.r):
            results = self._backward(self._context, gradients)
        tape.note(list(tensors_in(results)))
        self._tapes.append(tape)
        self._backwards[tuple(gradient is None for gradient in gradients)] = tape, (*saved, *gradients), results
        return results

    @property
    def work(self) -> tuple[object, ...]:
        """Return what must be alike in two calls that do the same."""
        backwards = [([e.work for e in tape.entries], *rest) for tape, *rest in self._backwards.values()]
        return [entry.work for entry in self._tape.entries], self._outputs, self._marks, self._materialize, backwards

    def __call__(self, replay: Replay, *inputs: torch.Tensor) -> Tensors:
        def forward(ctx: FunctionCtx) -> Tensors:
            self._mark(ctx, *replay.run(self._tape, self._marks))
            return replay.value(self._outputs)

        def backward(saved: _Optionals, gradients: _Optionals) -> list[object]:
            if (missing := tuple(gradient is None for gradient in gradients)) not in self._backwards:
                raise NotImplementedError("a custom backward gets other gradients than it was traced with")
            tape, given, results = self._backwards[missing]
            return replay.branch(given, (*saved, *gradients)).run(tape, results)

        outputs = list(_Bridge.apply(forward, backward, *inputs))
        if (node := next((output.grad_fn for output in outputs if output.grad_fn), None)) and fx.graph_being_recorded():
            differentiable = [output if output.grad_fn else None for output in outputs]
            region = {"inputs": _names(inputs), "outputs": _names(differentiable), "gradients": [], "results": []}
            node.register_hook(lambda results, given: region.update(gradients=_names(given), results=_names(results)))
            if not self.r.loops.in_scan:
                self.r.autograd.regions.append(region)
        return outputs


def _names(tensors: _Optionals) -> list[str | None]:
    return [None if tensor is None else fx.node_name(tensor) for tensor in tensors]


def _needs_grad(value: Any) -> bool:
    return is_fake(value) and value.requires_grad and torch.is_grad_enabled()


def apply(r: Recording, cls: type, /, *args: Any, **kwargs: object) -> object:
    """Trace ``torch.autograd.Function.apply``."""
    vm, base = r.vm, torch.autograd.Function
    forward, setup, backward = (vm.call(getattr, cls, name) for name in ("forward", "setup_context", "backward"))
    backward = vm.call(getattr, cls, "vjp") if backward is base.backward else backward
    if setup is not base.setup_context and type(forward) is types.FunctionType:
        bound = inspect.signature(vm.rewritten(forward)).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs:
        r.refuse(f"passes a keyword to {cls.__name__}.apply", "Pass it by position.")
    returned: list[object] = []
    is_plain = lambda value: is_fake(value) and id(value) not in r.subclasses.wrappers
    if any(_needs_grad(arg) and not is_plain(arg) for arg in args):
        r.refuse(f"passes a tensor subclass that requires grad to {cls.__name__}.apply")

    def run_forward(context: FunctionCtx) -> Tensors:
        if setup is base.setup_context:
            returned.append(vm.call(forward, context, *args))
        else:
            returned.append(vm.call(forward, *args))
            vm.call(setup, context, args, returned[0])
        return list(filter(is_fake, _parts(returned[0])))

    def run_backward(context: FunctionCtx, gradients: _Optionals) -> list[object]:
        rest = iter(gradients)
        results = _parts(
            vm.call(backward, context, *(next(rest) if is_plain(p) else None for p in _parts(returned[0])))
        )
        if len(results) < len(args) or any(result is not None for result in results[len(args) :]):
            raise RuntimeError(f"{cls.__name__}.backward returns an incorrect number of gradients")
        return [result for arg, result in zip(args, results) if is_plain(arg)]

    call = CustomCall(r, run_forward, run_backward)
    outputs = iter(call.record(list(filter(is_plain, args)), tuple(map(_needs_grad, args))))
    parts = [next(outputs) if is_plain(part) else part for part in _parts(returned[0])]
    return tuple(parts) if isinstance(returned[0], tuple) else parts[0]


def _parts(result: object) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


def call_operator(r: Recording, op: object, /, *args: object, **kwargs: object) -> object:
    """Trace an operator of ``torch.ops`` or ``torch.library``. Its kernels are opaque, but its backward is traced."""
    vm, rules = r.vm, runtime_api.operator_rules(op)[1]
    for index, rule in enumerate(rules):
        if rule is not None:
            vm.outside.access(vm.reads.take(vm.outside.origin(op), "rules"), "index", index)  # type: ignore[arg-type]
    setup, backward = rules[1:] or (None, None)
    if backward is None:
        with r.nested_tape() as tape:
            result = r.operate(op, *args, **kwargs)
        nodes = {tensor.grad_fn for tensor in tensors_in(result)} - {t.grad_fn for t in tensors_in((args, kwargs))}
        function = next(filter(None, map(fakes.function_of, nodes)), None)
        if function is None or rules[1:]:
            for entry in tape.entries:
                r.append(entry)
            return result
        if not (rule := fakes.registered_rule(function)):
            repair = "Give it one with torch.library.register_autograd."
            r.refuse(f"calls {op}, whose backward aotmod cannot find", repair)
        setup, backward = rule
    if not any(map(_needs_grad, tensors_in(operators.operand(r, (args, kwargs))))):
        return r.operate(op, *args, **kwargs)
    return _differentiate(r, op, setup, backward, *fakes.bind_to_schema(op, *operators.operand(r, (args, kwargs))))


def _differentiate(r: Recording, op: object, setup: object, backward: object, args: Any, named: dict[str, Any]) -> Any:
    vm, returned = r.vm, []

    def run_forward(context: FunctionCtx) -> Tensors:
        returned.append(r.operate(op, *args, **named))
        if setup is not None:
            extra = {"keyword_only_inputs": named} if named else {}
            vm.call(setup, ctx=context, inputs=args, output=returned[0], **extra)
        return list(tensors_in(returned[0]))

    def run_backward(context: FunctionCtx, gradients: _Optionals) -> list[object]:
        rest = iter(gradients)
        given = map_leaves(lambda output: next(rest) if is_fake(output) else None, returned[0])
        results = _parts(vm.call(backward, context, *_parts(given)))
        found: list[object] = []
        for arg, result in zip(args, (*results, *[None] * len(args))):
            count = len(list(tensors_in(arg)))
            found += [result] * count if is_fake(arg) or result is None else list(protocols.iterate(vm, result))[:count]
        return found

    needs = [[_needs_grad(item) for item in arg] if type(arg) is list else _needs_grad(arg) for arg in args]
    outputs = iter(CustomCall(r, run_forward, run_backward).record(list(tensors_in(args)), tuple(needs)))
    return map_leaves(lambda output: next(outputs) if is_fake(output) else output, returned[0])
