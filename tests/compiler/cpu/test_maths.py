"""The relative error of the inline functions. `make test-all` tries every float32."""

import pytest
import torch

import rig
from helpers import compile, is_fused

CHUNK = 1 << 20


def worst_units(function, cpu, step):
    x = torch.zeros(CHUNK)
    with rig.Recorder([x]) as recorder:
        result = function(x)
    recorder.graph.outputs.append(recorder.ref(result))
    _, calls, (call, _) = rig.run(recorder.graph, [x], cpu)
    assert not calls
    worst, info = 0, torch.finfo(torch.float32)
    for first in range(-(2**31), 2**31, CHUNK * step):
        x = torch.arange(first, first + CHUNK * step, step).int().view(torch.float32)
        got, wanted = call([x])[0].double(), function(x.double())
        is_same = (got == wanted.float()) | (got.isnan() & wanted.isnan())
        errors = (got - wanted).abs() / (info.eps * wanted.abs().clamp(min=info.tiny))
        worst = max(worst, float(errors.masked_fill(is_same, 0).nan_to_num(1e9).max()))
    return worst


@pytest.mark.parametrize("cpu", rig.TARGETS.values(), ids=rig.TARGETS)
@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf])
def test_a_spread_of_floats_is_within_four_units(function, cpu):
    assert worst_units(function, cpu, 2053) < 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf])
def test_every_float_is_within_four_units(function):
    assert worst_units(function, rig.target.host(), 1) < 4


def test_tanh_is_right_in_its_last_bit_where_it_saturates():
    x, compiled = torch.linspace(4, 12, 10_001), compile(lambda x: x.tanh())
    errors = (compiled(x).double() - x.double().tanh()).abs()
    assert errors.max() < 0.51 * 2**-24 and is_fused(compiled)
