"""Makes a plan from one call."""

from __future__ import annotations

import collections
import contextlib
import copy
import logging
import traceback
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ...plan import paths
from ...plan.constants import encode
from ...plan.errors import Fallback
from ...plan.model import Computation, Plan, TensorRead, TensorSpec
from ...runtime import torch_api as runtime_api
from ...runtime.call.checks import current_state, overlap
from ...runtime.call.describe import describe
from ...runtime.run.randomness import same_random_state
from ..graph import portable
from ..graph.capture import Captured, capture
from ..torch_api import fakes as fakes_api
from ..torch_api import symbolic as symbolic_api
from .aliases import Aliases, autograd_nodes, count_user_backwards
from .attributes import MODULE_FIELDS
from .failure import MOVE_OUT, REGISTER, Choices, Restart, Unsupported
from .observer import Observer
from .results import Results
from .scan import tracing_scans
from .shapes import History
from .tensors import is_input_node

log = logging.getLogger("aotmod")

_INTERNAL = {*MODULE_FIELDS, "__globals__", "__kwdefaults__"}  # containers whose identity nobody asks about


class Traced:
    """The plan for one call, and its computation unless it is a fallback. ``error`` is what ended the trace, if
    that may be the user's own mistake."""

    def __init__(self, call: tuple[Any, ...], history: History, promote: bool) -> None:
        self.computation: Computation | None = None
        self.error: Exception | None = None
        state = current_state()
        choices = Choices(promote, changing=any(".size(" in path for path in history.varying))
        while True:
            attempt = _Attempt(Observer(call, history, choices), state)
            try:
                with attempt.observer, _tracing_state(), tracing_scans(attempt.observer):
                    self.plan, self.computation = attempt.run()
                self.inputs = [attempt.reads.values[read] for read in self.plan.inputs]
                return
            except Restart:
                continue
            except (Unsupported, Exception) as failure:
                log.debug("an attempt at a trace failed", exc_info=True)
                if attempt.simplify(failure):
                    continue
                self.error = failure if isinstance(failure, Exception) else None
                self.plan = attempt.fallback_plan(failure)
                return
            finally:
                attempt.observer.release()


def raise_eagers_error(call: tuple[Any, ...], error: Exception) -> None:
    """Where ``forward`` must not run for real, run it on copies, to learn whether the mistake is the user's."""
    try:
        fn, (owner, args, kwargs) = call[0], copy.deepcopy(call[1:])
    except Exception:
        raise error from None
    with same_random_state():
        fn(*([] if owner is None else [owner]), *args, **kwargs)


@contextlib.contextmanager
def _tracing_state() -> Iterator[None]:
    """Inference mode is traced as no_grad, which keeps track of views. Autocast must not cache a fake."""
    grad, caching = torch.is_grad_enabled() and not torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    unlogged = mock.patch.object(fakes_api.FAKE_TENSOR_LOG, "disabled", True)  # eager will raise the user's error
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(grad), unlogged:
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)


class _Attempt:
    def __init__(self, observer: Observer, state: dict[str, Any]) -> None:
        self.observer, self.state = observer, state
        observer.was_inference = state["inference mode"]
        self.reads, self.inputs = observer.reads, observer.tensors.inputs
        self.copied: list[int] = []
        self.mutated: list[int] = []
        self.overlapping = False
        self.user_backwards = 0
        self.saved: set[int] = set()  # the storages that eager's autograd would keep

    def run(self) -> tuple[Plan, Computation]:
        """A first pass on plain fakes finds the inputs and the aliases. Then AOTAutograd makes two more."""
        observer, tensors = self.observer, self.observer.tensors
        with observer.shapes.symbols.faking(), torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda t: t):
            results = observer.run_pass(None, lambda result: Results(observer, result))
            if current_state() != {**self.state, "inference mode": False, "grad mode": self._grad_mode()}:
                observer.refuse("changes one of torch's global settings", MOVE_OUT)
            self._find_updates()
            aliases = Aliases(observer, results.tensors)
            self._check_autograd([*aliases.take(results.tensors), *(tensors.fakes[read] for read in self.copied)])
            unsaved = {read for read, fake in tensors.fakes.items() if runtime_api.storage_id(fake) not in self.saved}
            example = self._example(results)
            fakes = [tensors.new_fake(entry) for entry in self.inputs.values()]
            fakes = [
                fake.clone().detach().requires_grad_(fake.requires_grad) if read in self.copied else fake
                for read, fake in zip(self.inputs, fakes)
            ]

        def graph_function(*inputs: torch.Tensor) -> list[torch.Tensor]:
            given = {read: fake.clone() if read in self.copied else fake for read, fake in zip(self.inputs, inputs)}
            again = observer.run_pass(given, lambda result: Results(observer, result))
            if self._finish(again.structure(), {}) != self._finish(results.structure(), {}):
                observer.refuse("gives a different result each time it runs", MOVE_OUT)
            return [*aliases.take(again.tensors), *(given[read] for read in self.copied)]

        captured = capture(graph_function, fakes, observer.shapes.symbols, prune=True)
        inputs = [list(self.inputs)[index] for index in captured.inputs]
        computation = self._complete(captured, inputs, unsaved)

        copies = [["copy", ["read", read], ["out", len(aliases.outputs) + i]] for i, read in enumerate(self.copied)]
        made, effects, result = self._finish([results.made, copies + results.effects, results.result], aliases.recipes)
        self._guard_ids([made, effects, result])
        plan, names = self._guards(), observer.shapes.names()
        plan.build, plan.build_symbols = computation.key(), [names[symbol] for symbol in captured.symbols]
        plan.inputs, plan.made, plan.effects, plan.result, plan.example = inputs, made, effects, result, example
        return plan, computation

    def _grad_mode(self) -> bool:
        return self.state["grad mode"] and not self.state["inference mode"]

    def _note_saved(self, tensor: torch.Tensor) -> torch.Tensor:
        with fakes_api.without_function_modes():
            self.saved.add(runtime_api.storage_id(tensor))
        return tensor

    def _find_updates(self) -> None:
        observer = self.observer
        if any(runtime_api.version(tensor) != version for tensor, version in observer.tensors.false_views):
            observer.refuse("updates in place what it has indexed by a 0-d tensor", "Index by a 1-d tensor.")
        for read, fake in observer.tensors.fakes.items():
            entry = self.inputs[read]
            layouts = [
                list(map(symbolic_api.expression, n))
                for n in ((*fake.shape, *fake.stride()), entry.size + entry.stride)
            ]
            if layouts[0] != layouts[1]:
                observer.refuse(
                    f"changes the shape of {self.reads.label(read)} in place",
                    "Use the method that returns a new tensor.",
                )
            if runtime_api.version(fake):
                if runtime_api.storage_id(fake) in observer.tensors.through_data:
                    observer.refuse(
                        f"updates {self.reads.label(read)} through .data", "Update it under torch.no_grad()."
                    )
                if entry.promoted:
                    self._demote()
                if fake.grad_fn is not None and not is_input_node(fake.grad_fn):
                    self.copied.append(read)

    def _demote(self) -> None:
        self.observer.choices.promote = False
        raise Restart

    def _check_autograd(self, outputs: list[torch.Tensor]) -> None:
        observer = self.observer
        outputs = [output for output in outputs if output.grad_fn is not None]
        if outputs and not self._grad_mode():
            observer.refuse("records gradients although grad mode is off", MOVE_OUT)
        for read, entry in self.inputs.items():
            if entry.promoted:  # sound only if every output would require grad without it
                own = observer.tensors.fakes[read].grad_fn
                if not all(any(map(is_input_node, autograd_nodes([output], own))) for output in outputs):
                    self._demote()
        self.user_backwards = count_user_backwards(autograd_nodes(outputs))
        if self.user_backwards:  # run them once, to see what they read
            leaves = [node for node in autograd_nodes(outputs) if is_input_node(node)]
            if any(type(getattr(node, "variable", None)) in (torch.Tensor, torch.nn.Parameter) for node in leaves):
                observer.refuse("passes an outer tensor to a stored Function.apply", "Call it as Class.apply(...).")
            edges = [torch.autograd.graph.GradientEdge(node, 0) for node in leaves]
            gradients = [torch.empty_like(output) for output in outputs]
            observer.in_backward = True
            with torch.autograd.set_multithreading_enabled(False):
                observer.watch(fakes_api.run_backward, outputs, gradients, edges)
            observer.in_backward = False
            if problem := observer.raw.finish():
                raise Unsupported(problem)

    def _example(self, results: Results) -> list[Any] | None:
        if results.result[0] != "tensor":
            return None
        tensor = results.tensors[results.result[1]]
        size, stride = (list(map(symbolic_api.hint, numbers)) for numbers in (tensor.shape, tensor.stride()))
        return [vars(TensorSpec(str(tensor.dtype), str(tensor.device), size, stride)), tensor.requires_grad]

    def _complete(self, captured: Captured, inputs: list[int], unsaved: set[int]) -> Computation:
        observer, computation = self.observer, captured.computation
        if needed := {path for symbol, path in observer.shapes.outside_graph.items() if symbol in captured.symbols}:
            observer.choices.static |= needed
            raise Restart
        self.mutated = [inputs[index] for index in computation.mutated]
        written = [*self.mutated, *self.copied]
        if written and observer.frames.checkpointed:
            observer.refuse(
                "updates a tensor beside a checkpoint, which would do so twice",
                "Checkpoint the compiled layer instead.",
            )
        others = [entry.real for read, entry in self.inputs.items() if read not in written]
        self.overlapping = overlap([self.inputs[read].real for read in written], others)
        if self.overlapping:
            observer.refuse("updates a tensor that shares memory with another input", "Pass a clone of one of them.")
        if computation.differentiable:
            computation.regions = [
                {role: [captured.numbers.get(name or "") for name in names] for role, names in region.items()}
                for region in observer.regions.found
            ]
            if sum(bool(region["results"]) for region in computation.regions) < self.user_backwards:
                computation.regions.append({})  # one went unseen
            is_argument = (read in unsaved and self.reads.root(read) in ("args", "kwargs") for read in inputs)
            computation.unsaved = [i for i, yes in enumerate(is_argument) if yes and i not in computation.mutated]
        computation.settings = [self.state["default dtype"], self.state["deterministic"]]
        computation.steps = {key: step for scan in observer.scans for key, step in scan.steps.items()}
        return computation

    def _finish(self, recipe: Any, tensors: dict[int, list[Any]]) -> Any:
        """Put each tensor's own recipe in its place, and write expressions as Python."""
        if not isinstance(recipe, (list, tuple)) or not recipe or recipe[0] == "const":
            return recipe
        if recipe[0] == "tensor" and tensors:
            return self._finish(tensors[recipe[1]], tensors)
        if recipe[0] == "expr":
            shapes = self.observer.shapes
            return ["expr", symbolic_api.to_python(shapes.symbols.simplest(recipe[1]), shapes.names())]
        return [self._finish(part, tensors) for part in recipe]

    def _guard_ids(self, recipes: Any) -> None:
        """An object's id matters only if it was kept, or looked up, or compared with something that was read."""
        text = repr([recipes, [(read.arg, read.expect) for read in self.reads.list]])
        for address, read in self.observer.builtins.ids.items():
            if str(address) in text:
                self.reads.constant(read, "id")

    def _guards(self) -> Plan:
        shapes, names = self.observer.shapes, self.observer.shapes.names()
        grad_matters = self._grad_mode() or self.observer.tensors.asked_requires_grad
        tensors = [
            TensorRead(
                read,
                portable.tensor_spec(entry.real, entry.size, entry.stride, names),
                type(entry.real) is torch.nn.Parameter,
                entry.requires_grad if grad_matters and not entry.promoted else None,
            )
            for read, entry in self.inputs.items()
        ]
        return Plan(
            state={name: value for name, value in self.state.items() if name != "threads"},
            reads=self.reads.list,
            tensors=tensors,
            distinct=self._distinct(),
            symbols={name: shapes.sources[symbol] for symbol, name in names.items()},
            conditions=shapes.symbols.conditions(names),
            seen=shapes.seen,
            varying=sorted(shapes.varying),
            copied=self.copied,
            mutated=self.mutated,
            overlapping=self.overlapping,
            unrolled=shapes.unrolled(),
            objects=self.reads.objects,
        )

    def _distinct(self) -> list[list[int]]:
        """Objects that were different, and alike enough that the other guards would let them be the same."""
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        for read in sorted(self.reads.first.values()):
            value, entry = self.reads.values[read], self.reads.list[read]
            kind = type(value)
            if issubclass(kind, type):
                groups[describe(value)].append(read)
            elif entry.guard in ("", "kind") and entry.step != "vars" and str(entry.arg) not in _INTERNAL:
                groups[id(value.__code__) if kind is types.FunctionType else kind].append(read)
        return [group for group in groups.values() if len(group) > 1]

    def simplify(self, failure: BaseException) -> bool:
        """Give up one thing that may have caused the failure. False if there is nothing left to give up."""
        choices, sources = self.observer.choices, self.observer.shapes.sources.values()
        if any(entry.promoted for entry in self.inputs.values()):
            choices.promote = False
        elif isinstance(failure, Exception) and any(source[1] == "value" for source in sources):
            choices.symbolic_ints = False
        elif isinstance(failure, Exception) and sources:
            choices.symbolic_sizes = False
        else:
            return False
        return True

    def fallback_plan(self, failure: BaseException) -> Plan:
        """The guards gathered so far: while they hold, tracing again would fail again."""
        frames = self.observer.frames
        for index, read in enumerate(self.reads.list):  # but not on what the eager call itself is about to change
            if read.parent in self.observer.raw.unguarded and read.step not in paths.ROOTS:
                self.observer.raw.unguarded.add(index)
                read.step, read.arg, read.guard, read.expect = "nothing", encode(None), "", None
            elif (
                read.guard == "same"
                and read.expect in self.observer.raw.unguarded
                and self.reads.list[read.expect].step == "nothing"
            ):
                read.guard, read.expect = "", None
        for index in [index for index in self.inputs if self.reads.list[index].step == "nothing"]:
            del self.inputs[index]
        plan = self._guards()
        plan.distinct = []
        if isinstance(failure, Unsupported):
            plan.fallback = failure.fallback
        elif frames.native or "data pointer" in str(failure):
            plan.fallback = Fallback(
                f"passes a tensor to the extension function {frames.native}", REGISTER, *frames.place
            )
        else:
            summary = traceback.format_exception_only(failure)[-1].splitlines()[0][:200]
            plan.fallback = Fallback(f"cannot be traced ({summary})", "Compile the layers inside.", *frames.place)
        return plan
