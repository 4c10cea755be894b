"""Describes the CPU that object code is made for, and loads such code. llvmlite is imported at its first use."""

import ctypes
import functools
import itertools
import platform
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...plan.collector import importing
from .. import torch_api

_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "avxvnni")
_AVX512 = (*_AVX2, "avx512bw", "avx512dq", "avx512f", "avx512vl", "avx512bf16", "avx512vnni")
_LEVELS = {"AVX2": _AVX2, "AVX512": _AVX512}  # by torch's name for each, which ATEN_CPU_CAPABILITY can lower
_serial = itertools.count()


class Target(NamedTuple):
    """Describes a CPU. Code runs on any that has the ``features``, and ``cpu`` only tunes it."""

    triple: str
    features: tuple[str, ...]
    cpu: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_masks(self) -> bool:
        """Tell whether a masked load or store is as quick as a whole one."""
        return self.vector_bytes == 64

    @property
    def has_matrix_unit(self) -> bool:
        """Tell whether the CPU has Intel's AMX, which oneDNN uses."""
        return self.has_masks and self.cpu.endswith("rapids")

    def machine(self) -> Any:
        """Create an LLVM ``TargetMachine``."""
        features = ",".join(f"+{name}" for name in self.features)
        target = binding().Target.from_triple(self.triple)
        return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def binding() -> Any:
    with importing():
        import llvmlite.binding as llvm
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def host() -> Target:
    llvm, level = binding(), _LEVELS.get(torch.backends.cpu.get_cpu_capability(), ())
    present = llvm.get_host_cpu_features()
    features = tuple(sorted(name for name in level if present.get(name)))
    return Target(llvm.get_process_triple(), features, llvm.get_host_cpu_name())


def description() -> str:
    """Return the architecture and its features as words. Code made for a subset of these words runs here."""
    return " ".join([platform.machine(), *host().features])


@functools.cache
def address_of(symbol: str) -> int | None:
    """Return the address of a C function of libtorch or of the C library, or None."""
    libtorch = ctypes.CDLL(torch_api.EXTENSION_FILE)  # a look-up in it goes on to the libraries that it links
    function = getattr(libtorch, symbol, None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


def assemble(text: str) -> bytes:
    """Compile LLVM IR to an object file, with no optimisation passes."""
    with binding().create_context() as context, binding().parse_assembly(text, context) as module:
        module.verify()  # LLVM would abort the process on bad IR
        module.triple = host().triple
        return host().machine().emit_object(module)


def pack(objects: Iterable[bytes]) -> bytes:
    """Join object files into one binary, each after its length."""
    return b"".join(len(each).to_bytes(4, "little") + each for each in objects)


@functools.cache
def _linker() -> Any:
    """Create an LLJIT with JITLink. The older RuntimeDyld aborts the process if sections lie gigabytes apart."""
    return binding().create_lljit_compiler(host().machine(), use_jit_link=True, suppress_errors=True)


def link(binary: bytes, externals: Iterable[str], functions: Iterable[str]) -> Any:
    """Load the objects that ``pack`` joined. The result maps ``functions`` to addresses, valid while it lives."""
    library, start = binding().JITLibraryBuilder().add_current_process(), 0
    while start < len(binary):
        end = start + 4 + int.from_bytes(binary[start : start + 4], "little")
        library.add_object_img(binary[start + 4 : end])
        start = end
    for symbol in externals:
        if not (address := address_of(symbol)):
            raise ImportError(f"this torch has no function {symbol}")
        library.import_symbol(symbol, address)
    for name in functions:
        library.export_symbol(name)
    return library.link(_linker(), f"aotmod{next(_serial)}")
