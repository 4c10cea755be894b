"""Loads native code from bytes, so that a fresh build and a stored one take the same route."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib.machinery
import importlib.util
import itertools
import os
import tempfile
import types
from collections.abc import Iterator
from typing import IO, Any

import torch

from .. import torch_api

SUPPORT, NODE = "support.so", "node.so"  # the names of support.cpp and node.cpp, compiled, among a build's binaries

support: Any = None  # each extension, once any build has brought it
node: Any = None
_libraries: dict[bytes, ctypes.CDLL] = {}
_serial = itertools.count()


@contextlib.contextmanager
def _as_file(binary: bytes) -> Iterator[str]:
    """A path that the loader accepts. A file in memory works on a full disk and a noexec mount too."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        file: IO[bytes] = open(os.memfd_create("aotmod"), "wb")
        # The loader answers a path that it knows with the old library, and a descriptor's number is used again.
        detour = f"{next(_serial):b}".replace("0", "./").replace("1", "../fd/")
        path = f"/proc/self/fd/{detour}{file.fileno()}"
    else:
        file = tempfile.NamedTemporaryFile(prefix="aotmod-", suffix=".so")
        path = file.name
    with file:
        file.write(binary)
        file.flush()
        yield path


def _extension(name: str, binary: bytes) -> Any:
    with _as_file(binary) as path:
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        return importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))


def load_extensions(binaries: dict[str, bytes]) -> None:
    global support, node
    if support is None and SUPPORT in binaries:
        module, probe = _extension("aotmod_support", binaries[SUPPORT]), torch.empty(0, device="cpu")
        if module.impl_address(probe) != torch_api.impl_address(probe):
            raise ImportError("this torch lays out its Python tensors in an unknown way")
        support = module
    if node is None and NODE in binaries:
        node = _extension("aotmod_node", binaries[NODE])


def load_run(binary: bytes, symbol: str) -> Any:
    """One function of a compiled driver, as a callable that takes a list of tensors and ints."""
    key = hashlib.sha256(binary).digest()
    if key not in _libraries:
        with _as_file(binary) as path:
            _libraries[key] = ctypes.CDLL(path)
    return support.bind_run(ctypes.cast(_libraries[key][symbol], ctypes.c_void_p).value)


def is_native(kernels: Any) -> bool:
    return type(kernels) is types.BuiltinFunctionType
