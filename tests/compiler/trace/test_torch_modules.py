"""torch's own modules on packed and padded batches, and operators whose fake kernels take less than the real ones."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import aotmod
from helpers import close, compile, counts, gradients, is_fused, lenient, same_training

LENGTHS = [4, 6, 2], [5, 1, 3], [7, 7, 7], [2, 3, 6], [6, 2, 2]


class Tagger(nn.Module):
    def __init__(self, layer, is_sorted=False, **padding):
        super().__init__()
        self.layer, self.is_sorted, self.padding = layer, is_sorted, padding

    def forward(self, x, lengths):
        rows, state = self.layer(rnn.pack_padded_sequence(x, lengths, True, self.is_sorted))
        return *rnn.pad_packed_sequence(rows, **self.padding), *(state if type(state) is tuple else [state])


def test_a_packed_lstm_is_one_loop_for_any_lengths():
    model = Tagger(nn.LSTM(4, 8), batch_first=True)
    compiled = compile(model)
    for lengths in LENGTHS:
        same_training(compiled, model, torch.randn(3, 7, 4, requires_grad=True), torch.tensor(lengths))
    assert counts()[0] == 1 and is_fused(compiled)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tagger(nn.GRU(4, 5, 2, bidirectional=True, dropout=0.5), padding_value=-1.0, total_length=9),
        lambda: Tagger(nn.LSTM(4, 5, bias=False, proj_size=3), is_sorted=True),
        pytest.param(lambda: Tagger(nn.RNN(4, 5, nonlinearity="relu")), marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_packed_layers_of_each_kind(make):
    model = make()
    compiled = compile(model, backend="aten")
    for lengths in LENGTHS[:3]:
        x, found = torch.randn(3, 7, 4, requires_grad=True), []
        for each in (compiled, model):
            torch.manual_seed(0)
            results = each(x, torch.tensor(sorted(lengths, reverse=True) if model.is_sorted else lengths))
            found.append((results, results[0].stride(), gradients(results, model, x)))
        close(*found)
    assert counts()[0] == 1


def test_a_packed_sequence_goes_in_and_out_and_keeps_a_nan_to_its_own_sequence():
    layer = nn.GRU(2, 3)
    compiled = compile(layer, backend="aten")
    for lengths in LENGTHS[:4]:
        x = torch.randn(7, 3, 2)
        x[0, torch.tensor(lengths).argmax()] = torch.nan
        given = rnn.pack_padded_sequence(x.requires_grad_(), lengths, enforce_sorted=False)
        results = [each(given) for each in (compiled, layer)]
        close(*results)
        close(*(torch.autograd.grad(rows.data.sum() + last.sum(), given.data) for rows, last in results))
    assert counts()[0] <= 2


def test_lengths_that_eager_refuses_raise_its_error():
    compiled = lenient(Tagger(nn.GRU(4, 2), is_sorted=True), backend="aten")
    with torch.no_grad():
        compiled(torch.randn(2, 3, 4), torch.tensor([3, 2]))
        assert counts()[0] == 1
        for lengths, message in (([2, 3], "sorted"), ([2, 0], "greater than 0")):
            with pytest.raises(RuntimeError, match=message):
                compiled(torch.randn(2, 3, 4), torch.tensor(lengths))


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2, **options).eval()


def padding(*lengths):
    return torch.arange(6) >= torch.tensor(lengths)[:, None]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("options", [{}, {"mask_check": False, "norm": nn.LayerNorm(8), "backend": "aten"}])
@torch.no_grad()
def test_an_encoder_gives_zeros_for_padding_exactly_where_eager_does(options):
    backend, model = options.pop("backend", "auto"), encoder(**options)
    compiled = compile(model, backend=backend)
    for mask in padding(6, 6, 6), padding(6, 2, 4), padding(5, 0, 3):
        x = torch.randn(3, 6, 8).masked_fill(mask[..., None], torch.nan)
        close(compiled(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))
    assert counts()[0] == 1
    x, mask = torch.randn(3, 6, 8), padding(6, 2, 4).flip(1)
    close(compiled(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))
    with torch.enable_grad():
        same_training(*(lambda x, m=m: m(x, None, padding(6, 2, 4)) for m in (compiled, model)), x.requires_grad_())
    assert counts()[0] <= 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_a_hook_that_would_see_a_nested_tensor_is_refused():
    model = encoder()
    model.layers[1].linear1.register_forward_hook(lambda *_: None)
    with pytest.raises(aotmod.CompileError, match="enable_nested_tensor=False"):
        compile(model, backend="aten")(torch.randn(2, 6, 8), src_key_padding_mask=padding(6, 2))


@pytest.mark.filterwarnings("ignore:.*uint8")
def test_masks_of_bytes():
    def pick(mask, x):
        return torch.where(mask, x, -x), x.where(mask, 1.0), torch.where(condition=mask, input=x, other=x * x), x[mask]

    compiled = compile(pick)
    for mask in [1, 0, 2], [0, 0, 255]:
        same_training(compiled, pick, torch.tensor(mask, dtype=torch.uint8), torch.randn(3, requires_grad=True))
    assert counts()[0] == 1


def test_a_hessian_for_each_point():
    layer = nn.Sequential(nn.Linear(3, 4), nn.Softplus(), nn.Linear(4, 1))
    function = torch.vmap(torch.func.hessian(lambda p: layer(p).sum() + p.sin().prod()))
    compiled = compile(function)
    x = torch.randn(5, 3)
    close(compiled(x), function(x))
    close(gradients(compiled(x), layer), gradients(function(x), layer))
    assert counts()[0] == 1


def test_masked_reductions_are_fused():
    def pool(x, mask):
        return torch.masked.mean(x, 1, mask=mask), torch.masked.softmax(x, 1, mask=mask)

    compiled = compile(pool)
    same_training(compiled, pool, torch.randn(3, 6, requires_grad=True), ~padding(6, 2, 4))
    assert counts() == (1, 1) and is_fused(compiled)


def test_an_operator_of_torch_with_no_fake_kernel_runs_between_two_graphs():
    def entropy(x):
        density = torch.histogram(x.tanh(), 4).hist / len(x)
        return -(density * density.clamp(min=1e-9).log()).sum()

    compiled = compile(entropy, backend="aten")
    for x in torch.randn(3, 9):
        close(compiled(x), entropy(x))
    assert counts()[0] == 1


@torch.no_grad()
def test_an_eager_operator_runs_under_the_autocast_around_it():
    layer = nn.RNN(4, 3)

    def encode(x):
        with torch.autocast("cpu"):
            return layer(rnn.pack_padded_sequence(x, [5, 2]))[0].data

    x = torch.randn(5, 2, 4)
    close(compile(encode, backend="aten")(x), encode(x), 0)
    assert counts()[0] == 1
