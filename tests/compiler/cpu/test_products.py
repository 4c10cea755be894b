"""Products and attention against float64, at each vector width, with static and symbolic sizes."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import rig

COUNT = int(os.environ.get("AOTMOD_TEST_PRODUCTS", 24))
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
aten = torch.ops.aten

pytestmark = pytest.mark.parametrize("cpu", rig.TARGETS.values(), ids=rig.TARGETS)


def cases(cpu, dtypes=(torch.float32, *TOLERANCE)):
    for seed in range(COUNT):
        torch.manual_seed(seed)
        r = random.Random(f"{seed} {cpu.features}")
        torch.set_num_threads(r.choice([1, 2]))
        dtype = r.choice(dtypes)
        yield r, torch.float32 if dtype is torch.float16 and cpu.is_x86 and not cpu.features else dtype


def check(function, inputs, cpu, is_symbolic=False, scale=1):
    if is_symbolic:
        got, calls, *_ = rig.symbolically(function, inputs, cpu)
        assert not calls
    else:
        got = rig.natively(function, inputs, cpu)
    wanted, tolerance = function(*(t.double() for t in inputs)), TOLERANCE[inputs[0].dtype]
    for a, b in zip(got, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        described = lambda text: f"{[(t.dtype, t.shape, t.stride()) for t in inputs]} {is_symbolic}: {text}"
        torch.testing.assert_close(a.double(), b, rtol=tolerance, atol=tolerance * scale, msg=described)


def matrix(r, shape, dtype, is_dense):
    form = r.choice(["rows", "columns"] + ([] if is_dense else ["rows", "columns", "gaps", "steps", "repeats"]))
    rows, columns = shape[-2:]
    make = lambda *last: torch.randn(*shape[:-2], *last).to(dtype)
    if form in ("gaps", "steps"):
        return make(rows, columns + 3)[..., 1:-2] if form == "gaps" else make(2 * rows, 3 * columns)[..., ::2, ::3]
    return (
        make(rows, columns)
        if form == "rows"
        else make(columns, rows).mT
        if form == "columns"
        else make(1, 1).expand(shape)
    )


def test_products(cpu):
    for r, dtype in cases(cpu):
        m, n = (r.choice([1, 2, 3, 5, 8, 9, 16, 17, 31, 48, 64, 100, 197]) for _ in range(2))
        k, batch = r.choice([1, 2, 7, 16, 33, 64, 130, 1100]), r.choice([(), (), (3,), (40,)])
        k = min(k, (1 << 20 if dtype.itemsize == 2 else 1 << 24) // (m * n * math.prod(batch) + 1))
        batch, is_symbolic = batch if k else (), r.random() < 0.3
        inputs = [matrix(r, (*batch, *shape), dtype, is_symbolic) for shape in ((m, k or 2), (k or 2, n))]
        if start := r.choice([None, None, (n,), (m, 1), (m, n)]):
            alpha, beta = r.choice([(1, 1), (1, 1), (0.5, 2), (1, 0)])
            add = torch.baddbmm if batch else torch.addmm
            function = lambda a, b, c, add=add, alpha=alpha, beta=beta: add(c, a, b, alpha=alpha, beta=beta)
            check(function, [*inputs, torch.randn(start).to(dtype)], cpu, is_symbolic, math.sqrt(k + 1))
        else:
            check(torch.bmm if batch else torch.mm, inputs, cpu, is_symbolic, math.sqrt(k + 1))


def test_large_products_on_blas_and_on_tiles(cpu):
    for name in ("skylake-avx512", "znver4") if cpu.is_x86 else (cpu.cpu,):
        for r, dtype in list(cases(cpu, [torch.float32, torch.float64]))[:3]:
            a, b = (matrix(r, shape, dtype, is_dense=True) for shape in ((300, 1100), (1100, 270)))
            check(torch.addmm, [torch.randn(270, dtype=dtype), a, b], cpu._replace(cpu=name), scale=40)


def attention_case(r, dtype):
    batch, heads, members, features = r.choice([1, 2]), r.choice([1, 2]), r.choice([1, 3]), r.choice([1, 8, 20, 64])
    queries, keys = r.choice([1, 1, 4, 17, 50, 100, 200]), r.choice([1, 4, 33, 200, 400])
    make = lambda heads, length: torch.randn(batch, length, heads, features).to(dtype).transpose(1, 2)
    inputs, is_causal = [make(heads * members, queries), make(heads, keys), make(heads, keys)], r.random() < 0.4
    if shape := not is_causal and r.choice(
        [None, (queries, keys), (batch, 1, 1, keys), (1, heads * members, queries, keys)]
    ):
        inputs.append(torch.randn(shape).masked_fill(torch.rand(shape) < r.choice([0.2, 0.9]), -math.inf).to(dtype))
    return inputs, is_causal


def test_attention(cpu):
    for r, dtype in cases(cpu):
        inputs, is_causal = attention_case(r, dtype)
        attend = lambda *given, c=is_causal: F.scaled_dot_product_attention(*given, is_causal=c, enable_gqa=True)
        check(attend, inputs, cpu)


def test_gradients_of_attention(cpu):
    for r, dtype in cases(cpu, [torch.float32, torch.float32, torch.float64]):
        inputs, is_causal = attention_case(r, dtype)

        def gradients(gradient, query, key, value, mask=None, is_causal=is_causal):
            saved = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=mask)
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
            return backward(gradient, query, key, value, *saved, 0.0, is_causal, attn_mask=mask)

        check(gradients, [torch.randn_like(inputs[0]), *inputs], cpu, scale=10)
