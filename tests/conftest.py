import gc
import signal
import threading
import weakref

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

import aotmod
from aotmod import twin
from aotmod.compiler.trace import tracer
from aotmod.dispatch import extensions
from aotmod.runtime.call.variant import Variant
from aotmod.runtime.native import llvm_guard_cache, loader

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
gc.set_threshold(50_000)  # tracing makes many objects, and each full collection walks torch and transformers


@pytest.fixture(autouse=True, scope="session")
def compiled_extensions(tmp_path_factory):
    """Every test starts with the C++ extensions loaded, so none depends on when they arrive. Workers share them."""
    folder = tmp_path_factory.getbasetemp().parent / "aotmod-extensions"
    with pytest.MonkeyPatch.context() as patch, FileLock(f"{folder}.lock"):
        patch.setenv("AOTMOD_CACHE_DIR", str(folder))
        patch.delenv("AOTMOD_NO_CACHE", raising=False)
        extensions.request()
        aotmod.wait()


@pytest.fixture(params=["native", "python"])
def hit_path(request, monkeypatch):
    """Run a test with the C++ extensions ("native"), and as before they arrive ("python", with LLVM's guard cache).

    A test may also ask for "guard_cache": the extensions with no inline cache. For "aten" all three are one path.
    """
    if request.param == "python":
        monkeypatch.setattr(loader, "support", None)
        monkeypatch.setattr(loader, "node", None)
        monkeypatch.setattr(twin, "_classes", weakref.WeakValueDictionary())  # an earlier class may call natively
    if request.param == "guard_cache":
        monkeypatch.setattr(Variant, "has_cache_entry", False)
    monkeypatch.setattr(llvm_guard_cache, "WARM_CALLS", 1)
    return request.param


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch, tmp_path):
    monkeypatch.setenv("AOTMOD_NO_CACHE", "1")
    monkeypatch.setenv("AOTMOD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("AOTMOD_DISABLE", raising=False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    aotmod.reset()


@pytest.fixture(autouse=True)
def no_internal_errors(monkeypatch):
    """A trace goes on after a slip of aotmod's own, with a weaker plan. In a test that is a failure."""
    found, own_error = [], tracer._own_error
    monkeypatch.setattr(tracer, "_own_error", lambda *args: found.append(own_error(*args)) or found[-1])
    yield found
    assert not any(found)


@pytest.fixture
def ctrl_c():
    """Gives a timer that presses Ctrl-C. A process that a shell starts in the background would ignore that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    callbacks, gc.callbacks[:] = list(gc.callbacks), []  # Python drops what is raised in one, and hypothesis adds one
    yield threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    gc.callbacks[:] = callbacks
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Turns the disk cache on, and gives its folder."""
    monkeypatch.delenv("AOTMOD_NO_CACHE")
    return tmp_path / "cache"


@pytest.fixture(params=["aten", "auto"])
def backend(request):
    return request.param
