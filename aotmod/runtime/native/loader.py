"""Loads native code from bytes, so that a fresh build and a stored one take the same route."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.machinery
import importlib.util
import os
import tempfile
from typing import Any

import torch

from .. import torch_api

SUPPORT = "support.so"  # the name of support.cpp, compiled, among a build's binaries

support: Any = None  # that extension, once any build has brought it
direct_call: Any = lambda calls, module, detours: None  # until then, twins go by way of Module.__call__
_libraries: dict[bytes, ctypes.CDLL] = {}
_folder: tempfile.TemporaryDirectory[str] | None = None


def _as_file(binary: bytes) -> str:
    """A path that the loader accepts. A file in memory works on a full disk and a noexec mount too."""
    global _folder
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        descriptor = os.memfd_create("aotmod")  # stays open: the loader tells libraries apart by path
        path = f"/proc/self/fd/{descriptor}"
    else:
        _folder = _folder or tempfile.TemporaryDirectory(prefix="aotmod-")
        descriptor, path = tempfile.mkstemp(".so", dir=_folder.name)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(binary)
    return path


def load_support(binary: bytes) -> None:
    global support, direct_call
    if support is None:
        loader = importlib.machinery.ExtensionFileLoader("aotmod_support", _as_file(binary))
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
        )
        probe = torch.empty(0, device="cpu")
        if module.impl_address(probe) != torch_api.impl_address(probe):
            raise ImportError("this torch lays out its Python tensors in an unknown way")
        support, direct_call = module, module.direct_call


def load_run(binary: bytes, symbol: str) -> Any:
    """One function of a compiled driver, as a callable that takes a list of tensors and ints."""
    key = hashlib.sha256(binary).digest()
    if key not in _libraries:
        _libraries[key] = ctypes.CDLL(_as_file(binary))
    return support.bind_run(ctypes.cast(_libraries[key][symbol], ctypes.c_void_p).value)
