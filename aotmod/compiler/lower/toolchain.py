"""Compiles C++ in the background. A file appears in the cache only once it is whole, so a kill spoils nothing."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from ...plan.constants import digest
from ...runtime.native import loader
from ..torch_api import codegen

SUPPORT_RECIPE = "support.cpp", "-O2"  # a cold start waits for it, and -O3 takes a quarter longer
_started: dict[Path, Future[Path]] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)  # their threads are not in the child


class CompilerError(Exception):
    pass


def source(name: str) -> str:
    """One of the runtime's C++ files, with its own headers pasted in."""
    text = (Path(loader.__file__).parent / name).read_text()
    return re.sub(r'#include "(.+)"', lambda match: source(match[1]), text)


class Toolchain:
    """Starts at once on what every build needs. ``compiler`` tells one compiler from another."""

    def __init__(self, compiler: str) -> None:
        self._compiler, self._folder = compiler, codegen.scratch_folder() / "aotmod"
        self._folder.mkdir(exist_ok=True)
        self.support = self.extension(*SUPPORT_RECIPE)
        self._command, self._made = codegen.cpp_command("main.cpp", links_torch=False)
        self._needs = [self._precompile(), *([self._stand_in_for_torch()] if sys.platform == "linux" else [])]

    def extension(self, name: str, *options: str) -> Future[Path]:
        text, (command, made) = source(name), codegen.cpp_command("main.cpp", links_torch=True)
        command += ["-fvisibility=hidden", "-fno-plt", *options]  # a short call makes hundreds of calls
        return _start(self._path(text, command, ".so"), command, made, text)

    def kernels(self, text: str) -> Future[Path]:
        return _start(self._path(text, self._command, ".so"), self._command, self._made, text, self._needs)

    def _precompile(self) -> Future[Path]:
        text, (command, made) = source("driver.h"), codegen.cpp_command("HEADER", False, precompiling=True)
        header = self._path(text, command, ".h")
        if not header.exists():
            with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
                file.write(text)
            os.utime(file.name, (1, 1))  # clang refuses a precompiled header if its source has another time
            os.replace(file.name, header)
        command[command.index("HEADER")] = str(header)
        self._command += ["-include", str(header)]
        return _start(Path(f"{header}{Path(made).suffix}"), command, made, "")

    def _stand_in_for_torch(self) -> Future[Path]:
        """The linker needs only the name of torch's library, and reading its symbols would double a build."""
        command = [self._command[0], "-shared", "main.cpp", "-Wl,-soname,libtorch_cpu.so", "-o", "made.so"]
        path = self._path("", command, ".so")
        self._command = [
            *(word for word in self._command if not word.startswith("-ltorch")),
            "-Wl,--no-as-needed",
            str(path),
        ]
        return _start(path, command, "made.so", "")

    def _path(self, text: str, command: list[str], suffix: str) -> Path:
        return self._folder / f"{digest(text, command, self._compiler, torch.__version__)}{suffix}"


def _start(path: Path, command: list[str], made: str, text: str, needs: Sequence[Future[Path]] = ()) -> Future[Path]:
    def run() -> Path:
        if not _is_whole(path):
            for need in needs:
                need.result()
            _compile(path, command, made, text)
        return path

    for finished in [key for key, future in _started.items() if future.done()]:  # a failure is not remembered
        del _started[finished]
    if path not in _started:
        pool = ThreadPoolExecutor(1)
        _started[path] = pool.submit(run)
        pool.shutdown(wait=False)
    return _started[path]


def _compile(path: Path, command: list[str], made: str, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, "main.cpp").write_text(text)
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            first = re.search(r"error: .*", done.stderr)
            cause = first[0] if first else done.stderr.strip()[-200:] or f"exit status {done.returncode}"
            raise CompilerError(f"{command[0]} says {cause}\n{done.stderr}")
        _receipt(path, Path(folder, made).stat().st_size).touch()
        os.replace(Path(folder, made), path)


def _receipt(path: Path, size: int) -> Path:
    return path.with_name(f"{path.name}.{size}")


def _is_whole(path: Path) -> bool:
    """A crash of the machine can cut short even a file that was renamed into place."""
    return path.exists() and _receipt(path, path.stat().st_size).exists()
