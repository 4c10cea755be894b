"""What enters native code is checked and kept alive, and its threads, stack and memory are ordinary."""

import os
import sys
import threading

import pytest
import torch
from torch import nn

import aotmod
from aotmod.dispatch import catalog
from helpers import close, compile, counts, gradients, is_fused, run_python, same_training

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_kernels_refuse_every_tensor_that_they_cannot_read(hit_path):
    x = torch.randn(4, 6)
    compile(lambda x: x * 2)(x)
    (executable,) = catalog._executables.values()
    short = x.clone()
    short.untyped_storage().resize_(8)
    lazy = torch._neg_view(x), torch._efficientzerotensor((4, 6))
    for bad in (None, x.double(), x[:3], x.t().contiguous().t(), x.to_sparse(), x.to("meta"), short, *lazy):
        with pytest.raises(RuntimeError, match="an input"):
            executable.run([bad])
    close(executable.run([x])[0], x * 2)


def test_odd_gradients_saved_tensors_and_freed_weights(hit_path):
    layer = nn.Sequential(nn.Linear(32, 48), nn.Tanh())
    compiled, x = compile(layer), torch.randn(5, 32, requires_grad=True)
    close(*(torch.autograd.grad(m(x).sgn().sum(), x) for m in (compiled, layer)))  # a gradient with no memory
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().t().contiguous().t(), lambda t: t):
        outputs = compiled(x), layer(x)
    close(*(gradients(output, layer, x) for output in outputs))
    output = compiled(x)
    layer[0].weight.untyped_storage().resize_(0)
    for step in (lambda: compiled(x), lambda: output.sum().backward()):
        with pytest.raises(RuntimeError):
            step()
    assert counts() == (1, 1)


def test_empty_tensors(hit_path):
    def run(x, prefix):
        return torch.cat([prefix, x], 1).sin(), prefix.transpose(1, 2) @ prefix, prefix @ x[0].t()

    compiled = compile(run)
    same_training(compiled, run, torch.randn(2, 5, 8, requires_grad=True), torch.randn(2, 0, 8, requires_grad=True))
    assert is_fused(compiled)


def test_a_fake_kernel_may_be_wrong_about_strides_but_not_about_dtypes(hit_path):
    dtypes = [torch.float32]

    @torch.library.custom_op("driver::turned", mutates_args=())
    def turned(x: torch.Tensor) -> torch.Tensor:
        return (x.t() * 2).contiguous().t().to(dtypes[0])

    turned.register_fake(lambda x: torch.empty_like(x))
    compiled, x = compile(lambda x: turned(x) + x), torch.randn(3, 5)
    close(compiled(x), 3 * x)
    dtypes[0] = torch.float16
    with pytest.raises(aotmod.CompileError, match="gave torch.float16"):
        compiled(x)


def test_the_thread_count_changes_between_forward_and_backward():
    def run(x, w):
        return (x * w).sin().sum() + (x * w).var()

    x, w = torch.rand(400_000), torch.tensor(0.5, requires_grad=True)
    compiled, wanted = compile(run), torch.autograd.grad(run(x, w), w)
    for later in (1, 16):
        torch.set_num_threads(2)
        output = compiled(x, w)
        torch.set_num_threads(later)
        close(torch.autograd.grad(output, w), wanted, 1e-3)
    assert is_fused(compiled) and counts() == (1, 1)


def test_other_threads_run_during_a_long_kernel_and_may_replace_its_weights(hit_path):
    def run(x, weight):
        return (x + 2).log().sin().mul(0.5).asin() * weight

    x, weight = torch.rand(2_000_000), torch.ones(2_000_000)
    compiled, wanted, swaps, started = compile(run), run(x, weight), [], threading.Event()
    compiled(x, weight)

    def swap():
        started.wait()
        weight.data = torch.ones(2_000_000)
        swaps.append(1)

    thread, interval = threading.Thread(target=swap), sys.getswitchinterval()
    thread.start()
    sys.setswitchinterval(1000)  # so the other thread runs only where the lock is given up
    try:
        started.set()
        outputs = [compiled(x, weight) for _ in range(20) if not swaps]
        assert swaps
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    close(outputs, [wanted] * len(outputs))


@linux
def test_a_small_stack_little_memory_and_no_needless_threads(tmp_path):
    code = """
        import json, os, resource, threading, time, torch, aotmod
        torch.set_num_threads(2)
        found = {}

        def tasks():
            time.sleep(0.2)  # those of the check are ending
            return len(os.listdir("/proc/self/task")) - threading.active_count()

        small, before = aotmod.compile(lambda x, w: (x * 2 + 1, x[:1] @ w.t()), dynamic=True, strict=True), tasks()
        w = torch.empty(256, 256).normal_()
        small(torch.ones(64, 256), w)
        found["threads for a small call"] = tasks() - before
        small(torch.ones(640, 256), w)
        found["threads for a large call"] = tasks() - before

        def deep(x, w):
            for _ in range(150):
                x = torch.tanh(x @ w)
            return x

        args, compiled = (torch.randn(4, 16), torch.randn(16, 16) / 8), aotmod.compile(deep, strict=True)
        compiled(*args)
        threading.stack_size(52 << 10)
        thread = threading.Thread(target=lambda: found.update(deep=torch.allclose(compiled(*args), deep(*args))))
        thread.start(), thread.join()
        threading.stack_size(0)

        attend = aotmod.compile(lambda q, k: torch.nn.functional.scaled_dot_product_attention(q, k, k), dynamic=True)
        attend(torch.randn(2, 2, 70, 4), torch.randn(2, 2, 90, 4))
        outer = aotmod.compile(lambda x: x[:, None] * x, dynamic=True)
        outer(torch.ones(5))
        q, k = torch.randn(2, 2, 64, 4), torch.ones(2, 2, 600_000, 4)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
        found["attention"] = round(attend(q, k).mean().item(), 2)
        try:
            outer(torch.ones(100_000))
        except RuntimeError as error:
            found["allocation fails"] = "allocate" in str(error)
        print(json.dumps({**found, "eager": aotmod.stats().eager_calls}))
    """
    assert run_python(code, tmp_path, OMP_NUM_THREADS="2") == {
        **{"threads for a small call": 0, "threads for a large call": 1, "deep": True},
        **{"attention": 1.0, "allocation fails": True, "eager": 0},
    }


@linux
def test_libraries_keep_no_descriptor_open_and_are_never_mistaken_for_each_other():
    x, open_files = torch.arange(8.0), []
    for function in (lambda x: x + 101, lambda x: x * 102, lambda x: x - 103):
        close((compiled := compile(function))(x), function(x))
        open_files.append(len(os.listdir("/proc/self/fd")))
        assert is_fused(compiled)
    assert len(set(open_files)) == 1


@linux
def test_object_code_loads_where_the_free_pages_lie_gigabytes_apart(tmp_path):
    code = """
        import ctypes, json, torch, aotmod
        from layers import Block
        libc, gap = ctypes.CDLL(None), 3 << 30
        libc.mmap.restype = ctypes.c_size_t
        libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
        libc.munmap.argtypes = ctypes.c_size_t, ctypes.c_size_t
        reserve = lambda size: libc.mmap(0, size, 0, 0x22, -1, 0)  # private and anonymous, with no access
        aotmod.compile(torch.sin)(torch.ones(2))
        start = reserve(600 * gap)
        while reserve(4096) > start:
            pass
        for index in range(1, 600):
            libc.munmap(start + index * gap, 4096 * (1 + index % 4))
        block, x = Block(), torch.randn(1, 40, 64)
        print(json.dumps(torch.allclose(aotmod.compile(block, strict=True)(x), block(x), atol=1e-5)))
    """
    assert run_python(code, tmp_path)


@torch.no_grad()
def test_small_outputs_are_ordinary_tensors():
    compiled = compile(lambda x: x + 1, dynamic=True)
    for size in (2, 16, 17, 256, 257):
        outputs = [compiled(torch.full((size,), float(i))) for i in range(20)]
        del outputs[::2]
        outputs += [compiled(torch.zeros(size)) for _ in range(20)]
        assert [out.unique().tolist() for out in outputs] == [[i + 1] for i in (*range(1, 20, 2), *[0] * 20)]
        assert {(out.data_ptr() % 64, out.untyped_storage().nbytes()) for out in outputs} == {(0, 4 * size)}
        grown, shared, lazy = outputs.pop().resize_(1000), outputs.pop().share_memory_(), outputs[-1]._lazy_clone()
        assert grown[:size].sum() == shared.sum() == lazy.add_(1).sum() / 2 == outputs[-1].sum() == size
    assert counts() == (1, 1)
