import copy

import pytest
import torch
from torch import nn

import aotmod
from helpers import aten_calls, close, compile, counts, gradients, run_python

quantization = pytest.importorskip("torchao.quantization")
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig  # noqa: E402
from torchao.quantization.granularity import PerGroup  # noqa: E402

CONFIGS = {
    "int8": lambda: quantization.Int8WeightOnlyConfig(set_inductor_config=False),
    "int8 in groups": lambda: quantization.Int8WeightOnlyConfig(granularity=PerGroup(32), set_inductor_config=False),
    "int8 by int8": lambda: quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "unpacked int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "packed int4": lambda: PrototypeInt4WeightOnlyConfig(32, set_inductor_config=False),
}


def quantised(form, dtype=torch.float32, depth=3):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.GELU()) for _ in range(depth))).to(dtype)
    quantization.quantize_(model, CONFIGS[form]())
    return model


def same_but_for_rounding(got, wanted):
    """A sum in another order may round an activation to the next int8 or bfloat16."""
    assert got.dtype is wanted.dtype and (got - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("form", CONFIGS)
@torch.no_grad()
def test_quantised_layers_share_a_build_and_see_new_weights(form):
    plain, x = quantised(form), torch.randn(2, 10, 96)
    model = compile(plain)
    for change in (
        lambda: None,
        lambda: plain.load_state_dict(quantised(form).state_dict()),
        lambda: setattr(plain[2][0], "weight", quantised(form)[0][0].weight),
    ):
        change()
        same_but_for_rounding(model(x), plain(x))
    assert counts() == (1, 1) and not aten_calls(model)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base.requires_grad_(False), nn.Linear(96, 4), nn.Linear(4, 96)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("form", ["int8", "unpacked int4"])
def test_adapters_train_on_top_of_frozen_quantised_layers(form):
    plain, x = nn.Sequential(*map(Adapted, quantised(form))), torch.randn(12, 96)
    model = compile(plain)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = model(x)
    close(gradients(result, model), gradients(plain(x), plain))
    assert {t.dtype for t in saved if t.numel() == 96 * 96} == {torch.int8} and not aten_calls(model)


def test_packed_int4_has_no_derivative_and_says_so():
    plain, x = quantised("packed int4"), torch.randn(3, 96, requires_grad=True)
    with pytest.warns(aotmod.EagerFallbackWarning, match=r"no derivative(?s:.*)no_grad"):
        close(aotmod.compile(plain, backend="aten")(x), plain(x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", CONFIGS)
@torch.inference_mode()
def test_each_form_has_kernels_for_any_number_of_rows(form, dtype):
    model = compile(plain := quantised(form, dtype))
    for size in ((2, 5), (3, 40), (4, 2), (1, 1)):
        same_but_for_rounding(model(x := torch.randn(*size, 96).to(dtype)), plain(x))
    assert counts()[0] == 3 and not aten_calls(model)


@torch.no_grad()
def test_verify_looks_inside_quantised_weights():
    model = compile(quantised("packed int4", torch.bfloat16, depth=1), backend="aten")
    report = aotmod.verify(model, torch.randn(3, 96).bfloat16())
    assert report and not report.eager_calls


@pytest.mark.exhaustive
def test_a_quantised_model_is_saved_and_loaded(tmp_path):
    model = compile(quantised("int8 by int8"))
    with torch.no_grad():
        model(torch.randn(5, 96))
    aotmod.save(model, tmp_path / "model.aotmod")
    code = """
        import torch, aotmod, test_quantised as t
        plain, x = t.quantised("int8 by int8"), torch.randn(5, 96)
        aotmod.load("model.aotmod")
        with torch.no_grad():
            t.same_but_for_rounding(t.compile(plain)(x), plain(x))
        print(list(t.counts()))
    """
    assert run_python(code, tmp_path) == [0, 0]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(8, 8, batch_first=True), nn.GRUCell(8, 8)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        states, (last, _) = self.lstm(self.blocks(x))
        return self.head(states).softmax(-1), self.cell(last[0])


with_packed_operators = pytest.mark.skipif(
    torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="needs FBGEMM"
)


@with_packed_operators
@pytest.mark.filterwarnings("ignore:.*deprecated")
@torch.no_grad()
def test_a_packed_sequence_runs_eagerly_through_a_quantised_lstm():
    lstm = torch.ao.quantization.quantize_dynamic(Tagger().eval()).lstm
    x = nn.utils.rnn.pack_sequence([torch.randn(3, 8), torch.randn(2, 8)])
    with pytest.warns(aotmod.EagerFallbackWarning, match="Pass it padded"):
        close(aotmod.compile(lstm, backend="aten")(x)[1], lstm(x)[1])


@with_packed_operators
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@torch.no_grad()
def test_quantize_dynamics_packed_operators_run_between_kernels(dtype, cache):
    quantise = lambda model: torch.ao.quantization.quantize_dynamic(model.eval(), dtype=dtype)
    plain = quantise(Tagger())
    model = compile(plain)
    for size in ((2, 5), (3, 7), (4, 9), (8, 8)):
        close(model(x := torch.randn(*size, 8)), plain(x), 0.02)
    plain.load_state_dict(quantise(Tagger()).state_dict())
    close(model(x), plain(x), 0.02)
    assert counts()[0] == 2 and not aten_calls(model)
    plain.head = quantise(nn.Sequential(nn.Linear(8, 5)))[0]
    close(model(x), plain(x), 0.02)
    aotmod.reset()
    close(compile(copy.deepcopy(plain))(x), plain(x), 0.02)
    assert counts() == (0, 0)
