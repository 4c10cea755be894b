"""Where plans and builds come from: memory, then disk, then the compiler."""

from __future__ import annotations

import collections
import dataclasses
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..options import Options
from ..plan.constants import digest
from ..plan.model import Build, Computation, Plan
from ..runtime.run.executable import Executable, accepts
from ..store import cache, fingerprint
from ..store.archive import Archive
from .process import compiler, counts, progress, warn_once

MAX_BUILDS = 8  # of one computation, each for the sizes that the backend assumed


_plans: dict[tuple[str, Any], list[Plan]] = collections.defaultdict(list)  # by name and `dynamic`
_loaded_plans: dict[str, list[Plan]] = collections.defaultdict(list)
_builds: dict[str, list[Build]] = collections.defaultdict(list)  # by computation
_executables: dict[int, Executable] = {}  # by the id of a build
_known_entries: set[Path | None] = set()  # the cache entries whose plans are in memory
_unused_entries: dict[int, Path] = {}  # by the id of such a plan


def reset() -> None:
    for table in (_plans, _loaded_plans, _builds, _executables, _known_entries, _unused_entries):
        table.clear()


def add_archive(archive: Archive) -> None:
    for name, plan in archive.plans:
        if plan not in _loaded_plans[name]:
            _loaded_plans[name].append(plan)
    for build in archive.builds:
        known = _builds[build.computation.key()]
        if build not in known:
            known.append(build)


def _plan_key(name: str, options: Options) -> str:
    return digest(name, options.backend_name, options.dynamic, fingerprint.software())


def known_plans(name: str, options: Options) -> Iterator[Plan]:
    """Plans that might fit. Their guards decide. Each cache entry is read once, and only if it is reached."""
    plans = _plans[name, options.dynamic]
    yield from [*plans, *_loaded_plans[name]]
    if isinstance(options.backend, str):
        for path, entry in cache.find("plan", _plan_key(name, options), skip=_known_entries):
            _known_entries.add(path)
            for _, plan in entry.plans:
                plans.append(plan)
                _unused_entries[id(plan)] = path
                yield plan


def note_use(plan: Plan) -> None:
    if path := _unused_entries.pop(id(plan), None):
        cache.mark_used(path)
        counts["disk_hits"] += 1


def keep_plan(name: str, options: Options, plan: Plan) -> None:
    _plans[name, options.dynamic].append(plan)
    if not plan.objects and isinstance(options.backend, str):
        _known_entries.add(cache.put("plan", _plan_key(name, options), digest(plan.to_data()), Archive([(name, plan)])))


def executable_for(
    plan: Plan, inputs: Sequence[Any], options: Options, name: str, computation: Computation | None = None
) -> Executable | None:
    """The build of a computation for these inputs. None if neither it nor the computation is to be had."""
    backend, backend_name = options.backend, options.backend_name
    key, symbols = plan.build, inputs[: len(plan.build_symbols)]
    if executable := _existing(key, symbols, backend_name):
        return executable
    computation = computation or next((build.computation for build in _builds[key]), None)
    if backend == "inductor" and not _has_cpp_compiler():
        warn_once(
            "aotmod found no C++ compiler, so it uses the slower aten backend. Install one (on Debian or "
            "Ubuntu: apt install g++; on macOS: xcode-select --install), or set CXX.",
            RuntimeWarning,
        )
        return executable_for(plan, inputs, dataclasses.replace(options, backend="aten"), name, computation)
    if computation is None:
        return None
    if backend != "aten" and sum(build.backend == backend_name for build in _builds[key]) >= MAX_BUILDS:
        warn_once(
            f"{backend_name} needs a new build of {name} for each size, so further sizes use aten.", RuntimeWarning
        )
        return executable_for(plan, inputs, dataclasses.replace(options, backend="aten"), name, computation)
    computation = dataclasses.replace(computation, graph=dataclasses.replace(computation.graph, hints=list(symbols)))
    machine = fingerprint.machine(backend_name)
    with progress(f"building {name} with {backend_name}"):
        build = compiler("lower.backends").make_build(computation, backend, backend_name, machine)
    counts["builds"] += 1
    executable = _executables[id(build)] = Executable(build)
    _builds[key].append(build)
    if isinstance(backend, str):
        cache.put("build", digest(key, backend, machine), digest(build.guards()), Archive(builds=[build]))
    return executable


def _has_cpp_compiler() -> bool:
    """Looks where Inductor does, without importing it."""
    return bool(shutil.which(os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")))


def _existing(key: str, symbols: Sequence[int], backend: str) -> Executable | None:
    machine = fingerprint.machine(backend)
    for build in _builds[key]:
        if (build.backend, build.machine) == (backend, machine) and (executable := _load(build, symbols)):
            return executable
    for path, entry in cache.find("build", digest(key, backend, machine)):
        for build in entry.builds:
            if executable := _load(build, symbols):
                _builds[key].append(build)
                cache.mark_used(path)
                return executable
    return None


def _load(build: Build, symbols: Sequence[int]) -> Executable | None:
    if not accepts(build, symbols):
        return None
    if id(build) not in _executables:
        try:
            _executables[id(build)] = Executable(build)
        except Exception as error:  # such as a system library that is too old for its kernels
            warn_once(f"aotmod cannot load stored kernels ({error}), so it builds them again.", RuntimeWarning)
            return None
    return _executables[id(build)]
