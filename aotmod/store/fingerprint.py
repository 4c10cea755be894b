"""What stored plans and kernels depend on, beyond their guards."""

from __future__ import annotations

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
from typing import Any

import torch

from ..plan import VERSION
from ..plan.constants import digest, is_constant
from ..plan.model import Build
from ..runtime import torch_api
from ..runtime.call.describe import describe

_SETTING = re.compile(r"(TORCH)?INDUCTOR_(?!CACHE_DIR|COMPILE_THREADS)")


@functools.cache
def software() -> dict[str, str]:
    package = Path(__file__).parent.parent
    sources = sorted(path for pattern in ("*.py", "*.cpp", "*.h") for path in package.rglob(pattern))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    python = sysconfig.get_config_var("SOABI") or sys.implementation.cache_tag
    return {"aotmod": f"{VERSION}+{code}", "torch": str(torch.__version__), "python": python}


@functools.cache
def _cpu() -> str:
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {torch_api.cpu_features()}".strip()


def machine(backend: str, accelerators: Sequence[str] = ()) -> dict[str, str]:
    """What must be the same for a build's programs to run. Plain ATen calls need only their operators."""
    if backend != "inductor":
        return dict(software())
    found = {**software(), "cpu": _cpu()}
    if gpus := [device for device in map(torch.device, accelerators) if device.type == "cuda"]:
        present = (gpu for gpu in gpus if (gpu.index or 0) < torch.cuda.device_count())
        found["gpu"] = ", ".join(map(torch.cuda.get_device_name, present))  # asking starts CUDA
    return found


def mismatches(build: Build) -> list[str]:
    """Why a build's programs cannot run here, if they cannot."""
    here = machine(build.backend, build.computation.accelerators())
    return [
        f"{name}: {build.machine.get(name)} -> {now}" for name, now in here.items() if build.machine.get(name) != now
    ]


def toolchain(backend: str) -> dict[str, str]:
    """The C++ compiler ("" if there is none), the user's settings of Inductor, and the threads to tune kernels for."""
    if backend != "inductor":
        return {}
    found = shutil.which(os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    status = found and os.stat(found)
    variables = {name: value for name, value in os.environ.items() if _SETTING.match(name)}
    settings = {name: _describe(value) for name, value in torch_api.changed_inductor_settings().items()}
    compiler = digest(found, status.st_size, status.st_mtime_ns) if status else ""
    return {"compiler": compiler, "settings": digest(variables, settings), "threads": str(torch.get_num_threads())}


def _describe(setting: Any) -> Any:
    if isinstance(setting, (list, tuple, dict)):
        return list(map(_describe, setting.items() if isinstance(setting, dict) else setting))
    if hasattr(setting, "uuid"):  # how a custom pass tells Inductor's own cache what it is
        return [describe(setting), repr(setting.uuid())]
    return repr(setting) if is_constant(setting) else describe(setting)
