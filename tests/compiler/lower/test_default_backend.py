"""The default backend's kernels and ATen calls give eager's results, through `compile`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotmod
from helpers import aten_calls, close, compile, counts, is_fused, pair, same_training
from layers import Block


@pytest.mark.parametrize("threads", [1, 2])
def test_products_of_every_size_and_layout(threads):
    def products(a, b, c, bias):
        return (
            F.linear(a, b, bias),
            a @ c,
            a.T @ a,
            torch.addmm(a[:1, :1], a[:1], b.T, alpha=2, beta=0.5),
            F.linear(a[:, ::2], b[:, ::2]),
        )

    torch.set_num_threads(threads)
    compiled = compile(products, dynamic=True)
    for m, k, n in [(3, 6, 7), (2, 16, 16), (4, 64, 64), (5, 34, 131), (8, 300, 400), (9, 70, 18), (100, 90, 80)]:
        inputs = torch.randn(m, k), torch.randn(n, k), torch.randn(k, n), torch.randn(n)
        close(compiled(*inputs), products(*inputs), 1e-3)
    assert not aten_calls(compiled) and counts()[0] == 1


def test_batched_products_train():
    def scores(q, k, bias):
        return torch.baddbmm(bias, q, k.transpose(1, 2), alpha=0.5)

    compiled = compile(scores, dynamic=True)
    for batch, length, width in [(3, 4, 5), (2, 70, 48)]:
        inputs = torch.randn(batch, length, width), torch.randn(batch, length, width), torch.randn(batch, 1, length)
        same_training(compiled, scores, *(t.requires_grad_() for t in inputs), tolerance=1e-3)
    assert not aten_calls(compiled) and counts() == (1, 1)


@pytest.mark.parametrize("kind, threads", [("causal", 1), ("masked", 2), ("grouped", 2)])
def test_attention_of_every_length(kind, threads):
    def attend(q, k, v, mask):
        options = {
            "causal": {"is_causal": True},
            "masked": {"attn_mask": mask, "scale": 0.3},
            "grouped": {"enable_gqa": True},
        }
        return F.scaled_dot_product_attention(q, k, v, **options[kind])

    torch.set_num_threads(threads)
    compiled = compile(attend, dynamic=True)
    for queries, keys, width in [(3, 5, 8), (17, 4, 16), (150, 131, 20)]:
        q = torch.randn(2, 4, queries, width, requires_grad=True)
        k, v = (torch.randn(2, 2 if kind == "grouped" else 4, keys, width, requires_grad=True) for _ in range(2))
        mask = torch.rand(2, 1, queries, keys) > 0.4
        mask[:, :, 1] = False  # a row that sees nothing
        same_training(compiled, attend, q, k, v, mask)
    with torch.no_grad():
        q[0, 0, 0, 0] = torch.nan
    close(compiled(q, k, v, mask), attend(q, k, v, mask))
    assert not aten_calls(compiled) and counts()[1] == 1


def test_explain_names_the_operators_that_are_aten_calls(hit_path):
    layer = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.ReflectionPad1d(1), nn.GELU(), nn.Linear(8, 4))
    compiled = compile(layer, dynamic=True)
    for batch in (2, 5):
        same_training(compiled, layer, torch.randn(batch, 2, 6))
    assert aten_calls(compiled) == {"aten.reflection_pad1d.default", "aten.reflection_pad1d_backward.default"}
    assert counts() == (1, 1)
    assert "ATen calls: aten.reflection_pad1d.default" in str(aotmod.explain(compiled))


def test_a_bad_index_raises_eagers_error_from_parallel_kernels(hit_path):
    torch.set_num_threads(2)
    table = nn.Embedding(100, 256)
    compiled, ids = compile(lambda ids: table(ids).softmax(-1)), torch.randint(100, (64, 64))
    with torch.no_grad():
        with pytest.raises(IndexError):
            compiled(ids + 50)
        close(compiled(ids), table(ids).softmax(-1))
    assert counts() == (1, 1)


def test_special_values_and_a_zero_divisor_behave_as_in_eager():
    def run(x, a, b):
        return x * 0, torch.div(a, b, rounding_mode="trunc"), a.fmod(b)

    compiled, x = compile(run), torch.tensor([torch.nan, torch.inf, 1])
    a, b = torch.tensor([7, -7, 7, -7, -6]), torch.tensor([2, 2, -2, -2, 3])
    close(compiled(x, a, b), run(x, a, b))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, a, b * 0)
    assert counts() == (1, 1)


def test_outputs_have_eagers_strides_whatever_is_simplified():
    def run(x):
        joined = torch.cat([torch.tensor([]), x.transpose(0, 1) * 2])
        return joined, joined[1], x.permute(2, 0, 1).sin()

    x = torch.randn(2, 3, 4)
    got, wanted = compile(run)(x), run(x)
    close(got, wanted)
    assert [t.stride() for t in got] == [t.stride() for t in wanted] and counts() == (1, 1)


def test_tanh_is_accurate_over_its_whole_range():
    special = torch.tensor([0.0, -0.0, 1e-42, torch.inf, -torch.inf, torch.nan, 3e38, -9.5])
    x = torch.cat([special, torch.logspace(-30, 2, 50_000), torch.linspace(-10, 10, 200_001)])
    compiled = compile(lambda x: x.tanh())
    got, wanted = compiled(x), x.double().tanh()
    torch.testing.assert_close(got.double(), wanted, rtol=3e-7, atol=1e-44, equal_nan=True)
    assert got.nan_to_num().abs().max() == 1 and torch.equal(got[:5].signbit(), x[:5].signbit()) and is_fused(compiled)


def test_erf_is_accurate_over_its_whole_range():
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 3e38, -9.5, 1e-42])
    x = torch.cat([special, torch.logspace(-30, 2, 50_000), torch.linspace(-6, 6, 200_001)])
    compiled = compile(lambda x: x.erf())
    got = compiled(x)
    torch.testing.assert_close(got.double(), x.double().erf(), rtol=4e-7, atol=1e-44, equal_nan=True)
    assert got[:4].tolist() == [0, 0, 1, -1] and got[1].signbit() and is_fused(compiled)


def gated_block():
    compiled, eager = pair(Block(128))
    x = torch.randn(8, 32, 128, requires_grad=True)
    return compiled, x, torch.autograd.grad(eager(x).sum(), x)


def test_a_backward_takes_over_saved_memory_unless_the_graph_is_retained():
    compiled, x, wanted = gated_block()
    loss, allocations = compiled(x).sum(), []
    for retain in (True, True, False):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            got = torch.autograd.grad(loss, x, retain_graph=retain)
        close(got, wanted, 1e-3)
        events = profile.profiler.kineto_results.events()
        allocations.append(sum(event.name() == "[memory]" and event.nbytes() == 2 * x.nbytes for event in events))
    assert allocations[0] == allocations[1] > allocations[2] and is_fused(compiled)


def test_a_backward_leaves_saved_memory_that_is_borrowed():
    compiled, x, wanted = gated_block()
    arrays = []

    def pack(tensor):
        arrays.append((array := tensor.detach().clone().numpy().copy(order="K"), array.copy()))
        return array

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.from_numpy):
        loss = compiled(x).sum()
    close(torch.autograd.grad(loss, x), wanted, 1e-3)
    assert arrays and all((array == before).all() for array, before in arrays) and is_fused(compiled)


def test_a_query_of_nan_spoils_no_gradient_of_a_value_that_it_does_not_see():
    attend = lambda *given: F.scaled_dot_product_attention(*given, is_causal=True)
    query, key, value = torch.randn(3, 1, 1, 20, 16)
    query[0, 0, 2, 0] = torch.nan
    compiled, value = compile(attend), value.clone().requires_grad_()
    got, wanted = (torch.autograd.grad(run(query, key, value).sum(), value)[0] for run in (compiled, attend))
    close(got[..., 3:, :], wanted[..., 3:, :])
    assert got[..., 3:, :].isfinite().all() and is_fused(compiled)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its fake kernel for pooling guards on each size's remainder")
@torch.no_grad()
def test_one_build_serves_strided_windows_at_every_image_size():
    stages = [nn.Conv2d(2, 3, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(3, 4, 4, 3), nn.MaxPool2d(2, ceil_mode=True)]
    layer = nn.Sequential(*stages, nn.AvgPool2d(2, 1))
    compiled = compile(layer, dynamic=True)
    for height, width in zip(range(100, 124), range(140, 90, -1)):
        close(compiled(x := torch.randn(3, 2, height, width)), layer(x))
    assert not aten_calls(compiled) and counts()[0] == counts()[1]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_several_blocks_of_keys(causal):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal)

    q, k, v = (torch.randn(1, 2, length, 8, requires_grad=True) for length in (1100 if causal else 70, 2100, 2100))
    mask = torch.rand(q.shape[2], 2100) > 0.5
    mask[0], mask[1, :1500], mask[2, 1000:] = False, False, False
    same_training(compiled := compile(attend), attend, q, k, v, mask)
    assert is_fused(compiled)


def test_dropout_draws_eagers_numbers_wherever_the_generator_stands(hit_path):
    def run(x):
        return F.dropout(x.t(), 0.3).tanh() + F.dropout(x * 2, 0.9).t()

    compiled = compile(run, dynamic=True)
    for skipped, rows in ((0, 5), (1, 104), (623, 2), (311, 1000)):
        x, found = torch.randn(rows, 3, requires_grad=True), []
        for function in (compiled, run):
            torch.manual_seed(rows)
            torch.rand(skipped)
            found.append([y := function(x), *torch.autograd.grad(y.sum(), x), torch.get_rng_state()])
        close(*found)
    assert aten_calls(compiled) == {"bernoulli_mask"}


def test_one_build_of_a_convolutional_network_trains_on_images_of_any_size():
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(8, 32)),
        *(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.Upsample(scale_factor=2)),
    )
    compiled = compile(model, dynamic=True)
    for shape in ((2, 3, 22, 26), (5, 3, 13, 18)):
        same_training(compiled, model, torch.randn(shape), tolerance=5e-3)
    assert not aten_calls(compiled) and counts() == (1, 1)
