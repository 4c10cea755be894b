"""One attempt at a trace: runs ``forward`` once, and has AOTAutograd capture its tape."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...plan.model import Computation, Plan, TensorSpec
from ...runtime import torch_api as runtime_api
from ...runtime.call.checks import overlap
from ..graph.capture import Captured, capture
from ..python.run import run
from ..torch_api import symbolic
from . import checkpoints, functions, guards, settings
from .aliases import Aliases
from .inputs import is_input_node
from .recording import Recording
from .results import Results


class Attempt:
    def __init__(self, recording: Recording) -> None:
        self.r, self.reads, self.inputs = recording, recording.m.reads, recording.inputs
        self.ran = False  # forward has returned
        self.copied: list[int] = []  # reads that are updated in place, with a gradient
        self.mutated: list[int] = []
        self.overlapping = False
        self._saved: set[int] = set()  # the storages that eager's autograd would keep

    def run(self) -> tuple[Plan, Computation]:
        r = self.r
        # The fakes keep these hooks where no garbage collector looks, so they must not lead to the user's objects.
        with torch.autograd.graph.saved_tensors_hooks(functools.partial(_note_saved, self._saved), lambda t: t):
            with settings.kept(r):
                result = run(r.m)
            self.ran = True
            results = Results(r, result)
            self._find_updates()
            with r.symbols.faking():
                aliases = Aliases(r, results.tensors)
                outputs = [*aliases.take(results.tensors), *(self.inputs[read].fake for read in self.copied)]
            self._check_autograd(outputs)
            user_backwards = functions.record_backwards(r, outputs)

        with settings.kept(r):
            captured = self._capture(results, aliases)
        inputs = [list(self.inputs)[index] for index in captured.inputs]
        computation = self._complete(captured, inputs, user_backwards)
        copies = [["copy", ["read", read], ["out", len(aliases.outputs) + i]] for i, read in enumerate(self.copied)]
        made, effects, result = self._finish([results.made, copies + results.effects, results.result], aliases.recipes)
        guards.guard_addresses(r.m, [made, effects, result])

        plan, names = self.guards(), r.shapes.names()
        plan.distinct, plan.example = guards.distinct(r.m), _example(results)
        plan.build, plan.build_symbols = computation.key(), [names[symbol] for symbol in captured.symbols]
        plan.inputs, plan.made, plan.effects, plan.result = inputs, made, effects, result
        return plan, computation

    def guards(self) -> Plan:
        plan = guards.guarded_plan(self.r)
        plan.copied, plan.mutated, plan.overlapping = self.copied, self.mutated, self.overlapping
        return plan

    def _find_updates(self) -> None:
        r = self.r
        for tensor, version, place in r.false_views:
            if runtime_api.version(tensor) != version:
                r.refuse("updates in place what it has indexed by a 0-d tensor", "Index by a 1-d tensor.", place)
        for read, entry in self.inputs.items():
            fake = entry.fake
            now, before = (
                list(map(symbolic.expression, n)) for n in ((*fake.shape, *fake.stride()), entry.size + entry.stride)
            )
            if now != before:
                repair = "Use the method that returns a new tensor."
                r.refuse(f"changes the shape of {self.reads.label(read)} in place", repair)
            if runtime_api.version(fake):
                if line := r.through_data.get(runtime_api.storage_id(fake)):
                    r.refuse(
                        f"updates {self.reads.label(read)} through .data", "Update it under torch.no_grad().", line
                    )
                if entry.promoted:
                    r.demote()
                if fake.grad_fn is not None and not is_input_node(fake.grad_fn):
                    self.copied.append(read)

    def _check_autograd(self, outputs: list[torch.Tensor]) -> None:
        outputs = [output for output in outputs if output.grad_fn is not None]
        if outputs and not self.r.grad_mode:
            self.r.refuse("records gradients although grad mode is off")
        for entry in self.inputs.values():
            if entry.promoted:  # sound only if every output would require grad without it
                behind = (functions.autograd_nodes([output], entry.fake.grad_fn) for output in outputs)
                if not all(any(map(is_input_node, nodes)) for nodes in behind):
                    self.r.demote()

    def _capture(self, results: Results, aliases: Aliases) -> Captured:
        r, recorded = self.r, [entry.fake for entry in self.inputs.values()]

        def function(*inputs: torch.Tensor) -> list[torch.Tensor]:
            given = {read: fake.clone() if read in self.copied else fake for read, fake in zip(self.inputs, inputs)}
            replay = r.replay(recorded, list(given.values()))
            replay.run(r.tapes[0])
            return [*aliases.take(replay.value(results.tensors)), *(given[read] for read in self.copied)]

        with r.symbols.faking():
            fakes = {read: entry.new_fake(r.shapes) for read, entry in self.inputs.items()}
            fakes |= {
                read: fakes[read].clone().detach().requires_grad_(fakes[read].requires_grad) for read in self.copied
            }
        return capture(function, list(fakes.values()), r.symbols, prune=True)

    def _complete(self, captured: Captured, inputs: list[int], user_backwards: int) -> Computation:
        r, computation = self.r, captured.computation
        r.limit(sum("backward" not in node[3] for node in computation.graph.nodes))
        if needed := {path for symbol, path in r.shapes.outside_graph.items() if symbol in captured.symbols}:
            r.choices.static |= needed
            r.restart()
        self.mutated = [inputs[index] for index in computation.mutated]
        written = [*self.mutated, *self.copied]
        if written and r.checkpoint_place:
            cause = "updates a tensor beside a checkpoint, which would do so twice"
            r.refuse(cause, checkpoints.INSTEAD, r.checkpoint_place)
        others = [entry.real for read, entry in self.inputs.items() if read not in written]
        self.overlapping = overlap([self.inputs[read].real for read in written], others)
        if self.overlapping:
            r.refuse("updates a tensor that shares memory with another input", "Pass a clone of one of them.")
        if computation.differentiable:
            computation.regions = [
                {role: [captured.numbers.get(name or "") for name in names] for role, names in region.items()}
                for region in r.regions
            ]
            if sum(bool(region["results"]) for region in computation.regions) < user_backwards:
                computation.regions.append({})  # one is a scan's, or left no trace in the graph
            computation.unsaved = [
                position
                for position, read in enumerate(inputs)
                if self.reads.root(read) in ("args", "kwargs") and position not in computation.mutated
                if runtime_api.storage_id(self.inputs[read].fake) not in self._saved
            ]
        computation.settings = [r.state["default dtype"], r.state["deterministic"]]
        computation.steps = {key: body for bodies in r.bodies for key, body in bodies.items()}
        return computation

    def _finish(self, recipe: Any, tensors: dict[int, list[Any]]) -> Any:
        """Put each tensor's own recipe in its place, and write expressions as Python."""
        if not isinstance(recipe, (list, tuple)) or not recipe or recipe[0] == "const":
            return recipe
        if recipe[0] == "tensor":
            return self._finish(tensors[recipe[1]], tensors)
        if recipe[0] == "expr":
            return ["expr", symbolic.to_python(self.r.symbols.simplest(recipe[1]), self.r.shapes.names())]
        return [self._finish(part, tensors) for part in recipe]


def _note_saved(storages: set[int], tensor: torch.Tensor) -> torch.Tensor:
    storages.add(runtime_api.storage_id(tensor))
    return tensor


def _example(results: Results) -> list[Any] | None:
    if results.result[0] != "tensor":
        return None
    tensor = results.tensors[results.result[1]]
    size, stride = (list(symbolic.hints(numbers)) for numbers in (tensor.shape, tensor.stride()))
    return [vars(TensorSpec(str(tensor.dtype), str(tensor.device), size, stride)), tensor.requires_grad]
