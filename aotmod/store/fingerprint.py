"""What stored plans and kernels depend on, beyond their guards."""

from __future__ import annotations

import functools
import hashlib
import platform
import sys
import sysconfig
from pathlib import Path

import torch

from ..plan import VERSION
from ..runtime import torch_api


@functools.cache
def software() -> dict[str, str]:
    package = Path(__file__).parent.parent
    sources = sorted(path for pattern in ("*.py", "*.cpp", "*.h") for path in package.rglob(pattern))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    python = sysconfig.get_config_var("SOABI") or sys.implementation.cache_tag
    return {"aotmod": f"{VERSION}+{code}", "torch": str(torch.__version__), "python": python}


@functools.cache
def _hardware() -> dict[str, str]:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {torch_api.cpu_features()}"
    gpus = (
        [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    return {"cpu": cpu.strip(), "gpu": ", ".join(gpus)}


def machine(backend: str) -> dict[str, str]:
    """What must be the same for a build's programs to run. Plain ATen calls need only their operators."""
    if backend != "inductor":
        return dict(software())
    return {**software(), **_hardware(), "threads": str(torch.get_num_threads())}


def differences(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    return [f"{name}: {stored.get(name)} -> {value}" for name, value in current.items() if stored.get(name) != value]
