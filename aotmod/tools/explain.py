"""``explain`` reports what was compiled, what is shared, and what was not and why."""

import collections
import textwrap
from dataclasses import dataclass, field
from typing import Any

from .. import api
from ..dispatch import process
from ..plan import wording
from ..plan.builds import Build, Program
from ..plan.errors import Fallback, Place
from ..plan.plans import Plan
from ..runtime.call.describe import why_unsaveable
from ..runtime.call.variant import Variant
from ..runtime.run import driver, graphs
from .report import Report, count

_CHECKS = {
    "agrees": "checked: agrees with ATen",
    "repaired": "checked and repaired: {}",
    "replaced": "replaced by ATen calls: {}",
    "failed": "replaced by ATen calls: {}",
    "unchecked": "not checked against ATen: {}",
}


@dataclass
class PartEntry:
    """Describes one of the builds that a whole model's variant calls in turn."""

    layers: list[str]  # the children that share it, or none for the code around them
    backend: str
    check: str
    seconds: float
    aten_calls: list[str] = field(default_factory=list)


@dataclass
class VariantEntry:
    target: str
    layers: list[str]
    build: int  # variants with the same number share a build
    backend: str
    changes: list[str]  # why the earlier variants did not fit
    guards: dict[str, str] | None = None
    graph: str | None = None
    code: str | None = None
    unsaveable: str = ""  # why it can be neither cached nor saved
    check: str = ""  # what came of checking the build against ATen
    seconds: float = 0  # how long the build took, wherever it was made
    parts: list[PartEntry] = field(default_factory=list)
    aten_calls: list[str] = field(default_factory=list)  # the operators that the CPU back end has no kernels for
    cuda_graphs: int = 0  # how many have been captured
    graph_obstacles: list[str] = field(default_factory=list)  # why some of its kernels cannot be in one
    own_errors: list[str] = field(default_factory=list)  # internal errors that made the trace retry with less


@dataclass
class FallbackEntry:
    target: str
    layers: list[str]
    calls: int
    file: str
    line: int
    cause: str
    repair: str
    library: Place | None = None  # the library's file and line that have the cause, if yours only lead there


@dataclass(repr=False)
class Explanation(Report):
    layers: list[str]
    variants: list[VariantEntry] = field(default_factory=list)
    fallbacks: list[FallbackEntry] = field(default_factory=list)

    def __str__(self) -> str:
        builds, eager = len({variant.build for variant in self.variants}), sum(entry.calls for entry in self.fallbacks)
        layers, variants = count(len(self.layers), "compiled layer"), count(len(self.variants), "variant")
        lines = [f"{layers}, {variants}, {count(builds, 'build')}, {count(eager, 'eager call')}"]
        for number, variant in enumerate(self.variants, 1):
            build = f"build {variant.build} ({variant.backend}), made in {variant.seconds:.1f} s"
            lines += ["", f"variant {number} of {variant.target}: {build}"]
            if not variant.parts or self.layers[1:]:
                lines += [_wrap(f"shared by {count(len(variant.layers), 'layer')}: {_names(variant.layers)}")]
            lines += [_wrap(variant.check)] if variant.check else []
            lines += [_wrap(f"ATen calls: {', '.join(variant.aten_calls)}")] if variant.aten_calls else []
            if variant.cuda_graphs:
                lines += [f"  {count(variant.cuda_graphs, 'CUDA graph')}"]
            lines += [_wrap(f"no CUDA graph: {obstacle}") for obstacle in variant.graph_obstacles]
            lines += [_wrap(f"may be slower, after an internal error: {error}") for error in variant.own_errors]
            lines += [_wrap(f"one part for {_names(p.layers)}: {p.seconds:.1f} s") for p in variant.parts if p.layers]
            if rest := [part.seconds for part in variant.parts if not part.layers]:
                lines += [f"  {count(len(rest), 'part')} for the code around them: {sum(rest):.1f} s"]
            lines += [f"  needed for {change.removeprefix('self.')}" for change in variant.changes[:6]]
            lines += [f"  and {count(len(variant.changes) - 6, 'more change')}"] if variant.changes[6:] else []
            lines += [_wrap(f"cannot be cached or saved: {variant.unsaveable}")] if variant.unsaveable else []
            guards = "\n".join(wording.for_all_layers(map(": ".join, (variant.guards or {}).items())))
            for title, text in (("guards", guards), ("graph", variant.graph), ("code", variant.code)):
                lines += [f"  {title}:", textwrap.indent(text.rstrip(), "    ")] if text else []
        for entry in self.fallbacks:
            fallback = Fallback(entry.cause, entry.repair, entry.file, entry.line, entry.library)
            lines += ["", fallback.message(entry.target)]
            lines += [_wrap(f"{count(entry.calls, 'call')} in {_names(entry.layers)}")]
        used = {layer for entries in (self.variants, self.fallbacks) for entry in entries for layer in entry.layers}
        if idle := [layer for layer in self.layers if layer not in used]:
            lines += ["", _wrap(f"not called yet: {_names(idle)}")]
        return "\n".join(lines)


def _names(layers: list[str]) -> str:
    return ", ".join(wording.ranges(layers))


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ")


def explain(compiled: Any, *, guards: bool = False, graph: bool = False, code: bool = False) -> Explanation:
    """Report on a compiled module or function, or on a model that holds compiled layers."""
    users: dict[Variant, list[str]] = collections.defaultdict(list)
    eager: dict[tuple[str, Fallback], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with process.lock:
        members = list(api.compiled_callees(compiled))
        for name, site, callee in members:
            for variant in callee.variants:
                users[variant].append(name)
            for fallback, number in list(callee.fallbacks.items()):
                eager[site.title, fallback][name] += number
    if not members:
        kind = type(compiled).__name__
        raise TypeError(f"compiled must come from aotmod.compile, or hold layers that do; this {kind} does not")
    report = Explanation([name for name, _, _ in members])
    numbers: dict[tuple[int, ...], int] = {}
    for variant, layers in users.items():
        if chain := variant.chain:
            number = numbers.setdefault(tuple(map(id, chain.builds)), len(numbers) + 1)
            entry = _entry(variant, chain.builds, layers, number)
            entry.cuda_graphs = sum(len(replayer.graphs) for replayer in chain.replayers)
            entry.graph_obstacles = sorted({replayer.obstacle for replayer in chain.replayers} - {""})
            entry.guards = wording.guards(variant.plan) if guards else None
            entry.graph = _graphs(variant.plan, chain.builds) if graph else None
            sources = (_source(program) for build in chain.builds for program in build.programs.values())
            entry.code = "\n".join([variant.source, *sources]) if code else None
            report.variants.append(entry)
    for (target, fallback), calls in eager.items():
        report.fallbacks.append(FallbackEntry(target, list(calls), calls.total(), **vars(fallback)))
    return report


def _source(program: Program) -> str:
    return driver.source(program.schedule, len(program.graph.hints)) if program.schedule else program.source


def _entry(variant: Variant, builds: list[Build], layers: list[str], number: int) -> VariantEntry:
    plan, parts = variant.plan, []
    for build in builds:
        verdict, served = build.verdict, plan.layers.get(build.computation.key(), ())
        check = _CHECKS[verdict.outcome].format(verdict.detail) if build.makes_kernels else ""
        names = [name.removeprefix("self.") for name in dict.fromkeys(served)]
        schedules = (program.schedule for program in build.programs.values() if program.schedule)
        calls = sorted({name for schedule in schedules for name in schedule.aten_calls()})
        parts.append(PartEntry(names, "aten" if verdict.on_aten else build.backend, check, build.seconds, calls))
    backend, check = ("; ".join(dict.fromkeys(getattr(p, name) for p in parts)) for name in ("backend", "check"))
    entry = VariantEntry(variant.name, layers, number, backend, wording.changes(plan, variant.earlier), check=check)
    entry.unsaveable, entry.seconds = why_unsaveable(plan), sum(part.seconds for part in parts)
    entry.aten_calls = sorted({name for part in parts for name in part.aten_calls})
    entry.own_errors = plan.own_errors
    entry.parts = parts if plan.links else []
    return entry


def _graphs(plan: Plan, builds: list[Build]) -> str:
    texts = []
    for build in builds:
        key, names = build.computation.key(), [*plan.build_symbols, *wording.input_paths(plan)]
        slots = next((link.slots for link in plan.links if link.operation == key), range(len(names)))
        legend = "".join(f"# v{index} is {names[slot]}\n" for index, slot in enumerate(slots) if slot < len(names))
        texts.append(legend + graphs.to_source(build.computation.graph)[0])
    return "\n".join(texts)
