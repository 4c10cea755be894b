"""What cannot be checked or replayed runs eagerly, once warned of, and never wrongly."""

import ctypes
import itertools
import os
import random
import threading
import time
import zlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aotmod
from helpers import close, compile, counts, lenient

X = torch.tensor([1.0, 2.0])
OUTSIDE, TOTAL, TICKS, LOCK = [], 0, itertools.count(), threading.Lock()
ARRAY, LONG, LABS = np.ones(2, np.float32), [0.0] * 5000, ctypes.CDLL(None).labs


@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class Settings:
    pass


class Noisy:
    def __del__(self):
        OUTSIDE.append("gone")


def count_under_lock(x):
    global TOTAL
    with LOCK:
        TOTAL += 1
    return x


def swallow_everything(x):
    try:
        return x * zlib.adler32(b"a")
    except BaseException:
        return x * 0


CAUSES = {
    "random number that aotmod cannot draw again": [
        lambda x: np.random.shuffle(np.arange(2)) or x,
        lambda x: x * len(random.randbytes(1)),
    ],
    "calls zlib.adler32": [swallow_everything],
    "looks into a text": [lambda x: x * len(f"{x}")],
    "calls time.sleep": [lambda x: time.sleep(0) or x],
    "calls zlib.crc32": [lambda x: x * zlib.crc32(b"a")],
    "calls .*CFuncPtr|calls .*labs": [lambda x: x * LABS(-2)],
    "calls _?io.open": [lambda x: open(os.devnull).close() or x],
    "calls torch.(Event|Stream)": [lambda x: torch.Event("cpu") and x, lambda x: torch.Stream("cpu") and x],
    "advances global TICKS": [lambda x: x + (next(TICKS) < 0)],
    "changes Settings.__doc__": [lambda x: setattr(Settings, "__doc__", "used") or x],
    "makes a Noisy, which has a __del__": [lambda x: Noisy() and x],
    "under a lock": [count_under_lock],
    "asks a tensor for is_shared": [lambda x: x + x.is_shared()],
    "passes global ARRAY, a ndarray": [lambda x: x * torch.tensor([ARRAY, [1.0, 2.0]])],
    "over 4096 entries": [lambda x: x * sum(LONG), lambda x: x * sum(LONG[i] for i in range(len(LONG)))],
    "side effect in a checkpoint": [lambda x: checkpoint(lambda x: OUTSIDE.append(1) or x, x, use_reentrant=False)],
    "assigns to a tensor's .data": [
        lambda x: checkpoint(lambda x: setattr(x * 1, "data", x) or x, x, use_reentrant=False)
    ],
    "(?s)tests.opaque.*no fake kernel.*register_fake": [lambda x: opaque(x)],
    "(?s)memory.*torch.library.custom_op": [lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value],
    "manual_seed": [lambda x: torch.manual_seed(1) and x],
}


@pytest.mark.parametrize("cause, function", [(cause, f) for cause, functions in CAUSES.items() for f in functions])
def test_it_runs_eagerly_with_one_warning_and_no_further_trace(cause, function):
    def play(run):
        random.seed(0), np.random.seed(0), OUTSIDE.clear()
        return [run(X) for _ in range(6)], len(OUTSIDE), random.random(), np.random.rand()

    wanted = play(function)
    with pytest.warns(aotmod.EagerFallbackWarning, match=cause) as caught:
        close(play(lenient(function)), wanted)
    assert len(caught) == 1 and f"{__file__}:" in str(caught[0].message) and caught[0].filename == __file__
    assert aotmod.stats().eager_calls == 6 and aotmod.stats().traces <= 2
    with pytest.raises(aotmod.CompileError, match=cause):
        compile(function)(X)


@pytest.mark.parametrize("make", [X.to_sparse, lambda: torch.nested.nested_tensor([X, X[:1]]), X.to_mkldnn])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_unusual_tensors_run_eagerly_beside_a_compiled_variant(make):
    compiled = lenient(lambda x: x * 2)
    close(compiled(X), X * 2)
    with pytest.warns(aotmod.EagerFallbackWarning, match="not a plain dense tensor"):
        out = compiled(make())
    close(out.unbind()[0] if out.is_nested else out.to_dense(), X * 2)
    assert (aotmod.stats().builds, aotmod.stats().eager_calls) == (1, 1)


def test_a_fallback_ends_when_its_cause_does():
    class Debugged(nn.Module):
        debug = True

        def forward(self, x, scale):
            if self.debug:
                time.sleep(scale * 0)
            return x * scale

    layer = lenient(Debugged())
    with pytest.warns(aotmod.EagerFallbackWarning, match="time.sleep"):
        for step in range(40):
            layer(X, step + 0.5)
    layer.debug = False
    close(layer(X, 3.0), X * 3)
    assert vars(aotmod.stats()) == {"traces": 3, "builds": 1, "disk_hits": 0, "eager_calls": 40}


def test_arguments_may_be_passed_in_another_way_after_a_fallback():
    compiled = lenient(lambda x, mask=None: x.data_ptr() and x.cumsum(0))
    with pytest.warns(aotmod.EagerFallbackWarning):
        close([compiled(x=X), compiled(X), compiled(X, X)], [X.cumsum(0)] * 3)


def test_siblings_do_not_repeat_a_failed_trace():
    class Routed(nn.Linear):
        def forward(self, x, history):
            history[self.index] = x = super().forward(x) * self.scale
            return x if time.sleep(0) or self.index else -x

    layers = [Routed(2, 2) for _ in range(12)]
    for index, layer in enumerate(layers):
        layer.index, layer.scale = index, 1 / (index + 1)
    twins = [lenient(layer) for layer in layers]
    with pytest.warns(aotmod.EagerFallbackWarning, match="time.sleep"):
        for twin, layer in zip(twins, layers):
            close(twin(X, {}), layer(X, {}))
    assert aotmod.stats().traces == 1 and aotmod.stats().eager_calls == 12


def test_the_limit_counts_graph_nodes_and_not_calls():
    def idle(x):
        for _ in range(2500):
            x = x.contiguous()
        return x + 1

    close(compile(idle)(X), X + 1)
    with pytest.raises(aotmod.CompileError, match="limit of 2000 operations"), torch.no_grad():
        compile(lambda x: [x.sin() for _ in range(2500)])(X)
    assert counts()[1] == 1


@pytest.mark.parametrize("wrap", [compile, lenient])
def test_the_users_own_error_is_eagers_with_no_warning(wrap):
    layer = wrap(nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        layer(X)
    layer(torch.ones(3))
    assert counts()[1] == 1


def test_a_backend_that_fails_is_a_fallback():
    def broken(graph_module, example_inputs):
        raise NotImplementedError("no kernels today")

    with pytest.warns(aotmod.EagerFallbackWarning, match="no kernels today"):
        close(lenient(lambda x: x + 1, backend=broken)(X), X + 1)


def test_transforms_run_eagerly_and_then_compiled_calls_resume():
    compiled = lenient(lambda x: x.sin())
    compiled(X)
    with pytest.warns(aotmod.EagerFallbackWarning, match="torch.func transform"):
        close(torch.func.jacrev(compiled)(X), X.cos().diag())
    with pytest.warns(aotmod.EagerFallbackWarning, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        close(
            torch.autograd.forward_ad.unpack_dual(compiled(torch.autograd.forward_ad.make_dual(X, X))).tangent,
            X * X.cos(),
        )
    compiled(X)
    assert (aotmod.stats().traces, aotmod.stats().eager_calls) == (1, 2)


def test_the_default_device_is_guarded():
    compiled = compile(lambda x: (x + 1, torch.ones(2).device.type))
    with torch.device("cpu"):
        assert compiled(X)[1] == "cpu"
    with torch.device("meta"):
        assert compiled(X)[1] == "meta"
    assert compiled(X)[1] == "cpu" and counts()[0] == 3
