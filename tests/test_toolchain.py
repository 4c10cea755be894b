"""The C++ compiler: which one made a build, and what happens when it fails."""

import os
import shutil
import signal
import threading
import time

import pytest
import torch
import torch._inductor.config

import aotmod
from helpers import checks, close, compile, counts, is_fused, run_python


def run_sine(gain=2.5):
    compiled, x = compile(lambda x: x.sin() * gain, backend="inductor"), torch.randn(8)
    close(compiled(x), x.sin() * gain)
    return compiled


def test_the_key_has_inductors_settings_and_the_compiler(cache, monkeypatch, tmp_path):
    def builds():
        aotmod.reset()
        run_sine()
        return counts()[1]

    assert [builds(), builds()] == [1, 0]
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert [builds(), builds()] == [1, 0]
    with monkeypatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "0")
        assert builds() == 1
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))  # with no compiler, any compiler's kernels will do
    assert builds() == 0
    monkeypatch.setenv("CXX", shutil.which("sh"))
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="could not be built"):
        patch.setattr("aotmod.compiler.lower.inductor.lower", None)
        assert builds() == 1


@pytest.mark.parametrize(
    "script, words",
    [
        ('echo "main.cpp:1: fatal error: Python.h: No such file" >&2; exit 1', "Python.h"),
        (": > made.so; kill -9 $$", "exit status -9"),
    ],
)
def test_a_failed_or_killed_compiler_spoils_no_later_build(cache, monkeypatch, script, words):
    from aotmod.compiler.lower import toolchain

    gain, real = time.time() % 1, toolchain._compile  # a gain that no cache has seen
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match=f"slower aten backend.*{words}"):
        patch.setattr(toolchain, "_compile", lambda path, _, *rest: real(path, ["sh", "-c", script], *rest))
        assert checks(run_sine(gain))[0].startswith("replaced") and counts() == (1, 1)
    aotmod.reset()
    assert is_fused(run_sine(gain))


def test_a_library_that_was_cut_short_is_compiled_again(monkeypatch):
    from aotmod.compiler.lower import toolchain

    libraries, real = [], toolchain.Toolchain.kernels
    monkeypatch.setattr(toolchain.Toolchain, "kernels", lambda *args: libraries.append(real(*args)) or libraries[-1])
    run_sine(0.125)
    os.truncate(libraries[0].result(), 100)
    aotmod.reset()
    assert is_fused(run_sine(0.125))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_another_threads_build_leaves_the_child_able_to_build():
    inside = threading.Event()

    def slow(graph, inputs):
        inside.set()
        time.sleep(0.5)
        return graph

    thread = threading.Thread(target=lambda: compile(torch.cos, backend=slow)(torch.ones(2)))
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(int(compile(lambda x: x + 1)(torch.ones(())) != 2 or counts() != (2, 2)))
        finally:
            os._exit(2)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_clang_gives_right_results_on_several_threads(tmp_path):
    code = """
        import json, torch, aotmod
        def run(x, w):
            return (x * 2).sum(), (x[:4, :512] @ w.t()).sum()
        compiled = aotmod.compile(run, strict=True)
        sums = [float(t) for t in compiled(torch.ones(2000, 2000), torch.ones(512, 512))]
        print(json.dumps([sums, aotmod.explain(compiled).variants[0].check]))
    """
    assert run_python(code, tmp_path, CXX="clang++", OMP_NUM_THREADS="2") == [[8e6, 2**20], "checked: agrees with ATen"]
