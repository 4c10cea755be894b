"""Identifies what stored plans and kernels depend on, beyond their guards."""

import functools
import hashlib
import os
import platform
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch

from ..plan import VERSION
from ..plan.builds import Build, engine_of
from ..plan.constants import digest, is_constant
from ..runtime import torch_api
from ..runtime.call.describe import describe
from ..runtime.native import target

_SETTING = re.compile(r"(TORCH)?INDUCTOR_(?!CACHE_DIR|COMPILE_THREADS)")


def _digest_of(*patterns: str) -> str:
    sources = sorted((path for pattern in patterns for path in Path(__file__).parent.parent.glob(pattern)), key=str)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@functools.cache
def software() -> dict[str, str]:
    python = sysconfig.get_config_var("SOABI") or sys.implementation.cache_tag
    return {"aotmod": f"{VERSION}+{_digest_of('**/*.py')}", "torch": str(torch.__version__), "python": python}


@functools.cache
def extensions() -> str:
    """Return a digest of all that the C++ extensions depend on."""
    sources = _digest_of("runtime/native/*.cpp", "runtime/native/*.h")
    return digest(sources, software()["torch"], torch.version.git_version, software()["python"], platform.machine())


@functools.cache
def _cpu() -> str:
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {torch_api.cpu_features()}".strip()


def machine(backend: str, accelerators: Sequence[str] = ()) -> dict[str, str]:
    """Return what a build's programs need in order to run. Plain ATen calls need only their operators."""
    if (engine := engine_of(backend, accelerators)) == "llvm":
        return {**software(), "features": target.description()}
    if engine != "inductor":
        return dict(software())
    found = {**software(), "cpu": _cpu()}
    if gpus := [device for device in map(torch.device, accelerators) if device.type == "cuda"]:
        present = (gpu for gpu in gpus if (gpu.index or 0) < torch.cuda.device_count())
        found["gpu"] = ", ".join(map(torch.cuda.get_device_name, present))  # asking starts CUDA
    return found


def mismatches(build: Build) -> list[str]:
    """List the reasons why a build's programs cannot run here. This CPU may have more features than they need."""

    def fits(name: str, now: str) -> bool:
        then = build.machine.get(name, "?")
        return set(then.split()) <= set(now.split()) if name == "features" else then == now

    here = machine(build.backend, build.computation.accelerators())
    return [f"{name}: {build.machine.get(name)} -> {now}" for name, now in here.items() if not fits(name, now)]


def compiler() -> str:
    """Return the path of the C++ compiler, or "" if there is none."""
    return shutil.which(os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")) or ""


def toolchain(backend: str, accelerators: Sequence[str]) -> dict[str, str]:
    """Identify Inductor's settings and, on the CPU, the C++ compiler ("" if there is none) and the thread count."""
    if engine_of(backend, accelerators) != "inductor":
        return {}
    variables = {name: value for name, value in os.environ.items() if _SETTING.match(name)}
    settings = {name: _describe(value) for name, value in torch_api.changed_inductor_settings().items()}
    if accelerators:
        return {"settings": digest(variables, settings)}
    status = (found := compiler()) and os.stat(found)
    identity = digest(found, status.st_size, status.st_mtime_ns) if status else ""
    return {"compiler": identity, "settings": digest(variables, settings), "threads": str(torch.get_num_threads())}


def _describe(setting: object) -> object:
    if isinstance(setting, (list, tuple, dict)):
        return list(map(_describe, setting.items() if isinstance(setting, dict) else setting))
    if hasattr(setting, "uuid"):  # how a custom pass tells Inductor's own cache what it is
        return [describe(setting), repr(setting.uuid())]
    return repr(setting) if is_constant(setting) else describe(setting)
