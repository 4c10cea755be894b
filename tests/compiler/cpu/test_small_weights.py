"""Products of 8-bit and 4-bit weights against exact references, at each vector width."""

import math
import os
import random
from unittest import mock

import pytest
import torch

import rig
from aotmod.compiler.cpu import prologues
from aotmod.runtime.native import target
from aotmod.runtime.source import accepts

COUNT = int(os.environ.get("AOTMOD_TEST_PRODUCTS", 8))
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 8e-3}
MULTIPLIED = [torch.int8, torch.uint8] if torch.__version__ >= "2.12" else [torch.int8]  # what `_int_mm` takes
ROWS = [1, 1, 2, 3, 5, 8, 9, 17, 40, 70, 200]
NARROW_DOTS = target.host()._replace(features=tuple(f for f in target.host().features if "512" not in f))
TARGETS = rig.TARGETS | ({"avxvnni": NARROW_DOTS} if "avxvnni" in NARROW_DOTS.features else {})
aten = torch.ops.aten


def cases(cpu):
    for seed in range(COUNT):
        torch.manual_seed(seed)
        r = random.Random(f"{seed} {cpu.features}")
        torch.set_num_threads(r.choice([1, 2]))
        yield r


def codes(r, *size, dtype=torch.int8):
    """Random bytes, or only the two extremes, or only one of them."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    extremes = torch.tensor(r.choice([[low, high], [low], [high]]))
    values = extremes[torch.randint(len(extremes), size)] if r.random() < 0.4 else torch.randint(low, high + 1, size)
    return values.to(dtype)


@pytest.fixture
def fused():
    """Lists the weights that products have read in place."""
    found, make = [], prologues.Formula
    with mock.patch.object(prologues, "Formula", lambda *args: found.append(args) or make(*args)):
        yield found


def check(got, x, weights, start=0):
    """The error of a sum is measured against the size of its terms, and that of rounding against the result."""
    wanted, terms = x.double() @ weights.double() + start, x.double().abs() @ weights.double().abs() + abs(start)
    bound = 2e-6 * terms + TOLERANCE[x.dtype] * wanted.abs()
    assert got.dtype is x.dtype and ((got - wanted).abs() <= bound).all(), (x.shape, weights.shape, x.dtype)


@pytest.mark.parametrize("cpu", TARGETS.values(), ids=TARGETS)
def test_products_of_bytes_are_exact(cpu):
    for r in cases(cpu):
        m, n, k = r.choice(ROWS), r.choice([1, 5, 16, 50, 131]), r.choice([1, 7, 64, 100, 386, 4400])
        a, b = codes(r, m, k, dtype=r.choice(MULTIPLIED)), codes(r, n, k).t()
        if r.random() < 0.3:
            a, b = a.t().contiguous().t(), b.contiguous()
        if r.random() < 0.3:
            (got,), calls, *_ = rig.symbolically(torch._int_mm, [a, b], cpu)
            assert not calls
        else:
            (got,) = rig.natively(torch._int_mm, [a, b], cpu)
        assert torch.equal(got, (a.double() @ b.double()).int()), (m, n, k, a.dtype)


@pytest.mark.parametrize("cpu", rig.TARGETS.values(), ids=rig.TARGETS)
def test_int8_weights_are_read_in_place(cpu, fused):
    for count, r in enumerate(cases(cpu), 1):
        group, groups = r.choice([(7, 1), (100, 1), (1100, 1), (16, 3), (32, 5), (96, 13)])
        m, n, dtype = r.choice(ROWS), r.choice([3, 16, 50, 144]), r.choice([torch.float32, *TOLERANCE])
        is_backward, parts = r.random() < 0.3, r.choice([0, 1, 2])
        if dtype is torch.bfloat16 and (is_backward or cpu.has_matrix_unit or not cpu.is_x86):
            m = min(m, 16)  # oneDNN takes more
        weight = [codes(r, n, groups, group), torch.randn(n, groups, 1), codes(r, n, groups, 1)][: parts + 1]

        def dequantised(numbers, scale=None, zero=None, dtype=dtype, is_backward=is_backward):
            values = numbers.to(dtype) if zero is None else numbers.to(dtype) - zero.to(dtype)
            lines = (values if scale is None else values * scale).to(dtype).flatten(1)
            return lines if is_backward else lines.t()

        weights = dequantised(*weight)
        x, bias = torch.randn(m, len(weights)).to(dtype), torch.randn(weights.shape[1]).to(dtype)
        linear = lambda x, bias, *weight, f=dequantised: torch.addmm(bias, x, f(*weight))
        check(*rig.natively(linear, [x, bias, *weight], cpu, at_end=r.random() < 0.7), x, weights, bias.double())
        assert len(fused) == count


@pytest.mark.parametrize("cpu", rig.TARGETS.values(), ids=rig.TARGETS)
def test_packed_int4_weights_are_read_in_place(cpu, fused):
    for r in cases(cpu):
        group, groups = r.choice([32, 32, 64, 128, 256]), r.choice([1, 3, 5])
        m, n, dtype = r.choice(ROWS), r.choice([16, 48, 64, 96, 192, 208]), r.choice([torch.float32, *TOLERANCE])
        numbers = codes(r, n, groups * group, dtype=torch.uint8).int() // 16
        x, affine = torch.randn(m, groups * group).to(dtype), torch.randn(groups, n, 2).to(dtype)
        scale, zero = affine.double().repeat_interleave(group, 0).unbind(2)
        inputs, before = [x, aten._convert_weight_to_int4pack_for_cpu(numbers, 1), affine], len(fused)
        multiply = lambda x, packed, affine, group=group: aten._weight_int4pack_mm_for_cpu(x, packed, group, affine)
        check(*rig.natively(multiply, inputs, cpu, at_end=r.random() < 0.7), x, (numbers.t() - 8) * scale + zero)
        assert n < 64 or len(fused) > before


def test_a_weight_that_is_needed_whole_or_changes_first_is_stored(fused):
    def returned(x, numbers):
        return x @ (weights := numbers.float()), weights

    def updated(x, numbers):
        weights = numbers.float()
        aten.copy_(numbers, numbers.flip(0))
        return (x @ weights,)

    for function in (returned, updated):
        x, numbers = torch.randn(3, 32), torch.randint(-128, 128, (32, 32), dtype=torch.int8)
        with rig.Recorder([x, given := numbers.clone()]) as recorder:
            wanted = function(x, given)
        recorder.graph.outputs += map(recorder.ref, wanted)
        torch.testing.assert_close(
            tuple(rig.run(recorder.graph, [x, numbers], target.host())[0]), wanted, atol=1e-3, rtol=1e-5
        )
    assert not fused


def test_a_scale_that_is_not_finite_reaches_only_its_own_column():
    x, numbers, scale = torch.ones(2, 21), torch.ones(20, 21, dtype=torch.int8), torch.ones(20, 1)
    scale[3] = math.inf
    linear = lambda x, numbers, scale: x @ (numbers.float() * scale).t()
    torch.testing.assert_close(*rig.natively(linear, [x, numbers, scale], target.host()), linear(x, numbers, scale))


def test_an_infinite_activation_gives_the_infinities_of_eager():
    x, affine = torch.randn(2, 64), torch.rand(2, 64, 2) + 0.1
    x[0, 5] = math.inf
    inputs = [x, aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 64), dtype=torch.int32), 1), affine]
    multiply = lambda x, packed, affine: aten._weight_int4pack_mm_for_cpu(x, packed, 32, affine)
    torch.testing.assert_close(*rig.natively(multiply, inputs, target.host()), multiply(*inputs), atol=1e-4, rtol=1e-5)


def test_int4_kernels_are_refused_where_aten_packs_for_another_vector_width():
    inputs = [torch.randn(1, 32), torch.zeros(64, 16, dtype=torch.uint8), torch.randn(1, 64, 2)]
    with rig.Recorder(inputs) as recorder:
        recorder.graph.outputs.append(recorder.ref(aten._weight_int4pack_mm_for_cpu(*inputs[:2], 32, inputs[2])))
    *_, (_, guards) = rig.run(recorder.graph, inputs, target.host())
    assert accepts(guards, [])
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: "wider"):
        assert not accepts(guards, [])
