"""A plan made callable: one generated function that checks, gathers, calls, writes back and returns."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...plan import paths
from ...plan.constants import differs
from ...plan.errors import Fallback
from ...plan.model import Plan
from .. import torch_api
from ..run import randomness, reference, sealed
from ..run.executable import Executable, accepts
from ..source import SIZE_NAMES, as_tuple, identifier, run_source
from . import effect_source, held
from .checks import Learner, overlap
from .guard_source import STEP_HELPERS, GuardWriter

MISS: Any = object()  # what a generated call returns when a guard fails

Generated = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # takes the parts of a Call


class Variant:
    """``call`` runs the plan. ``probe`` only checks it, and returns the inputs that the kernels would get.

    ``call`` needs ``attach`` first: it is given the build only once the guards have been seen to hold.
    """

    def __init__(self, plan: Plan, name: str) -> None:
        self.plan, self.name = plan, name
        self.executable: Executable | None = None
        self.fallback: Fallback | None = None
        self.threads = torch.get_num_threads()  # kernels are built for a thread count; plans are not
        self.changes: list[str] = []  # why the earlier variants did not do
        self.call: Generated = lambda *_: MISS
        self.forget: Callable[[int], None] = lambda owner: None
        self._namespace: dict[str, Any] = {
            **{**STEP_HELPERS, **effect_source.HELPERS, **torch_api.NAMESPACE, **SIZE_NAMES},
            **{"MISS": MISS, "objects": plan.objects, "differs": differs, "overlap": overlap},
            "function_mode_count": torch_api.function_mode_count,
            "dispatch_mode_count": torch_api.dispatch_mode_count,
            "bump_versions": torch_api.bump_versions,
        }
        Learner(self._namespace, {**plan.state, "threads": self.threads}, plan.tensors)
        self._writer = writer = GuardWriter(plan, self._namespace)
        self._inputs = [*plan.build_symbols, *(writer.names[i] + ".clone()" * (i in plan.copied) for i in plan.inputs)]
        self._effects = [] if plan.fallback else list(effect_source.effect_lines(writer))

        stable = held.stable_reads(plan)
        changing = sorted(set(range(len(plan.reads))) - set(stable))
        within = [group for group in plan.distinct if set(group) <= set(stable)]
        guards = [*writer.reads(changing, "return MISS")]
        guards += writer.distinct((group for group in plan.distinct if group not in within), "return MISS")
        guards += writer.tensors()
        used = writer.used_by([*guards, *self._inputs, *self._effects])
        self._exported = [index for index in stable if index in used and index > paths.SELF]
        references = as_tuple(writer.names[index] for index in self._exported)
        gather = [*writer.reads(stable, "return None"), *writer.distinct(within, "return None")]
        self._guards = [
            *writer.state(),
            "references = held(fn, self)",
            "if references is None and (references := gather_again(fn, self)) is None: return MISS",
            f"{references} = references",
            *_attempt(guards, "return MISS"),
        ]
        self.source = _function("gather(fn, self)", [*_attempt(gather, "return None"), f"return {references}"])
        probe = _function("probe(fn, self, args, kwargs)", [*self._guards, f"return [{', '.join(self._inputs)}]"])
        run_source(f"{self.source}\n\n{probe}", name, self._namespace)
        self._namespace.update(held=self._namespace["gather"], gather_again=lambda fn, self: None)
        self.probe: Generated = self._namespace["probe"]

    def fits(self, call: paths.Call) -> bool:
        inputs = self.probe(*call)
        if inputs is MISS or self.executable is None:
            return inputs is not MISS
        return accepts(self.executable.build, inputs[: len(self.plan.build_symbols)])

    def serves(self, fn: Any, owner: Any) -> bool:
        """Whether the guards on the layer itself hold, whatever the arguments."""
        return self._namespace["gather"](fn, owner) is not None

    def attach(self, executable: Executable | None, eagerly: Callable[..., Any]) -> None:
        """``eagerly(error, fn, self, args, kwargs)`` takes over from a fallback plan, and from kernels that raise."""
        self.executable = executable
        self.forget = held.install(self._namespace, self.plan, self._exported)
        self._namespace["eagerly"] = eagerly
        body = ["return eagerly(None, fn, self, args, kwargs)"] if executable is None else self._run(executable)
        function = f"call_{identifier(self.name)}"
        source = _function(f"{function}(fn, self, args, kwargs)", [*self._guards, *body])
        self.call = run_source(source, self.name, self._namespace)[function]
        self.source += f"\n\n{source}"

    @contextlib.contextmanager
    def recording(self, calls: list[tuple[Any, list[Any]]]) -> Iterator[None]:
        """Note the bare forward kernels, and their inputs, on each call."""
        kernels = self._namespace.get("kernels")

        def record(inputs: list[Any]) -> Any:
            assert self.executable and kernels
            calls.append(
                (self.executable.kernels["forward"], [x.detach() if torch.is_tensor(x) else x for x in inputs])
            )
            return kernels(inputs)

        self._namespace["kernels"] = record
        try:
            yield
        finally:
            self._namespace["kernels"] = kernels

    def _run(self, executable: Executable) -> Iterator[str]:
        plan, computation = self.plan, executable.build.computation
        for guard in executable.build.guards():
            renamed = re.sub(r"\bs(\d+)\b", lambda match: plan.build_symbols[int(match[1])], guard)
            if renamed not in plan.conditions:
                yield f"if not ({renamed}): return MISS"
        kernels = executable.run
        if not executable.is_native:
            if plan.state["autocast"]:
                kernels = _within(torch_api.no_autocast, kernels)
            if plan.state["grad mode"] and not computation.differentiable:
                kernels = _within(torch.no_grad, kernels)
        profiled = _within(lambda: torch.profiler.record_function(f"aotmod::{self.name}"), kernels)
        self._namespace.update(kernels=kernels, profiled_kernels=profiled, after_error=self._after_error)
        outputs = as_tuple(f"out{index}" for index in range(computation.output_count))
        if computation.random:
            devices = list(map(torch.device, computation.accelerators()))
            self._namespace["random_state"] = functools.partial(randomness.torch_states, devices)
            yield "before = random_state()"
        yield "try:"
        yield f"    {outputs} = (profiled_kernels if {torch_api.PROFILING} else kernels)([{', '.join(self._inputs)}])"
        yield "except (RuntimeError, IndexError, AssertionError) as error:"
        yield f"    return after_error(error, {'before' if computation.random else '{}'}, fn, self, args, kwargs)"
        if plan.mutated:
            yield f"bump_versions({as_tuple(self._writer.names[index] for index in plan.mutated)})"
        yield from self._effects

    def _after_error(self, error: Exception, before: randomness.States, *call: Any) -> Any:
        """Go back to the random state from before the kernels, and come to eager's error by eager's route."""
        assert self.executable
        if sealed.came_from_effect(error):
            raise error
        computation, after = self.executable.build.computation, randomness.torch_states(before) if before else {}
        randomness.restore(before)
        if not (self.plan.mutated or any(map(sealed.has_effects, (computation.graph, *computation.steps.values())))):
            return self._namespace["eagerly"](error, *call)
        # An eager call would repeat what the kernels have already done.
        if (inputs := self.probe(*call)) is not MISS:
            reference.raise_own_error(computation, inputs)
        randomness.restore(after)
        raise error


def _attempt(lines: list[str], miss: str) -> list[str]:
    """A step that cannot be taken, such as an index past the end, is a miss like any other."""
    return ["try:", *(f"    {line}" for line in lines or ["pass"]), "except Exception:", f"    {miss}"]


def _function(signature: str, body: Iterable[str]) -> str:
    return "\n    ".join([f"def {signature}:", *body]) + "\n"


def _within(context: Callable[[], contextlib.AbstractContextManager[Any]], kernels: Any) -> Any:
    def run(inputs: list[Any]) -> Any:
        with context():
            return kernels(inputs)

    return run
