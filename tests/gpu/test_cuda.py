"""Tracing, checking, Inductor's kernels and artifacts, on CUDA."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import aotmod
from helpers import checks, close, compile, counts, gradients, is_fused, pair, run_python, same_training
from layers import Block

randn = functools.partial(torch.randn, device="cuda")


def test_a_block_trains_on_triton_kernels():
    compiled, eager = pair(Block().cuda())
    for length in (4, 6, 9):
        same_training(compiled, eager, randn(2, length, 64), tolerance=1e-3)
    code = aotmod.explain(compiled, code=True).variants[0].code
    assert "triton" in code and "kernel path" not in code and counts() == (2, 2) and is_fused(compiled)


def test_convolutions_in_tf32_raise_no_alarm():
    stage = lambda a, b: [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.SiLU(), nn.AvgPool2d(2)]
    compiled, eager = pair(nn.Sequential(*stage(3, 64), *stage(64, 128)).cuda())
    close(compiled(x := randn(4, 3, 16, 16)), eager(x), 1e-2)
    close(list(compiled.buffers()), list(eager.buffers()), 1e-2)
    assert is_fused(compiled), checks(compiled)


def test_inputs_at_any_offset(hit_path):
    compiled, whole = compile(lambda x: x.add_(1) * 2), torch.zeros(80, device="cuda")
    for start in (0, 1, 3):
        wanted = (whole[start : start + 64] + 1) * 2
        close(compiled(whole[start : start + 64]), wanted)
    assert whole[3] == 3 and counts() == (1, 1)


def test_moving_to_the_gpu_makes_a_new_variant():
    compiled, eager = pair(nn.Linear(4, 4))
    for device in ("cpu", "cuda"):
        same_training(compiled.to(device), eager.to(device), torch.randn(3, 4, device=device))
    assert counts() == (2, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: F.binary_cross_entropy(x[:, 0].sigmoid(), x[:, 1]),
        lambda x, ids: F.binary_cross_entropy(x[:, 0].sigmoid(), x[:, 1].round()),
        lambda x, ids: F.embedding(ids, x.new_ones(12, 3)) * x[:, :1],
        lambda x, ids: F.cross_entropy(x, ids),
        lambda x, ids: x.flatten()[(x * 10).long().abs() * 3],
        lambda x, ids: torch.arange(14, device="cuda").index_select(0, torch.arange(len(x), device="cuda")),
    ],
    ids="probabilities labels embedding classes computed positions".split(),
)
def test_the_check_gives_the_gpu_no_value_that_it_refuses(function):
    compiled = compile(function)
    for length in (9, 11):
        x, ids = torch.rand(length, 12, device="cuda", requires_grad=True), torch.randperm(length, device="cuda")
        close(compiled(x, ids), function(x, ids))
    assert is_fused(compiled)


@pytest.mark.parametrize("lookup", ["F.embedding(ids, table)", "table.index_select(0, ids)"])
def test_a_negative_index_is_refused_as_in_eager(lookup, tmp_path):
    code = f"""
        import os, torch, torch.nn.functional as F, aotmod
        compiled, table = aotmod.compile(lambda table, ids: {lookup} * 2, strict=True), torch.ones(5, 3).cuda()
        compiled(table, torch.tensor([1, 4]).cuda())
        try:
            print(compiled(table, torch.tensor([1, -1]).cuda()).tolist())
        except RuntimeError as error:
            print(str("assert" in str(error)).lower(), flush=True)
        os._exit(0)
    """
    assert run_python(code, tmp_path) is True


def test_a_build_inside_a_backward():
    compiled, eager = pair(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda())
    x, found = randn(3, 4, requires_grad=True), []
    for critic in (compiled, eager):
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        (slope.square().sum() + checkpoint(critic, x[:2], use_reentrant=True).sum()).backward()
        found.append([weight.grad for weight in critic.parameters()])
    close(*found)
    assert counts()[1] >= 3


def test_a_bfloat16_block_inside_forward():
    def forward(x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return x @ x * torch.cuda.get_device_capability()[0]

    same_training(compiled := compile(forward), forward, randn(8, 8, requires_grad=True), tolerance=3e-2)
    assert is_fused(compiled)


def test_half_precision_is_rounded_where_eager_rounds_it():
    def run(x, scale):
        coarse = (x * 3).half()
        return (x * 3 - coarse.float()) * 4096, coarse * 1e-3 * 65536.0, coarse * 1e-3 * scale, (coarse * 3e4).isinf()

    compiled, x = compile(run), randn(64)
    for scale in (1.0, 70000.0, 80000.0):
        close(compiled(x, scale), run(x, scale), 1e-3)
    assert is_fused(compiled)


def test_a_check_with_no_room_says_so_and_is_not_stored(cache, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    compiled, x = compile(lambda x: x.sin() + 1), randn(4)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="too little free memory"):
        patch.setattr("aotmod.compiler.lower.check.checking._Subject._observe", no_room)
        close(compiled(x), x.sin() + 1)
    assert checks(compiled) == ["not checked against ATen: the GPU had too little free memory"]
    aotmod.reset()
    compiled(x)
    assert is_fused(compiled)


def test_the_check_needs_little_more_memory_than_the_call():
    layer, x = nn.Linear(4096, 8192, bias=False).cuda(), randn(8, 4096)

    def peak(model):
        layer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        model(x).sum().backward()
        return torch.cuda.max_memory_allocated()

    wanted = peak(layer)
    assert peak(compiled := compile(layer)) < wanted + (80 << 20) and is_fused(compiled)


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_attention_draws_its_dropout_in_eagers_order(kernel):
    def two_streams(text, image):
        attended, image = F.scaled_dot_product_attention(text, text, text, dropout_p=0.1), F.dropout(image, 0.5)
        return F.dropout(attended, 0.1), F.scaled_dot_product_attention(text, text, text * 2, dropout_p=0.1) + image

    compiled, found = compile(two_streams), []
    inputs = [randn(2, 2, 8, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    for function in (compiled, two_streams):
        torch.manual_seed(1)
        with sdpa_kernel(kernel):
            found.append([outputs := function(*inputs), gradients(outputs, *inputs), randn(2)])
    close(*found, 5e-2)
    assert is_fused(compiled)


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn, self.head = kind(4, 6, 2, **options), nn.Linear(6 * (1 + options.get("bidirectional", 0)), 3)

    def forward(self, x):
        return self.head(self.rnn(x.tanh())[0])


@pytest.mark.parametrize("kind, options", [(nn.LSTM, {"batch_first": True}), (nn.GRU, {"bidirectional": True})])
def test_a_recurrent_layer_is_not_unrolled(kind, options):
    eager = Tagger(kind, **options).cuda()
    compiled = compile(copy.deepcopy(eager).cuda())
    for length in (2, 3, 300):
        same_training(compiled, eager, randn(length, length % 7 + 2, 4), tolerance=2e-3)
    assert counts() == (2, 2)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        close(compiled(x := randn(5, 3, 4)), eager(x), 5e-2)


@torch.library.custom_op("gpu_tests::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


by_columns.register_fake(lambda x: torch.empty_like(x))


def test_an_operator_whose_fake_kernel_has_other_strides():
    close(compile(lambda x: by_columns(x) + 1)(x := randn(4, 8)), x + 1)
    assert counts() == (1, 1)


def test_builds_that_differ_only_in_a_constant_keep_their_own():
    x, tables = randn(20), [[float(i * step) for i in range(20)] for step in (1, 2)]
    functions = [compile(lambda x, table=table: x + torch.tensor(table, device="cuda")) for table in tables]
    for function, table in [*zip(functions, tables)] * 2:
        close(function(x), x + torch.tensor(table).cuda())


def test_an_artifact_serves_a_new_process_with_no_trace_and_no_compile_pool(tmp_path):
    code = """
        import json, os, torch, aotmod
        from layers import Block
        torch.manual_seed(0)
        block, x = Block().cuda(), torch.randn(2, 4, 64).cuda()
        if os.path.exists("block"):
            aotmod.load("block")
        compiled = aotmod.compile(block, strict=True)
        (out := compiled(x)).sum().backward()
        aotmod.save(compiled, "block")
        torch.testing.assert_close(out, block(x), rtol=1e-3, atol=1e-3)
        from torch._inductor.async_compile import AsyncCompile
        pools = AsyncCompile.process_pool.cache_info().currsize
        print(json.dumps([aotmod.stats().traces, aotmod.stats().builds, pools]))
    """
    assert [run_python(code, tmp_path) for _ in range(2)] == [[1, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("training", [False, True])
def test_a_loop_that_ends_by_a_value_takes_one_trace(training, graphs_gain):
    def halve(x):
        for rounds in range(1, 100):
            x = x * (0.5 + 0.01 * x.tanh()) + 0.1 / rounds
            if x.abs().max() < 1:
                return x

    compiled = compile(halve)
    for size in (100, 3000, 20, 500):
        x = torch.full((4,), float(size), device="cuda", requires_grad=training)
        same_training(compiled, halve, x) if training else close(compiled(x), halve(x))
    assert counts()[0] == 1
