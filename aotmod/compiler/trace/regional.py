"""Traces a repeated child once, on its own, and applies its plan to each call that the plan fits."""

import collections
import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ...plan import paths
from ...plan.constants import MISSING
from ...plan.errors import log
from ...plan.ir import Computation, Size
from ...plan.paths import Call
from ...plan.plans import Link, TensorRead
from ...runtime import torch_api as runtime_api
from ...runtime.call import effect_source
from ...runtime.call.guard_source import GuardWriter
from ...runtime.call.read_walker import ACCESSOR_HELPERS
from ...runtime.call.tensor_guards import mismatches
from ...runtime.call.thread_state import current_state
from ...runtime.chain.links import walk
from ...runtime.run import graphs
from ...runtime.source import SIZE_NAMES, evaluate, function_source, renumbered, run_source
from ..python import closures
from ..python.following import CannotFollow, Follower, InnerReads
from ..python.handlers import printing
from ..python.interpreter import POLYFILLS, Native
from ..python.reads import Reads
from ..python.texts import Text
from ..torch_api import symbolic
from ..torch_api.fakes import is_fake
from . import subclasses
from .ops import operators
from .state import inputs
from .state.choices import Choices, LayerGroup, Traced
from .state.recording import Recording
from .state.scalars import Scalar
from .state.segments import Called, PendingLink
from .state.shapes import History

SHARED_CALLS, SHARED_SIZE = 3, 8  # a module with this many calls and submodules counts as repeated too
SIBLINGS = 4  # layers from each end of a stack, whose numbers are compared


TraceChild = Callable[[Callable[[], Reads], History, Choices, dict[str, object], bool], Traced]


class RegionalTracer:
    def __init__(self, r: Recording, trace: TraceChild) -> None:
        self.r, self._trace = r, trace
        self._calls: collections.Counter[int] = collections.Counter()
        self._sizes: dict[object, dict[Size, object]] = collections.defaultdict(dict)
        self._replays: dict[int, _Replay] = {}

    def note(self, module: nn.Module) -> None:
        """Group a module's repeated children into layers. The trace reaches outer modules first."""
        kinds = self.r.choices.kinds
        layers: dict[int, LayerGroup] = {}
        for child in () if module in kinds else kinds.repeated(module):
            self.r.choices.layers[id(child)] = layer = layers.setdefault(kinds.of(child), LayerGroup())
            layer.modules.append(child)

    def call(self, fn: object, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Return the result of a child's ``forward``, or MISSING if it must be inlined."""
        r, forward = self.r, paths.lookup(module.__class__, "forward")
        is_forward = fn is forward or fn is getattr(forward, "__wrapped__", None)
        if not is_forward or r.is_nested or r.settings.devices or r.subclasses.disabled or r.read_of(module) is None:
            return MISSING
        if not (layer := r.choices.layers.get(id(module))):
            self._count(module, fn is forward)
        if not layer or layer.is_inlined:
            return MISSING
        r.demote()
        call, state = Call(fn, module, args, kwargs), current_state() | {"inference mode": r.settings.in_inference}
        with r.shapes.in_child():
            plans = layer.plans[repr(state), bool(r.autograd.checkpoints)]
            found = next(filter(None, (self._fit(traced, call) for traced in reversed(plans))), None)
            if not found and (traced := self._trace_child(layer, call, state)):
                plans.append(traced)
                found = self._fit(traced, call)
            layer.is_inlined = not found
            return self._run(found) if found else MISSING

    def _count(self, module: nn.Module, is_call: bool) -> None:
        self._calls[id(module)] += is_call
        if self._calls[id(module)] == SHARED_CALLS and self.r.choices.kinds.size(module) >= SHARED_SIZE:
            self.r.choices.layers[id(module)] = LayerGroup([module])
            self.r.restart()

    def _trace_child(self, layer: LayerGroup, call: Call, state: dict[str, object]) -> Traced | None:
        r = self.r

        @functools.cache  # one real tensor for each fake
        def example(fake: torch.Tensor) -> torch.Tensor:
            if id(fake) in r.subclasses.wrappers:
                attempts[-1].failed = True
                raise CannotFollow
            return inputs.example(fake)

        def start() -> Reads:
            attempts.append(InnerReads(r.vm, call, example))
            return attempts[-1]

        attempts: list[InnerReads] = []
        history = History(None, layer.modules[:SIBLINGS] + layer.modules[-SIBLINGS:], r.shapes.history.failures)
        history.own_errors = r.shapes.history.own_errors
        try:
            traced = self._trace(start, history, Choices(promote=True, flat=True), state, bool(r.autograd.checkpoints))
        except CannotFollow:
            traced = None
        r.frames.check()
        return None if not traced or attempts[-1].failed or traced.plan.fallback else traced

    def _fit(self, traced: Traced, call: Call) -> "_Application | None":
        application = _Application(self.r, traced, call)
        try:
            misfit = application.misfit(self._sizes)
        except (CannotFollow, Exception) as error:  # an accessor has failed
            self.r.frames.check()
            misfit = repr(error)
        if misfit:
            log.debug("a plan for %s does not fit, because of %s", type(call.owner).__name__, misfit)
        return None if misfit else application

    def _run(self, application: "_Application") -> object:
        traced = application.traced
        self.r.settings.tells_inference |= "inference mode" in traced.plan.state
        if id(traced) not in self._replays:
            self._replays[id(traced)] = _Replay(self.r, traced)
        return self._replays[id(traced)].run(application)


class _Application:
    """Applies a child's plan to one call. Its guards are checked on the parent's symbols, and become the parent's."""

    def __init__(self, r: Recording, traced: Traced, call: Call) -> None:
        self.r, self.traced, self.plan, self.call = r, traced, traced.plan, call
        self.follower = Follower(r.vm, call, self.plan.reads, self.plan.objects)
        self.scope: dict[str, Any] = {}
        self._sizes: dict[Size, object] = {}

    def misfit(self, sizes: dict[object, dict[Size, object]]) -> str:
        """Return what keeps the plan from fitting, if anything. ``sizes`` caches symbolic arithmetic, which is slow."""
        plan, value = self.plan, self.follower.value
        for index in range(len(plan.reads)):
            if not self.follower.holds(index):
                return paths.label(plan.reads, index)
        groups = (*plan.distinct, [tensor.read for tensor in plan.tensors])
        if any(len({id(value(read)) for read in group}) < len(group) for group in groups) or self._overlaps():
            return "an object that it is given twice"
        for name, source in plan.symbols.items():
            number = source.of(value(source.read))
            self.scope[name] = number.specialise() if type(number) is Scalar else number
        self._sizes = sizes[(id(plan), *map(symbolic.expression, self.scope.values()))]
        for tensor in plan.tensors:
            if not self._matches(tensor):
                return paths.label(plan.reads, tensor.read)
        if plan.scalars:
            self._compute_scalars()
        return next((c for c in plan.conditions if not (evaluate(c, self.scope) if plan.scalars else self.size(c))), "")

    def size(self, text: Size) -> Any:
        if text not in self._sizes:
            found = evaluate(text, self.scope)
            self._sizes[text] = bool(found) if type(found) is torch.SymBool else found
        return self._sizes[text]

    def _matches(self, read: TensorRead) -> bool:
        fake = self.follower.value(read.read)
        return inputs.is_plain(fake) and not any(mismatches(read, fake, self.r.vm.class_of(fake), self._equals))

    def _equals(self, number: int | torch.SymInt, size: Size) -> bool:
        wanted = self.size(size)
        if symbolic.expression(number) == symbolic.expression(wanted):
            return True
        return symbolic.hint(number) == symbolic.hint(wanted) and bool(number == wanted)

    def _overlaps(self) -> bool:
        if not (written := (*self.plan.mutated, *self.plan.copied)):
            return False
        storages = {t.read: runtime_api.storage_id(self.follower.value(t.read)) for t in self.plan.tensors}
        counts = collections.Counter(storages.values())
        return any(counts[storages[read]] > 1 for read in written)

    def _compute_scalars(self) -> None:
        vm = self.r.vm
        functions = {name: functools.partial(vm.call, f) if callable(f) else f for name, f in vars(math).items()}
        self.scope |= {"math": types.SimpleNamespace(**functions), "type": vm.class_of, "scalar": self.r.tensor_for}
        self.scope |= {"repr": functools.partial(vm.call, repr), "int": int, "float": float}
        for index, source in enumerate(self.plan.scalars):
            number = self.follower.value(source) if isinstance(source, int) else evaluate(source, self.scope)
            self.scope[f"n{index}"] = self.r.shapes.scalars.of(number) if vm.host.is_symbol(number) else number

    def outputs(self) -> Sequence[torch.Tensor]:
        """Call the child's computation, or each of its links."""
        r, plan = self.r, self.plan
        given = [self.follower.value(i) if isinstance(i, int) else evaluate(i, self.scope) for i in plan.inputs]
        for place, read in enumerate(plan.inputs):
            if read in plan.copied:
                given[place] = r.link("clone", given[place])
        return walk(plan.all_links(), [*map(self.size, plan.build_symbols), *given], self._take) or ()

    def _take(self, link: Link, operands: list[Any]) -> list[torch.Tensor]:
        if link.operation in self.traced.computations:
            return self._call(link, operands)
        if link.operation == "view":
            return [_view(self.r, *operands)]
        if link.operation == "copy":
            return [self.r.operate(torch.Tensor.copy_, *operands)]
        if link.operation == "return":
            return operands
        return [self.r.link(link.operation, *operands)]

    def _call(self, link: Link, operands: list[Any]) -> list[torch.Tensor]:
        r, computation = self.r, self.traced.computations[link.operation]
        graph, given = computation.graph, operands[len(computation.graph.hints) :]
        symbols = [f"({self.plan.build_symbols[slot]})" for slot in link.slots[: len(graph.hints)]]
        sizes = lambda texts: [text if type(text) is int else self.size(renumbered(text, symbols)) for text in texts]
        r.cut()
        kinds = (graph.tensor_type(output[1]) for output in graph.outputs[: computation.output_count])
        outputs = [r.symbols.tensor(sizes(k.size), sizes(k.stride), graphs.dtype_of(k), k.device) for k in kinds]
        if computation.differentiable:
            detached = computation.detached()
            with r.symbols.faking():
                joined = [t.detach() if i in detached and t.requires_grad else t for i, t in enumerate(given)]
                reach = functools.partial(_reach, computation)
                outputs = list(Called.apply(outputs, computation.differentiable, reach, *joined))
        torch.autograd.graph.increment_version([given[index] for index in computation.mutated])
        r.segments.computations[link.operation] = computation
        r.draws += computation.random
        label = r.vm.reads.label(r.read_of(self.call.owner) or 0)
        r.segments.layers.setdefault(link.operation, []).append(label)
        r.segments.add(PendingLink(link.operation, operands, outputs))
        return outputs


def _view(r: Recording, base: torch.Tensor, *geometry: int) -> torch.Tensor:
    if base.requires_grad and not torch.is_grad_enabled():  # a link runs in the grad mode of the whole call
        base = r.link("detach", base)
    return r.link("view", base, *geometry)


def _reach(computation: Computation, outputs: list[int]) -> list[int]:
    """Return the inputs that get a gradient when these outputs have one."""
    graph, first = computation.graph, len(computation.graph.hints) + computation.input_count
    live = graphs.stemming_from(graph, (first + computation.differentiable.index(output) for output in outputs))
    gradients = graph.outputs[computation.output_count :]
    return [index for index, gradient in enumerate(gradients) if live.intersection(graphs.references(gradient))]


class _Replay:
    """Replays a child's effects and rebuilds its result, by generated source that the parent's interpreter runs."""

    def __init__(self, r: Recording, traced: Traced) -> None:
        self.r, plan = r, traced.plan
        namespace = {**ACCESSOR_HELPERS, **effect_source.HELPERS, **SIZE_NAMES, "__name__": POLYFILLS}
        namespace |= {name: Native(namespace[name]) for name in ("make", "builtin_base", "make_cell")}
        namespace["make_function"] = Native(functools.partial(closures.define, r.vm))
        namespace |= {"fill": Native(self._fill), "share": Native(functools.partial(r.link, "share"))}
        namespace["make_wrapper"] = Native(functools.partial(subclasses.make, r))
        namespace["view_of"] = Native(lambda base, size, stride, offset: _view(r, base, offset, *size, *stride))
        namespace |= {"say": Native(functools.partial(printing.say, r.vm)), "text": Native(self._text)}
        writer = GuardWriter(plan, namespace)
        lines = list(effect_source.effect_lines(writer))
        self._reads = list(writer.names)
        self._numbers = [*plan.symbols, *(f"n{index}" for index in range(len(plan.scalars)))]
        count = len(plan.links[-1].slots) if plan.links else traced.computations[plan.build].output_count
        names = [*writer.names.values(), *self._numbers, *(f"out{index}" for index in range(count))]
        source = function_source(f"replay({', '.join(names)})", lines)
        self._function = run_source(source, "replay", namespace)["replay"]

    def run(self, application: _Application) -> object:
        values = [*map(application.follower.value, self._reads), *map(application.scope.get, self._numbers)]
        return self.r.vm.call(self._function, *values, *application.outputs())

    def _fill(self, container: object, items: tuple[object, ...]) -> None:
        effect_source.fill(self.r.overlay.changing(container), items)

    def _text(self, maker: str, *args: Any) -> Text:
        host = self.r.vm.host
        self.r.overlay.has_texts = True
        if maker == "shown" and is_fake(args[1]):  # the child's input, which need not be an input of the parent
            args = args[0], operators.label_of(self.r, args[1])
        return Text(host, maker, *args)
