"""Loads the C++ extensions from bytes, so that fresh ones and stored ones take the same route."""

import importlib.machinery
import importlib.util
import itertools
import os
import sysconfig
import tempfile
import types
from typing import IO, Any

import torch

from .. import torch_api

SUPPORT, NODE = "support", "node"  # each is compiled from the .cpp file of its name
# Native code borrows references under the GIL, and loading an extension would turn the GIL on again.
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

support: Any = None  # each extension's module, once it is loaded
node: Any = None
binaries: dict[str, bytes] = {}  # the bytes of the loaded extensions, by name
_serial = itertools.count()


def _extension(name: str, binary: bytes) -> types.ModuleType:
    """Load an extension from a file. One in memory (``memfd_create``) also works on a full or noexec disk."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        file: IO[bytes] = open(os.memfd_create("aotmod"), "wb")
        # dlopen returns the old library for a name that it has seen, and descriptors are reused, so vary the name.
        detour = f"{next(_serial):b}".replace("0", "./").replace("1", "../fd/")
        # A debugger opens the same name, and would hang on a descriptor of its own if the name began with /proc/self.
        path = f"{os.path.realpath('/proc/self/fd')}/{detour}{file.fileno()}"
    else:
        file = tempfile.NamedTemporaryFile(prefix="aotmod-", suffix=".so")
        path = file.name
    with file:
        file.write(binary)
        file.flush()
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        return importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))


def load_extensions(found: dict[str, bytes]) -> None:
    global support, node
    if SUPPORT in found:
        module, probe = _extension("aotmod_support", found[SUPPORT]), torch.empty(0, device="cpu")
        if module.impl_address(probe) != torch_api.impl_address(probe):
            raise ImportError("this torch lays out its Python tensors in an unknown way")
        support, binaries[SUPPORT] = module, found[SUPPORT]
    if NODE in found:
        node, binaries[NODE] = _extension("aotmod_node", found[NODE]), found[NODE]


def is_native(kernels: object) -> bool:
    return type(kernels) is types.BuiltinFunctionType
