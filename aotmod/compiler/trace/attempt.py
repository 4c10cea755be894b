"""Makes one attempt at a trace: runs ``forward`` once on fake tensors, and captures its tape."""

import functools

import sympy
import torch

from ...plan.errors import Fallback
from ...plan.ir import TensorSpec
from ...plan.plans import CLOCK, ExampleResult, Plan
from ...plan.recipes import Effect, Leaf, Recipe
from ...runtime.call.tensor_guards import overlap
from ...runtime.torch_api import storage_id, version
from ..python.run import run
from ..torch_api import symbolic
from .autograd import checkpoints, custom_functions, leaves
from .emit import capturing, colouring, guards
from .emit.aliases import Aliases
from .emit.linking import Linker
from .emit.results import Results
from .foreign import arrays
from .loops import for_loops
from .ops import data_attribute
from .state import settings
from .state.autograd_graph import autograd_nodes
from .state.choices import Traced
from .state.inputs import has_layout, is_input_node
from .state.recording import Recording
from .state.scalars import Scalar
from .state.segments import Segment
from .state.tape import Tensors

_Captured = tuple[list[sympy.Expr], dict[int, Recipe]]  # the build symbols' expressions, and each tensor's recipe


class Attempt:
    def __init__(self, recording: Recording) -> None:
        self.r, self.reads, self.inputs = recording, recording.vm.reads, recording.inputs
        self.ran = False  # forward has returned
        self.linking = False  # the Linker is running, so one flat graph might avoid a failure
        self.plan = Plan()

    def run(self) -> Traced:
        r = self.r
        with torch.autograd.graph.saved_tensors_hooks(r.saves.pack, lambda t: t), settings.kept(r):
            result = run(r.vm)
        self.ran = True
        results = Results(r, result)
        for_loops.check(r, results.tensors)
        self._check_false_views(results.tensors)
        arrays.check_borrowed(r)
        is_live = any(each.grad_fn is not None and each.grad_fn not in r.saves.freed for each in results.tensors)
        data_attribute.check_rebindings(r, results.tensors, is_live)
        self._find_updates(is_live)
        colouring.separate(r, [*results.tensors, *(self.inputs[read].fake for read in self.plan.copied)])
        symbols, recipes = self._link(results) if r.segments.list else self._capture(results)
        self._check_updates()
        used = {symbol for expr in symbols for symbol in getattr(expr, "free_symbols", ())}
        if needed := {path for symbol, path in r.shapes.outside_graph.items() if symbol in used}:
            r.choices.static |= needed
            r.restart()
        plan = self.plan
        plan.made, plan.effects, plan.result = results.made, plan.effects + results.effects, results.result
        plan.replace_leaves(functools.partial(self._finish, recipes))
        guards.guard_addresses(r.vm, [plan.made, plan.effects, plan.result])
        guards.add_guards(r, plan)
        plan.distinct, plan.example = guards.distinct(r.vm), _example(results)
        plan.build_symbols = [str(r.shapes.to_python(expr)) for expr in symbols]
        return Traced(plan, r.segments.computations)

    def fallback_plan(self, fallback: Fallback) -> Plan:
        """Return a plan with the guards so far, under which a trace would fail again."""
        plan = Plan(copied=self.plan.copied, mutated=self.plan.mutated, overlapping=self.plan.overlapping)
        plan.fallback = fallback
        return guards.add_guards(self.r, plan)

    def _check_false_views(self, results: Tensors) -> None:
        """Make sure that nothing can tell that a graph copies where indexing by a 0-d tensor gives a view."""
        r, visible = self.r, set(map(storage_id, results))
        for base, view, versions, place in r.aliases.false_views:
            if storage_id(view) in visible or versions != (version(base), version(view)):
                if r.choices.index_reads:
                    r.refuse("updates or returns what it has indexed by a 0-d tensor", "Index by a 1-d tensor.", place)
                r.choices.index_reads = True
                r.restart()

    def _find_updates(self, is_live: bool) -> None:
        r = self.r
        for read, entry in self.inputs.items():
            fake = entry.fake
            if not has_layout(fake, entry.size, entry.stride):
                repair = "Use the method that returns a new tensor."
                r.refuse(f"changes the shape of {self.reads.label(read)} in place", repair)
            if version(fake):
                if storage_id(fake) in r.aliases.through_data:
                    self._check_data_update(read, is_live)
                if entry.promoted:
                    r.demote()
                if fake.grad_fn is not None and not is_input_node(fake.grad_fn):
                    self.plan.copied.append(read)

    def _check_data_update(self, read: int, is_live: bool) -> None:
        """Keep an update through ``.data`` in the graph, unless a result ``is_live``: its backward could tell."""
        r, fake = self.r, self.inputs[read].fake
        number, place = r.aliases.through_data[storage_id(fake)]
        if r.choices.data_links:
            if storage_id(fake) not in r.aliases.updated_data:
                r.refuse(f"updates {self.reads.label(read)} through .data", "Use torch.no_grad().", place)
            return
        if is_live or r.is_regional:
            r.choices.data_links = True
            r.restart()
        if number == version(fake):
            self.plan.unversioned.append(read)

    def _check_autograd(self, outputs: list[torch.Tensor]) -> None:
        r, freed = self.r, self.r.saves.freed_among(outputs)
        if not r.autograd.inner_leaves.keys().isdisjoint(map(id, outputs)):
            leaves.link_all(r)
        outputs = [output for output in outputs if output.grad_fn is not None and id(output) not in freed]
        if outputs and not r.grad_mode:
            r.refuse("records gradients although grad mode is off", "Detach what it returns.")
        for output in outputs if r.autograd.inner_leaves else ():  # no graph would make it require grad
            ends = (getattr(node, "variable", None) for node in autograd_nodes([output]) if is_input_node(node))
            if r.autograd.inner_leaves.keys() >= set(map(id, ends)):
                leaves.link_all(r)
        for entry in self.inputs.values():
            if entry.promoted:  # sound only if every output would require grad without it
                behind = (autograd_nodes([output], entry.fake.grad_fn) for output in outputs)
                if not all(any(map(is_input_node, nodes)) for nodes in behind):
                    self.r.demote()

    def _capture(self, results: Results) -> _Captured:
        """Capture the whole call as one graph."""
        r, sources, inputs = self.r, list(self.inputs), list(self.inputs.values())
        owners = {storage_id(entry.fake): (Leaf("read", read), entry.fake) for read, entry in r.inputs.items()}
        with r.symbols.faking():
            aliases = Aliases(r, results.tensors, owners, exact=r.is_regional)
            outputs = [*aliases.take(results.tensors), *(self.inputs[read].fake for read in self.plan.copied)]
        self._check_autograd(outputs)
        user_backwards = custom_functions.record_backwards(r, outputs)
        tape = Segment(r.tapes[0].entries, [], freed=r.saves.freed_among(results.tensors))
        copied = list(map(sources.index, self.plan.copied))
        captured = capturing.capture_segment(r, tape, inputs, copied, results.tensors, aliases)
        r.limit(capturing.forward_size(captured))
        arguments = {index for index, source in enumerate(sources) if r.is_argument(source)}
        capturing.complete_backward(r, captured, inputs, user_backwards, arguments)
        self.plan.build = captured.computation.key()
        r.segments.computations[self.plan.build] = captured.computation
        self.plan.inputs = sources = [sources[index] for index in captured.inputs]
        self.plan.mutated = [sources[index] for index in captured.computation.mutated]
        for output, read in enumerate(self.plan.copied, len(aliases.outputs)):
            self.plan.effects.append(Effect("copy", Leaf("read", read), [Leaf("out", output)]))
        return captured.symbols, aliases.recipes

    def _link(self, results: Results) -> _Captured:
        """Capture the call as a chain, whose links make every in-place update themselves."""
        r = self.r
        r.cut()
        ends = [*results.tensors, *(self.inputs[read].fake for read in self.plan.copied)]
        self._check_autograd(ends)
        colouring.detach_unseen(r, ends)
        custom_functions.record_backwards(r, [*ends, *r.segments.used()])
        self.plan.copied = []
        self.plan.mutated = [read for read, entry in r.inputs.items() if version(entry.fake)]
        self.linking = True
        r.saves.storages -= r.aliases.updated_data  # no version counter shows an update through `.data`
        symbols = Linker(r, [*results.tensors, *results.unbacked]).link(self.plan)
        self.linking = False
        self.plan.layers, self.plan.generators = r.segments.layers, sorted(r.values.generators)
        if self.plan.irreversible and CLOCK in self.plan.generators:
            r.refuse("reads a clock, and branches after updating a tensor that requires grad", "Update a clone.")
        return symbols, {index: Leaf("out", index) for index in range(len(results.tensors))}

    def _check_updates(self) -> None:
        r, written = self.r, dict.fromkeys([*self.plan.mutated, *self.plan.copied])
        if written and r.autograd.checkpoint_place:
            cause = "updates a tensor beside a checkpoint, which would do so twice"
            r.refuse(cause, checkpoints.INSTEAD, r.autograd.checkpoint_place)
        others = [entry.real for read, entry in self.inputs.items() if read not in written]
        self.plan.overlapping = bool(written) and overlap([self.inputs[read].real for read in written], others)
        if self.plan.overlapping:
            r.refuse("updates a tensor that shares memory with another input", "Pass a clone of one of them.")

    def _finish(self, tensors: dict[int, Recipe], leaf: Leaf) -> Recipe:
        """Replace a provisional leaf: a tensor by its recipe, and an expression by its Python source."""
        if leaf.kind == "tensor":
            return tensors[leaf.value].replaced(functools.partial(self._finish, tensors))
        if leaf.kind == "unbacked":
            return Leaf("out", len(tensors) + leaf.value)
        if leaf.kind == "expr":
            return Leaf("expr", leaf.value.name if type(leaf.value) is Scalar else self.r.shapes.to_python(leaf.value))
        return leaf


def _example(results: Results) -> ExampleResult | None:
    if not isinstance(results.result, Leaf) or results.result.kind != "tensor":
        return None
    tensor = results.tensors[results.result.value]
    size, stride = (list(symbolic.hints(numbers)) for numbers in (tensor.shape, tensor.stride()))
    return ExampleResult(TensorSpec(str(tensor.dtype), str(tensor.device), size, stride), tensor.requires_grad)
