"""Checks a build, forward and backward, against its graph as ATen runs it."""

import ctypes
import dataclasses
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ....plan.builds import NO_ROOM, TOO_LARGE, Build, Verdict
from ....plan.errors import log, summary
from ....plan.ir import Argument, Computation, Graph
from ....runtime import torch_api
from ....runtime.native.target import address_of
from ....runtime.run import graphs
from ....runtime.run.autograd import differentiable
from ....runtime.run.executable import load_programs
from ....runtime.run.graphs import Kernels
from ...torch_api import fx, isolation
from . import tolerance
from .mock_ops import MockOps
from .tolerance import Results
from .trials import Trial, Trials, is_inexact, widened

SECONDS = 3  # after this long, no further trial of a graph begins
MAX_COPIED = 1 << 30  # bytes: of the tensors that a graph updates, and of all its inputs when they are made float64
MIN_TRIMMED = 1 << 20  # bytes of inputs

_WIDER = {"float16": "float64", "bfloat16": "float64", "float32": "float64", "complex64": "complex128"}


class Disagreement(Exception):
    """Says that kernels differ from ATen. ``wrong`` and ``right`` are the numbers of values in the graph."""

    def __init__(self, what: str, graph: Graph, wrong: set[int], right: set[int]) -> None:
        super().__init__(what)
        self.graph, self.wrong, self.right = graph, wrong, right


def check(build: Build, graph: Graph, inputs: Sequence[object]) -> Verdict:
    """Return the verdict, or raise ``Disagreement``. ``graph`` is the computation's, with the build's step keys."""
    computation = dataclasses.replace(build.computation, graph=graph)
    kernels = {name: make() for name, make in load_programs(build).items()}
    run = differentiable(build, kernels) if computation.differentiable else kernels["forward"]
    is_ours = build.engine == "llvm"
    subjects = [_Subject(computation, run, inputs, build.guards(), is_ours)]
    for name, step in sorted(build.steps.items()):
        subjects.append(_Subject(Computation(step.graph), kernels[name], (), step.guards, is_ours))
    for device in computation.accelerators():
        torch.accelerator.synchronize(device)
    # A thread of its own has none of the caller's modes and hooks, and any threads that it starts end with it.
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        obstacle = pool.submit(_first_obstacle, subjects).result()
    if sum(each.nbytes for each in inputs if isinstance(each, torch.Tensor)) > MIN_TRIMMED:
        _trim_heap()
    log.info("checking took %.2f s", time.perf_counter() - start)
    return Verdict("unchecked", obstacle) if obstacle else Verdict("agrees")


def _trim_heap() -> None:
    """Give back the memory of a check's copies of the weights, which glibc would keep."""
    if address := address_of("malloc_trim"):
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(address)(0)


def _first_obstacle(subjects: "list[_Subject]") -> str:
    """Check all subjects. A backward stays on this thread: autograd's GPU thread may be waiting for this build."""
    with torch.autograd.set_multithreading_enabled(False), isolation.isolated():
        return next(filter(None, [subject.check() for subject in subjects]), "")


class _Subject:
    """Checks one graph. Our own kernels ``must_refuse`` inputs that ATen refuses; Inductor's might crash on them."""

    def __init__(
        self, computation: Computation, kernels: Kernels, inputs: Sequence[object], guards: list[str], must_refuse: bool
    ) -> None:
        self._must_refuse = must_refuse
        self._computation, self._graph, self._kernels = computation, computation.graph, kernels
        self._trials = Trials(self._graph, inputs, guards, computation.mutated)
        self._mutated, self._nodes = set(computation.mutated), graphs.numbered(self._graph)
        self._aten = graphs.to_kernels(self._graph, "reference")

    def check(self) -> str:
        """Return the reason why no check was possible, or an empty string."""
        sizes = list(self._trials.bytes(self._graph.hints))
        if sum(sizes[index] for index in self._mutated) > MAX_COPIED:
            return TOO_LARGE
        deadline, checked = time.perf_counter() + SECONDS, False
        try:
            for compared in map(self._try, self._trials):  # each trial is freed before the next is made
                checked |= compared
                if checked and time.perf_counter() > deadline:
                    break
        except torch.OutOfMemoryError:
            return "" if checked else NO_ROOM
        return "" if checked else "ATen raised an error on all the inputs that were tried"

    def _try(self, trial: Trial) -> bool:
        """Run one trial, and tell whether the kernels could be compared with ATen."""
        if (wanted := self._reference(trial, self._aten)) is not None:
            self._compare(trial, wanted)
        elif self._must_refuse:
            self._expect_refusal(trial)
        return wanted is not None

    def _reference(self, trial: Trial, aten: Kernels, poison: bool = False) -> Results | None:
        try:
            return self._observe(trial.inputs(self._mutated), lambda inputs: aten(list(inputs)), MockOps(poison))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # such as an index out of range
            log.debug("ATen refuses %s", trial.name, exc_info=True)
            return None

    def _expect_refusal(self, trial: Trial) -> None:
        outputs = {("output", index): output for index, output in enumerate(self._graph.outputs)}
        try:
            self._observe(trial.inputs(self._mutated), lambda inputs: self._run_kernels(inputs, outputs), MockOps())
        except Exception:
            return
        raise Disagreement(f"raised no error where ATen does, on {trial.name}", self._graph, set(self._nodes), set())

    def _observe(self, inputs: list[Any], run: Kernels, mock_ops: MockOps) -> Results:
        with torch.no_grad(), mock_ops:
            results: Results = {("output", index): value for index, value in enumerate(run(inputs))}
        tensors = inputs[len(self._graph.hints) :]
        results |= {("input", index): tensors[index] for index in self._mutated}
        # They are compared on the host, so that a GPU holds the results of one run at a time.
        return {key: None if value is None else value.cpu() for key, value in results.items()} | mock_ops.operands

    def _run_kernels(self, inputs: list[Any], wanted: Results) -> Sequence[Any]:
        computation, first = self._computation, len(self._graph.hints)
        if not computation.differentiable:
            return self._kernels(list(inputs))
        count, end = computation.output_count, first + computation.input_count
        needs = [wanted["output", count + index] is not None for index in range(computation.input_count)]
        tensors = [tensor.detach().requires_grad_(need) for tensor, need in zip(inputs[first:end], needs)]
        with torch.enable_grad():
            outputs = self._kernels([*inputs[:first], *tensors])
        ends, leaves = [outputs[i] for i in computation.differentiable], [t for t in tensors if t.requires_grad]
        found = iter(torch.autograd.grad(ends, leaves, inputs[end:], allow_unused=True) if leaves else ())
        return [*(output.detach() for output in outputs), *(next(found) if need else None for need in needs)]

    def _compare(self, trial: Trial, wanted: Results) -> None:
        places = {("output", i): set(graphs.references(output)) for i, output in enumerate(self._graph.outputs)}
        for index, node in self._nodes.items():
            if node.operator == "aten.copy_.default":
                places["input", node.operand(0) - len(self._graph.hints)] = {index}
        everything = set(self._nodes)
        inputs = trial.inputs(self._mutated | trial.small)
        try:
            got = self._observe(inputs, lambda inputs: self._run_kernels(inputs, wanted), MockOps())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            log.debug("kernels fail their check", exc_info=True)
            raise Disagreement(f"raised {summary(error)} on {trial.name}", self._graph, everything, set()) from None
        for index in trial.small - self._mutated:  # the kernels must not have changed these
            wanted["input", index] = trial.tensors[index].cpu()
            got["input", index] = inputs[len(trial.symbols) + index].cpu()
        if found := tolerance.differences(wanted, got, filter(None, self._alternatives(trial))):
            key, detail = next(iter(found.items()))
            wrong = set().union(*(places.get(key, everything) for key in found))
            right = set().union(*(values for key, values in places.items() if key not in found))
            raise Disagreement(f"gave {detail} in {self._title(*key)} on {trial.name}", self._graph, wrong, right)

    def _title(self, kind: str, index: int, *_: object) -> str:
        if kind == "output" and index >= self._computation.output_count:
            return "a gradient"
        return {"output": "an output", "input": "an updated tensor"}.get(kind, f"an operand of {kind}")

    def _alternatives(self, trial: Trial) -> Iterator[Results | None]:
        """Yield ATen's results in float64, and on inputs that are moved by a little more than rounding would."""
        dtypes = {tensor.dtype for tensor in trial.tensors if is_inexact(tensor)}

        def widen(argument: Argument) -> Argument:
            if type(argument) is not list or argument[0] != "torch" or argument[1] not in _WIDER:
                return argument
            dtypes.add(getattr(torch, argument[1]))
            return ["torch", _WIDER[argument[1]]]

        nodes = [node.with_arguments(widen) for node in self._graph.nodes]
        if 8 * sum(tensor.numel() for tensor in trial.tensors) <= MAX_COPIED:
            precise = graphs.to_kernels(dataclasses.replace(self._graph, nodes=nodes), "precise reference")
            yield self._reference(dataclasses.replace(trial, tensors=list(map(widened, trial.tensors))), precise)
        if self._graph.accelerators() and any(torch_api.may_use_tf32(node.operator) for node in nodes):
            dtypes.add(torch.float16)  # it is as precise as TF32, which cuDNN uses in one layout and not in another
        epsilon = max((torch.finfo(dtype).eps for dtype in dtypes), default=0)
        share = 2 * epsilon if epsilon > 1e-6 else 64 * epsilon
        for seed in range(2):
            for sign in (1, -1):  # so that whatever lies near a kink is pushed across it
                yield self._reference(trial.nudged(sign * share, seed), self._aten, poison=True)


def _is_computed(name: str) -> bool:
    return (
        name.startswith(("aten.", "prims."))
        and not name.startswith("aten.lift_fresh")  # it takes a real tensor, as no other operator may in a trace
        and fx.gives_tensors(op := graphs.resolve(name))
        and not (fx.is_view(op) or fx.updated_arguments(op))
    )


def all_suspects(difference: Disagreement) -> set[str]:
    """Return the operators that only the wrong values depend on or, failing that, all that they depend on."""
    graph, nodes = difference.graph, graphs.numbered(difference.graph)
    wrong, right = (graphs.needed_for(graph, values) for values in (difference.wrong, difference.right))
    computed = {index for index in wrong.intersection(nodes) if _is_computed(nodes[index].operator)}
    return {nodes[index].operator for index in (computed - right) or computed}


def unusual_suspects(difference: Disagreement) -> set[str]:
    """Return the suspects that are neither pointwise nor matrix products, so that most kernels can stay fused."""
    suspects = all_suspects(difference)
    return {name for name in suspects if not graphs.is_pointwise(name) and "mm." not in name}
