"""The C++ extensions: nothing waits for them, nothing changes when they arrive, and nothing is left behind."""

import json
import os
import shutil
import stat
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import stored_v1
import stored_v2
from aotmod.runtime.native import loader
from helpers import compile, counts, run_python, same_training, start_python

TRAIN = """
        import json, sys, torch, aotmod
        from aotmod.runtime.native import loader
        from layers import Block
        torch.manual_seed(0)
        model, x = aotmod.compile(Block(), strict=True), torch.randn(1, 4, 64, requires_grad=True)

        def step():
            y = model(x)
            return y.grad_fn.name(), y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()

        def python_calls():
            names = []
            sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
            model(x)
            sys.setprofile(None)
            return len(names)
"""


def fake_compiler(folder, script):
    path = folder / "fake-compiler"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
    return str(path)


def test_they_arrive_after_the_first_result_change_no_number_and_are_stored(cache, tmp_path):
    code = """
        before, earlier = step(), model(x)
        was_loaded = sorted(loader.binaries)
        aotmod.wait()
        after = [step() for _ in range(3)][-1]
        earlier.sum().backward()
        aotmod.save(model, "model")
        print(json.dumps([was_loaded, before[1:] == after[1:], python_calls(), aotmod.stats().builds]))
    """
    (tmp_path / "temporary").mkdir()
    compiler = shutil.which("clang++") or "g++"  # the tests' own are g++'s
    assert run_python(TRAIN + code, tmp_path, CXX=compiler, TMPDIR=str(tmp_path / "temporary")) == [[], True, 0, 1]
    assert sorted(path.name.split("-")[0] for path in cache.iterdir()) == ["build", "extension", "extension", "plan"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.iterdir()} == {0o600}
    assert not [path for path in (tmp_path / "temporary").rglob("*") if path.is_file()]
    warm = [["node", "support"], True, 0, 0]
    assert run_python(TRAIN + code, tmp_path, CXX="missing") == warm
    loading = TRAIN + "        aotmod.load('model')" + code
    assert run_python(loading, tmp_path, CXX="missing", AOTMOD_NO_CACHE="1") == warm


@pytest.mark.parametrize("script", [None, "echo 'fatal error: Python.h' >&2; exit 1", "kill -9 $$"])
def test_a_missing_or_failing_compiler_costs_only_speed(cache, tmp_path, script):
    code = """
        import warnings
        warnings.simplefilter("error")
        first = step()
        print(json.dumps([aotmod.wait(), step() == first, [*loader.binaries], aotmod.explain(model).variants[0].check]))
    """
    compiler = fake_compiler(tmp_path, script) if script else "missing"
    assert run_python(TRAIN + code, tmp_path, CXX=compiler) == [True, True, [], "checked: agrees with ATen"]
    assert sorted(path.name.split("-")[0] for path in cache.iterdir()) == ["build", "plan"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), 9)"])
def test_the_compiler_ends_with_the_program(cache, tmp_path, ending):
    code = f"""
        import os
        step()
        while not aotmod.wait(0.1) and not os.path.exists("started"):
            pass
        print(json.dumps(open("started").read()), flush=True)
        {ending}
    """
    compiler = fake_compiler(tmp_path, f"echo $$ >{tmp_path}/pid; mv {tmp_path}/pid {tmp_path}/started; sleep 100")
    out, _ = start_python(TRAIN + code, tmp_path, CXX=compiler).communicate(timeout=90)
    status, deadline = Path("/proc", json.loads(out).strip(), "stat"), time.monotonic() + 20

    def is_running():
        try:
            return status.read_text().split()[2] != "Z"
        except OSError:
            return False

    while is_running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running() and not [name for name in os.listdir(cache) if name.startswith("compiling")]


@pytest.mark.skipif(not os.access("/proc/self/autogroup", os.W_OK), reason="this kernel does not group sessions")
@pytest.mark.parametrize("timeout, priority", [(0, ["19", "19"]), (None, ["0", str(os.nice(0))])])
def test_the_compiler_has_the_lowest_priority_unless_it_is_awaited(cache, tmp_path, timeout, priority):
    code = f"""
        aotmod.dispatch.extensions.DELAY = 100
        step()
        while not aotmod.wait({timeout}):
            pass
        print(json.dumps([open("priority").read().split()[-2:], open("/proc/self/autogroup").read()]))
    """
    compiler = fake_compiler(tmp_path, f"(cat /proc/self/autogroup; nice) >{tmp_path}/priority; exit 1")
    own = Path("/proc/self/autogroup").read_text()
    assert run_python(TRAIN + code, tmp_path, CXX=compiler) == [priority, own]


@pytest.mark.parametrize("make", [torch.nn.Tanh, stored_v1.Recurrent, stored_v2.Valued], ids=["plain", "scan", "links"])
def test_only_a_backend_that_generates_kernels_uses_them(monkeypatch, make, backend):
    assert loader.support and loader.node
    monkeypatch.setattr(loader, "support", support := mock.Mock(wraps=loader.support))
    monkeypatch.setattr(loader, "node", node := mock.Mock(wraps=loader.node))
    layer, x = make(), torch.randn(30, 8, requires_grad=True)
    compiled = compile(layer, backend=backend)
    for _ in range(4):
        same_training(compiled, layer, x, tolerance=1e-3)
    assert counts()[1]
    assert bool(support.mock_calls) == bool(node.mock_calls) == (backend == "auto"), support.mock_calls[:1]


@pytest.mark.skipif(loader.IS_FREE_THREADED, reason="it loads no extensions")
def test_a_debugger_finds_this_processs_file_under_an_extensions_name():
    assert not loader.support.__spec__.origin.startswith("/proc/self")
