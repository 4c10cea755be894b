"""Supplies plans and builds: from memory, then from disk, then from the compiler."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..options import Options
from ..plan.builds import NO_ROOM, TOO_LARGE, Build
from ..plan.collector import collector_paused
from ..plan.constants import digest
from ..plan.errors import log, warn_once
from ..plan.ir import Computation
from ..plan.paths import Call
from ..plan.plans import CompiledSegment, Plan
from ..runtime.call.describe import why_unsaveable
from ..runtime.chain.chain import Chain
from ..runtime.run import loop
from ..runtime.run.derived import Deriver, Found, Wanted
from ..runtime.run.executable import Executable
from ..runtime.source import accepts, renumbered
from ..store import cache, concealing, encoding, fingerprint
from ..store.archive import Archive
from . import extensions, process
from .process import counts, importing_compiler, progress

WARM_USES = 8  # runs of a backward with no kernels, after which even a warm start builds them
MAX_BUILDS = 8  # of one computation, each for the sizes that the backend assumed

_plans: dict[tuple[str, bool | None], list[Plan]] = collections.defaultdict(list)  # by name and `dynamic`
_loaded_plans: dict[str, list[Plan]] = collections.defaultdict(list)
_builds: dict[str, list[Build]] = collections.defaultdict(list)  # by computation
_executables: dict[int, Executable] = {}  # by the id of a build
_known_entries: set[Path | None] = set()  # the cache entries whose plans are in memory
_unused_entries: dict[int, Path] = {}  # by the id of a plan from the cache that no call has used yet
by_layers: set[str] = set()  # see Archive.by_layers


def reset() -> None:
    for table in (_plans, _loaded_plans, _builds, _executables, _known_entries, _unused_entries, by_layers):
        table.clear()
    loop.STEP_GRAPHS.clear()


def add_archive(archive: Archive, build_keys: list[str]) -> None:
    for name, plan in archive.plans:
        if plan not in _loaded_plans[name]:
            _loaded_plans[name].append(plan)
    for key, build in zip(build_keys, archive.builds):
        known, build.toolchain = _builds[key], {}
        if build.verdict.outcome == "failed":  # so that the backend is tried again here
            build.backend = "aten"
        if build not in known:
            known.append(build)
    by_layers.update(archive.by_layers)
    extensions.install(archive.extensions)


def bind_all() -> None:
    for executable in _executables.values():
        executable.bind()


def _plan_key(name: str, options: Options) -> str:
    return cache.PLAN_PREFIX + digest(name, options.backend_name, options.dynamic, fingerprint.software())


def known_plans(name: str, options: Options, call: Call) -> Iterator[Plan]:
    """Yield the plans whose guards are worth trying. Each cache entry is read once, and only if it is reached."""
    plans = _plans[name, options.dynamic]
    for known in (plans, _loaded_plans[name]):
        yield from (_revealed(known, index, call) for index in range(len(known)))
    if isinstance(options.backend, str):
        for path, entry in cache.find("plan", _plan_key(name, options), skip=_known_entries):
            _known_entries.add(path)
            for _, plan in entry.plans:
                plans.append(plan)
                _unused_entries[id(plan)] = path
                yield _revealed(plans, len(plans) - 1, call)


def _revealed(plans: list[Plan], index: int, call: Call) -> Plan:
    """Return a stored plan with the call's texts filled in, and keep it that way once it has them all."""
    if not (stored := plans[index]).salt:
        return stored
    if not (plan := concealing.reveal(stored, call)).salt:
        plans[index] = plan
        if path := _unused_entries.pop(id(stored), None):
            _unused_entries[id(plan)] = path
    return plan


def note_use(plan: Plan) -> None:
    if path := _unused_entries.pop(id(plan), None):
        cache.mark_used(path)
        counts["disk_hits"] += 1


def add_plan(name: str, options: Options, plan: Plan) -> None:
    _plans[name, options.dynamic].append(plan)


def keep_plan(name: str, options: Options, plan: Plan) -> None:
    add_plan(name, options, plan)
    if isinstance(options.backend, str) and cache.usable_folder() and not why_unsaveable(plan):
        plan = concealing.conceal(plan)
        checksum = digest(encoding.dumps(plan).decode())
        _known_entries.add(cache.put("plan", _plan_key(name, options), checksum, Archive([(name, plan)])))


def chain_for(
    plan: Plan, inputs: list[Any], options: Options, name: str, computations: dict[str, Computation], may_build: bool
) -> Chain | None:
    """Return the chain of a plan's builds for these inputs, or None if one is missing and cannot or may not be made."""
    segments: dict[CompiledSegment, Executable] = {}
    made: list[Build] = []

    @functools.cache
    def example_inputs() -> Callable[[CompiledSegment], list[object]]:
        with importing_compiler():
            from ..compiler.lower.example_inputs import ExampleInputs
        return ExampleInputs(plan, inputs, segments).of

    def operands_of(segment: CompiledSegment) -> list[object]:
        return example_inputs()(segment) if plan.links else inputs

    def title(segment: CompiledSegment) -> str:
        return name + "".join(f" ({layer})" for layer in plan.layers.get(segment.key, ())[:1])

    def another(segment: CompiledSegment, given: list[Any]) -> Executable:
        """Get a build for new unbacked sizes. Empty tensors go to ATen, which alone knows what operators take them."""
        computation, count = segments[segment].build.computation, len(made)
        symbols = given[: len(computation.graph.hints)]
        backend = "aten" if _is_empty(computation, symbols) else options.backend
        with process.lock:
            request = _Request(segment.key, symbols, lambda: given, title(segment), made, process.mode() == "build")
            executable = _executable(request, dataclasses.replace(options, backend=backend), computation)
            # The call is under way and needs a build, so failing that it takes ATen's, the quickest to make.
            executable = executable or _executable(request._replace(may_build=True), Options("aten"), computation)
            counts["builds"] += len(made) > count
        assert executable
        return executable

    for segment in plan.segments():
        operands = functools.partial(operands_of, segment)
        symbols = None if segment.is_unbacked else [inputs[slot] for slot in segment.symbols]
        request = _Request(segment.key, symbols, operands, title(segment), made, may_build)
        if not (executable := _executable(request, options, computations.get(segment.key))):
            return None
        segments[segment] = executable
    counts["builds"] += bool(made)
    example_inputs.cache_clear()
    return Chain(plan, segments, another)


def _is_empty(computation: Computation, symbols: list[int]) -> bool:
    return not accepts(computation.graph.unbacked, symbols)


class _Request(NamedTuple):
    key: str
    symbols: list[int] | None  # None if some are unbacked, so that any build will do to begin with
    inputs: Callable[[], Sequence[Any]]
    name: str
    made: list[Build]
    may_build: bool = True


def _executable(request: _Request, options: Options, computation: Computation | None) -> Executable | None:
    key, backend = request.key, options.backend_name
    if executable := _existing(key, request.symbols, backend, is_choosy=request.may_build):
        return executable
    computation = computation or next((build.computation for build in _builds[key]), None)
    toolchain = fingerprint.toolchain(backend, computation.accelerators() if computation else ())
    is_full = sum(_serves(build, backend, is_choosy=True) for build in _builds[key]) >= MAX_BUILDS
    if toolchain.get("compiler") == "":
        obstacle = (
            "Inductor needs a C++ compiler, so aotmod uses the slower aten backend. Install one (on Debian or "
            "Ubuntu: apt install g++; on macOS: xcode-select --install), or set CXX."
        )
    elif computation is None:
        return None
    elif not request.may_build and not _was_built_elsewhere(request, backend):
        is_on_aten = is_full or request.symbols is None  # then an ATen build may exist from before
        return _existing(key, request.symbols, "aten", is_choosy=False) if is_on_aten else None
    elif request.symbols is None:
        given = request.inputs() if options.makes_kernels else ()
        symbols = list(given[: len(computation.graph.hints)]) or computation.graph.hints
        options = dataclasses.replace(options, backend="aten") if _is_empty(computation, symbols) else options
        request = request._replace(symbols=symbols, inputs=lambda: given, may_build=True)
        return _executable(request, options, computation)
    elif backend != "aten" and is_full:
        obstacle = f"{backend} needs a new build of {request.name} for each size, so further sizes use aten."
    else:
        return _make(request, computation, options, toolchain)
    warn_once(obstacle)
    return _executable(request, dataclasses.replace(options, backend="aten"), computation)


def _was_built_elsewhere(request: _Request, backend: str) -> bool:
    """Tell whether an artifact has this build for another CPU or release. Remaking it counts as loading, not a miss."""
    builds = (build for build in _builds[request.key] if build.backend == backend and build.engine in ("llvm", "aten"))
    return any(request.symbols is None or accepts(build.guards(), request.symbols) for build in builds)


def _make(request: _Request, computation: Computation, options: Options, toolchain: dict[str, str]) -> Executable:
    key, name, backend = request.key, request.name, options.backend_name
    graph = dataclasses.replace(computation.graph, hints=request.symbols or [])
    machine, start = fingerprint.machine(backend, computation.accelerators()), time.perf_counter()
    with progress(f"making kernels for {name}"), collector_paused():
        build = Build(dataclasses.replace(computation, graph=graph), backend, machine, {}, toolchain=toolchain)
        inputs = request.inputs() if build.makes_kernels else ()
        with importing_compiler():
            from ..compiler.lower.backends import make_build
        build = make_build(build, options.backend, inputs)
    if build.makes_kernels:
        log.info("the check of %s: %s %s", name, build.verdict.outcome, build.verdict.detail)
    build.seconds = round(time.perf_counter() - start, 2)
    executable = _executables[id(build)] = _callable(build)
    _builds[key].append(build)
    request.made.append(build)
    _warn_of_verdict(build, name)
    if build.verdict.outcome != "failed" and build.verdict.detail != NO_ROOM and isinstance(options.backend, str):
        entry = Archive(builds=[build])
        cache.put("build", _build_key(key, backend), digest(build.guards(), machine, toolchain), entry)
    return executable


def _warn_of_verdict(build: Build, name: str) -> None:
    """Warn of a build that is unchecked or runs on ATen, unless the CPU back end left it to ATen by design."""
    outcome, detail = build.verdict.outcome, build.verdict.detail
    if outcome == "failed" or (outcome == "replaced" and build.engine == "inductor"):
        warn_once(f"aotmod runs {name} on the slower aten backend, because {detail}", key=detail)
    elif detail in (NO_ROOM, TOO_LARGE):
        warn_once(f"aotmod has not checked the kernels of {name} against ATen, because {detail}")


def all_builds() -> list[Build]:
    return [build for builds in _builds.values() for build in builds]


def add_builds(builds: list[Build], name: str) -> None:
    """Register the builds that the background worker has made."""
    for build in builds:
        _builds[build.computation.key()].append(build)
        _warn_of_verdict(build, name)
    counts["builds"] += bool(builds)


def _build_key(key: str, backend: str) -> str:
    """Return the cache key. It leaves out the toolchain and the GPU, which ``_serves`` compares entry by entry."""
    return digest(key, backend, fingerprint.machine(backend))


def _serves(build: Build, backend: str, is_choosy: bool) -> bool:
    """Tell whether a build can be used here. Its toolchain must match, unless it is from an artifact.

    With no C++ compiler here, any compiler matches. Any thread count does too, unless ``is_choosy`` and there is one.
    """
    if build.backend != backend:
        return False
    tools = fingerprint.toolchain(backend, build.computation.accelerators())
    tools |= {} if is_choosy and tools.get("compiler") else {"threads": ""}
    same_tools = all(not value or build.toolchain.get(name, value) == value for name, value in tools.items())
    return same_tools and bool(build.programs) and not fingerprint.mismatches(build)


def _existing(key: str, symbols: Sequence[int] | None, backend: str, is_choosy: bool) -> Executable | None:
    for build in _builds[key]:
        if _serves(build, backend, is_choosy) and (executable := _load(build, symbols)):
            return executable
    for path, entry in cache.find("build", _build_key(key, backend)):
        for build in entry.builds:
            if _serves(build, backend, is_choosy) and (executable := _load(build, symbols)):
                _builds[key].append(build)
                cache.mark_used(path)
                return executable
    return None


def _load(build: Build, symbols: Sequence[int] | None) -> Executable | None:
    if symbols is not None and not accepts(build.guards(), symbols):
        return None
    if id(build) not in _executables:
        try:
            _executables[id(build)] = _callable(build)
        except Exception as error:  # such as a system library that is too old for its kernels
            warn_once(f"aotmod cannot load stored kernels ({error}), so it builds them again.")
            return None
    return _executables[id(build)]


def _callable(build: Build) -> Executable:
    if not build.makes_kernels or build.verdict.on_aten:
        return Executable(build)
    extensions.request()
    return Executable(build, Deriver(_is_due, functools.partial(_derive, build.backend)))


def _is_due(uses: int) -> bool:
    """Tell whether to build a further backward. A warm start imports the compiler only for one that is used often."""
    return process.mode() == "build" and (bool(counts["builds"]) or uses >= WARM_USES)


def _derive(backend: str, wanted: Wanted, values: list[Any]) -> Found | None:
    """Build a further backward from inside autograd's engine. If this fails, it runs operator by operator."""
    if fingerprint.toolchain(backend, sorted(wanted.graph.accelerators())).get("compiler") == "":
        return None
    with process.lock:
        try:
            with importing_compiler():
                from ..compiler.graph.deriving import derive
            computation, found = derive(wanted, values[: len(wanted.graph.hints)])
            given, count = [values[index] for index in found.taken], len(computation.graph.hints)
            request = _Request(computation.key(), given[:count], lambda: given, "a further backward", [])
            executable = _executable(request, Options(backend), computation)
        except Exception:
            log.debug("a further backward could not be built", exc_info=True)
            return None
    assert executable
    guards = [renumbered(guard, [f"s{index}" for index in found.taken]) for guard in executable.build.guards()]
    return found._replace(guards=found.guards + guards, kernels=executable.run)
