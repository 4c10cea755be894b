"""The support extension's products, convolutions and attention against float64, at each vector width."""

import ctypes
import math
import random
import subprocess
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from aotmod.compiler.lower.statements import dtype_code
from aotmod.compiler.lower.toolchain import SUPPORT_RECIPE, Toolchain
from aotmod.compiler.torch_api import codegen
from aotmod.runtime.native import loader
from aotmod.store import fingerprint
from helpers import TESTS

WIDTHS = {"AVX512": ["avx512", "avx2", "default"], "AVX2": ["avx2", "default"]}.get(
    torch.backends.cpu.get_cpu_capability(), ["default"]
)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 2**30)


@pytest.fixture(scope="module", params=WIDTHS)
def kernels(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, codegen.inductor_settings(False, False, False):
        tools = Toolchain(fingerprint.toolchain("inductor")["compiler"])
        patch.setenv("ATEN_CPU_CAPABILITY", request.param)
        flags = " ".join(codegen.cpp_command("main.cpp", links_torch=True)[0])
        assert ("CPU_CAPABILITY_AVX512" in flags, "CPU_CAPABILITY_AVX2" in flags) == (
            request.param == "avx512",
            request.param == "avx2",
        )
        support = loader._extension("aotmod_support", tools.extension(*SUPPORT_RECIPE).result().read_bytes())
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    headers = Path(loader.__file__).parent
    subprocess.run(
        ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", TESTS / "kernels.cpp", "-o", path], check=True
    )
    library = ctypes.CDLL(str(path))
    names = "matmul", "convolution", "attention"
    return types.SimpleNamespace(**{n: support.bind_run(ctypes.cast(library[n], ctypes.c_void_p).value) for n in names})


class Maker:
    """Tensors lie in NaN, which shows in the result if a kernel reads too far, and goes if it writes too far."""

    def __init__(self, seed, dtype):
        self.random = random.Random(seed)
        self.choice = self.random.choice
        torch.manual_seed(seed)
        torch.set_num_threads(self.choice([1, 2]))
        self.dtype = dtype

    def size(self, *large):
        return self.choice([1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 49, 64, 67, *large])

    def empty(self, *size, dense=False, order=None):
        order = order or self.random.sample(range(len(size)), len(size))
        stride, step = [0] * len(size), 1 if dense else self.choice([1, 1, 1, 2])
        for dim in reversed(order):
            stride[dim], step = step, step * size[dim] + (0 if dense else self.choice([0, 0, 3]))
        return torch.full((step + 80,), math.nan, dtype=self.dtype).as_strided(size, stride, self.random.randrange(40))

    def random_tensor(self, *size, **layout):
        return self.empty(*size, **layout).copy_(torch.randn(size))

    def check(self, got, wanted, scale):
        """Sums are in float32, so the only larger error is the rounding of the result."""
        allowed = torch.finfo(self.dtype).eps * wanted.abs() + 2e-6 * scale + 1e-7
        assert ((got.double() - wanted).abs() <= allowed).all()
        assert int((~torch.tensor([], dtype=self.dtype).set_(got.untyped_storage()).isnan()).sum()) == got.numel()


def check_product(kernels, make, out, a, b, bias):
    alpha, beta = make.choice([1, 1, -2]), make.choice([0, 1, 3])
    kernels.matmul([dtype_code(str(make.dtype)), alpha, beta, out, a, b, bias])
    a, b, bias = a.double(), b.double(), bias.double()
    make.check(out, alpha * a @ b + beta * bias, abs(alpha) * a.abs() @ b.abs() + beta * bias.abs())


@settings(max_examples=400)
@given(SEEDS, DTYPES)
def test_products(kernels, seed, dtype):
    make = Maker(seed, dtype)
    batch, m, k, n = make.choice([(), (), (1,), (3,)]), make.size(130, 300), make.size(0, 257, 700), make.size(200, 515)
    a, b, out = make.random_tensor(*batch, m, k), make.random_tensor(*batch, k, n), make.empty(*batch, m, n)
    bias = make.random_tensor(*make.choice([(n,), (1, n), (m, 1), (*batch, m, n)]))
    check_product(kernels, make, out, a, b, bias)


@settings(max_examples=100)
@given(SEEDS, DTYPES)
def test_one_row_by_a_small_dense_weight(kernels, seed, dtype):
    make = Maker(seed, dtype)
    k, n = (make.choice([4, 8, 16, 17, 24, 48, 128, 256]) for _ in range(2))
    a, b = make.random_tensor(1, k), make.random_tensor(k, n, dense=True, order=[1, 0])
    check_product(kernels, make, make.empty(1, n), a, b, make.random_tensor(n))


@settings(max_examples=200)
@given(SEEDS, DTYPES)
def test_convolutions(kernels, seed, dtype):
    make = Maker(seed, dtype)
    rank, has_bias = make.choice([1, 2]), make.choice([False, True])
    window, step, padding, dilation = (
        [make.choice(c) for _ in range(rank)] for c in ([1, 3, 4], [1, 2, 3], [0, 1, 5], [1, 2])
    )
    extent = [(w - 1) * d + make.size() for w, d in zip(window, dilation)]
    image = make.random_tensor(make.choice([1, 2, 3]), make.choice([1, 3, 17]), *extent)
    weight = make.random_tensor(make.size(), image.shape[1], *window)
    bias = make.random_tensor(len(weight))

    def convolve(prepare):
        given = [prepare(tensor.double()) for tensor in (image, weight, bias * has_bias)]
        return (F.conv1d, F.conv2d)[rank - 1](*given, step, padding, dilation)

    wanted = convolve(torch.positive)
    out = make.empty(*wanted.shape, dense=True, order=list(range(rank + 2)))
    numbers = [n for pair, unit in ((step, 1), (padding, 0), (dilation, 1)) for n in [unit, *pair][-2:]]
    kernels.convolution([dtype_code(str(dtype)), *numbers, int(has_bias), out, image, weight, bias])
    make.check(out, wanted, convolve(torch.abs))


@settings(max_examples=120)
@given(SEEDS, DTYPES)
def test_attention(kernels, seed, dtype):
    make = Maker(seed, dtype)
    batch, groups, members = make.choice([1, 2]), make.choice([1, 3]), make.choice([1, 2])
    queries, keys, width = make.size(97, 130, 200), make.size(193, 400, 1025, 2100), make.size()
    query = make.random_tensor(batch, groups * members, queries, width)
    key, value = (make.random_tensor(batch, groups, keys, width) for _ in range(2))
    mask = make.random_tensor(make.choice([1, batch]), make.choice([1, groups * members]), queries, keys)
    mask[..., 1:].masked_fill_(mask[..., 1:] > 0.5, -math.inf)
    causal, masked = make.choice([(0, 0), (1, 0), (0, 1)])
    out, given = make.empty(*query.shape), make.random_tensor(*query.shape)
    found = [make.empty(*tensor.shape, dense=True) for tensor in (query, key, value)]
    code, sums = dtype_code(str(dtype)), torch.empty(query.shape[:3])
    kernels.attention([code, causal, masked, query, key, value, mask, out, sums, given, *found])

    exact = [tensor.double().requires_grad_() for tensor in (query, key, value)]
    options = {"is_causal": bool(causal), "scale": 0.25, "enable_gqa": True}
    wanted = F.scaled_dot_product_attention(*exact, mask.double() if masked else None, **options)
    make.check(out, wanted, 10)
    for got, gradient in (
        zip(found, torch.autograd.grad(wanted, exact, given.double())) if dtype is torch.float32 else ()
    ):
        make.check(got, gradient, 20 + 10 * gradient.abs().max())
