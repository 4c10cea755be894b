"""Gets the C++ extensions that speed up a call: from the cache, from an artifact, or by a background compile.

No result waits for them, and none depends on them. They are compiled once for a machine, its torch and its Python.
"""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from ..plan.errors import log
from ..runtime.native import loader
from ..store import cache, fingerprint
from ..store.archive import Archive
from . import process

DELAY = 2  # seconds from a build to the compiler's start, so that a short program never starts it

_OPTIMISATION = {loader.SUPPORT: "-O2", loader.NODE: "-O1"}
# The compiler leads a process group. When the pipe from this process closes, however that comes about, all of it ends.
_WATCHED = 'exec 3<&0; (read _ <&3; rm -rf "$TMPDIR"; kill -9 0) >/dev/null 2>&1 &'
# Linux may share the cores equally among sessions, whatever `nice` says. Each of torch's teams would then wait for the
# one thread that has lost its core to the compiler. But on a busy machine, one that yields takes minutes.
_YIELDING = '(echo 19 >/proc/self/autogroup) 2>/dev/null; exec nice -n 19 "$@"'
_AWAITED = 'exec "$@"'

listeners: list[Callable[[], None]] = []  # called under process.lock when an extension has arrived


class _Job:
    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.is_wanted = threading.Event()
        self.compiler: subprocess.Popen[str] | None = None
        self.is_awaited = self.is_closed = False


_job = _Job()


def install(binaries: dict[str, bytes]) -> None:
    """Load the extensions that are not loaded yet, and switch the existing variants and builds over to them."""
    with process.lock:
        if missing := {name: binaries[name] for name in binaries.keys() - loader.binaries.keys()}:
            try:
                loader.load_extensions(missing)
            except ImportError as error:  # such as a system library that is too old for them
                log.info("the C++ extensions cannot be loaded: %s", error)
            for listener in listeners:
                listener()


def request() -> None:
    """Load the extensions from the cache, or start to compile them."""
    if _job.thread or _job.is_closed or loader.IS_FREE_THREADED or len(loader.binaries) == len(_OPTIMISATION):
        return
    for path, entry in cache.find("extension", fingerprint.extensions()):
        install(entry.extensions)
        cache.mark_used(path)
    if len(loader.binaries) < len(_OPTIMISATION) and fingerprint.compiler():
        _job.thread = threading.Thread(target=_compile_missing, name="aotmod", daemon=True)
        _job.thread.start()


def wait(timeout: float | None) -> bool:
    if thread := _job.thread:
        _job.is_awaited = timeout != 0
        _job.is_wanted.set()
        thread.join(timeout)
        _job.is_awaited = False
    return not (thread and thread.is_alive())


def _compile_missing() -> None:
    _job.is_wanted.wait(DELAY)
    try:
        for name in (name for name in _OPTIMISATION if name not in loader.binaries and not _job.is_closed):
            binaries = {name: _compile(name)}
            cache.put("extension", fingerprint.extensions(), name.encode().hex(), Archive(extensions=binaries))
            install(binaries)
    except OSError as error:
        log.info("the C++ extensions cannot be compiled, so calls go through Python: %s", error)


def _compile(name: str) -> bytes:
    torch_folder = Path(torch.__file__).parent
    command = [fingerprint.compiler(), "-std=c++20", "-shared", "-fPIC", "-w", "-DNDEBUG", _OPTIMISATION[name]]
    command += ["-fvisibility=hidden", "-fno-plt"]  # a short call makes hundreds of calls
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [f"-I{torch_folder / 'include'}", f"-I{sysconfig.get_path('include')}", f"{name}.cpp"]
    command += [f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-s"]
    script = f"{_WATCHED} {_AWAITED if _job.is_awaited else _YIELDING}"
    folder = tempfile.mkdtemp(prefix="compiling-", dir=cache.usable_folder())  # no finalizer for a forked child to run
    try:
        _job.compiler = subprocess.Popen(
            ["/bin/sh", "-c", script, "sh", *command, "-o", f"{folder}/{name}.so"],
            cwd=Path(loader.__file__).parent,
            env={**os.environ, "TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        with _job.compiler as compiler:
            output = compiler.stdout.read() if compiler.stdout and not _job.is_closed else ""
            if _job.is_closed or compiler.wait():
                raise OSError("the program has ended" if _job.is_closed else f"{command[0]} says {output[:2000]}")
            return Path(folder, f"{name}.so").read_bytes()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@atexit.register
def cancel() -> None:
    """End the compiler, and start no other."""
    _job.is_closed = True
    if _job.compiler and _job.compiler.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(_job.compiler.pid, signal.SIGKILL)
    wait(None)  # Python would end the thread as it loads an extension, and that aborts the process


def _forget() -> None:
    global _job
    if _job.compiler and _job.compiler.stdin:
        _job.compiler.stdin.close()
    _job = _Job()


process.register_at_fork(after_in_child=_forget)
