"""A replay gives what the kernels give one by one, and the caller owns it."""

import copy
import functools
import gc
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import aotmod
from aotmod.dispatch import catalog
from aotmod.runtime import torch_api
from aotmod.runtime.run.cuda import cuda_graph, inspection, lending, replay
from helpers import close, compile, counts, gradients, is_fused, pair, same_training
from layers import Block

pytestmark = pytest.mark.usefixtures("graphs_gain")
randn = functools.partial(torch.randn, device="cuda")
ROUNDS = 8


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Has, for each replay, the number of tensors that it copied out."""
    seen, real = [], cuda_graph.CudaGraph.replay

    def counted(self, inputs):
        outputs = real(self, inputs)
        if outputs is not None:
            seen.append(len(self._new))
        return outputs

    monkeypatch.setattr(cuda_graph.CudaGraph, "replay", counted)
    return seen


def obstacles(compiled):
    return [obstacle for variant in aotmod.explain(compiled).variants for obstacle in variant.graph_obstacles]


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).cuda()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_stay_the_callers_own(mode, replays, hit_path):
    (compiled, eager), inputs = pair(mlp()), [randn(4, 8) for _ in range(ROUNDS)]
    with mode():
        outputs = [compiled(x) for x in inputs]
        outputs[-1].untyped_storage().resize_(0)
        outputs[-1] = compiled(inputs[-1])
        close(outputs, [eager(x) for x in inputs])
    assert replays and aotmod.explain(compiled).variants[0].cuda_graphs == 1
    assert "1 CUDA graph" in str(aotmod.explain(compiled))


@torch.no_grad()
def test_a_whole_model_is_one_graph_that_reads_its_weights_in_place(replays):
    compiled, eager = pair(nn.Sequential(*(Block() for _ in range(4)), nn.Tanh()).cuda())
    inputs = [randn(1, 4, 64) for _ in range(ROUNDS)]
    for change in (lambda weight: None, lambda weight: weight.mul_(2), lambda weight: setattr(weight, "data", -weight)):
        for model in (compiled, eager):
            change(model[2].q.weight)
        for x in inputs:
            replays.clear()
            close(compiled(x), eager(x), 1e-3)
        assert len(replays) == 1
    assert counts() == (1, 1)


def test_several_forwards_before_their_backwards(replays):
    (compiled, eager), inputs = pair(Block().cuda()), [randn(2, 4, 64, requires_grad=True) for _ in range(ROUNDS)]
    for _ in range(2):
        replays.clear()
        got, wanted = ([model(x) for x in inputs] for model in (compiled, eager))
        close(gradients(got, compiled, *inputs), gradients(wanted, eager, *inputs), 1e-3)
    assert len(replays) >= 2 * ROUNDS - 3 and not obstacles(compiled)


def lent_bytes():
    gc.collect()
    return sum(loan.size for loan in lending._loans)


def replayers():
    return [replayer for executable in catalog._executables.values() for replayer in executable.replayers]


def warmed_up(module, *size):
    compiled, eager = pair(module.cuda())
    for x in [randn(*size, requires_grad=True) for _ in range(ROUNDS + 2)]:
        close(*(torch.autograd.grad(model(x), [x, *model.parameters()], x) for model in (compiled, eager)), 1e-3)
    return compiled, eager


def test_saved_tensors_are_not_copied_and_go_with_their_layer(replays):
    compiled, eager = warmed_up(nn.Sequential(Block(), Block(), Block()), 2, 4, 64)
    assert replays[-6:] == [1, 1, 1, 10, 10, 10] and lent_bytes()
    borrowers = [each for each in replayers() if isinstance(each, replay.Borrower)]
    assert borrowers and all(len(each.graphs) == 3 and len(each._moving) <= 2 for each in borrowers)
    for weight in compiled.parameters():
        weight.data = weight.data.clone()
    assert not lent_bytes()


@pytest.mark.parametrize("hold", ["graph", "tensors", "views"])
def test_saved_tensors_are_not_overwritten_while_anything_holds_them(hold):
    (compiled, eager), x = warmed_up(mlp(), 4, 8), randn(4, 8, requires_grad=True)
    output = compiled(x)
    held = [] if hold == "graph" else [t if hold == "tensors" else t[:] for t in output.grad_fn.saved_tensors]
    before, first = [t.clone() for t in held], torch.autograd.grad(output.sum(), x, retain_graph=hold == "graph")
    for other in [randn(4, 8, requires_grad=True) for _ in range(ROUNDS)]:
        same_training(compiled, eager, other)
    close(held, before, 0)
    if hold == "graph":
        close(torch.autograd.grad(output.sum(), x), first)


def test_saved_tensors_outlive_their_graph():
    (compiled, eager), x = warmed_up(mlp(), 4, 8), randn(4, 8, requires_grad=True)
    output = compiled(x)
    for replayer in replayers():
        replayer.graphs.clear()
    assert not lent_bytes()
    torch.cuda.empty_cache()
    litter = [torch.full((1 << 16,), torch.nan, device="cuda") for _ in range(32)]
    close(gradients(output, compiled, x), gradients(eager(x), eager, x))
    assert litter[-1].isnan().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_borrows_nothing(reentrant, replays):
    compiled, eager = pair(mlp())
    for x in [randn(4, 8, requires_grad=True) for _ in range(ROUNDS)]:
        for model in (compiled, eager):
            checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    close(*([weight.grad for weight in model.parameters()] for model in (compiled, eager)))
    assert replays and not lent_bytes()


def test_a_gpu_with_little_room_lends_nothing(replays, monkeypatch):
    monkeypatch.setattr(lending, "FREE_SHARE", 0)
    warmed_up(mlp(), 4, 8)
    assert replays and not lent_bytes()


def test_statistics_and_versions_are_updated(replays):
    compiled, eager = pair(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).cuda())
    for x in [randn(3, 2, 8, 8) for _ in range(ROUNDS)]:
        version = compiled[1].num_batches_tracked._version
        same_training(compiled, eager, x, tolerance=2e-2)
        assert compiled[1].num_batches_tracked._version > version
    close(list(compiled.buffers()), list(eager.buffers()), 1e-2)
    assert replays and not obstacles(compiled)


def test_dropout_draws_eagers_numbers(replays):
    compiled, eager = pair(nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 8), nn.Dropout()).cuda())
    inputs, found = [randn(4, 8) for _ in range(ROUNDS)], []
    for model in (compiled, eager):
        torch.manual_seed(3)
        found.append([[out := model(x), gradients(out, model), randn(2)] for x in inputs])
    close(*found)
    assert replays and not obstacles(compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_dropout_draws_eagers_numbers(dtype):
    attend = lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), dropout_p=0.3).tanh()
    compiled, found = compile(attend), []
    inputs = [randn(2, 2, 16, 16, dtype=dtype, requires_grad=True) for _ in range(ROUNDS)]
    for function in (compiled, attend):
        torch.manual_seed(3)
        found.append([[out := function(x), gradients(out, x)] for x in inputs])
    close(*found, 1e-3 if dtype is torch.float32 else 0.1)
    assert bool(obstacles(compiled)) == (dtype is torch.float32)


@torch.no_grad()
def test_inputs_with_gaps_repeats_offsets_and_other_dtypes(replays):
    def run(gapped, repeated, ids, mask, empty):
        return (gapped @ repeated)[ids].masked_fill(mask, 0).t(), ids * 2, empty + 1

    compiled, kept = compile(run), []
    for iteration in range(ROUNDS):
        gapped, repeated = randn(9, 20)[iteration % 3 :][:4, 1:9], randn(6).expand(8, 6)
        kept.append(inputs := [gapped, repeated, torch.randint(4, (5,)).cuda(), randn(6) > 0, randn(0, 2)])
        close(got := compiled(*inputs), wanted := run(*inputs))
        assert got[0].stride() == wanted[0].stride()
    assert replays


@torch.no_grad()
def test_each_recurring_size_has_a_graph_and_their_number_is_bounded(replays, monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 3)
    compiled, eager = pair(mlp(), dynamic=True)
    for lengths in ([2, 3, 4], range(2, 9)):
        for x in [randn(length, 8) for length in lengths for _ in range(ROUNDS)]:
            close(compiled(x), eager(x))
        assert 0 < aotmod.explain(compiled).variants[0].cuda_graphs <= 3
    assert replays


class Cached(nn.Linear):
    def forward(self, x, cache):
        cache[:, 1:] += x[:, :1]
        return super().forward(x + cache).tanh()


@torch.no_grad()
def test_updates_and_views_across_the_segments_of_a_graph(replays):
    layers = nn.ModuleList(Cached(8, 8) for _ in range(3)).cuda()

    class Model(nn.Module):
        def forward(self, x, caches):
            for index, layer in enumerate(self.layers):
                x = layer(x, caches[index])
            return x, x[1:], caches[2]

    model = Model()
    model.layers = layers
    compiled, ours, eagers = compile(model), *torch.zeros(2, 3, 4, 8).cuda().clone().unbind()
    ours = ours.clone()
    for x in [randn(4, 8) for _ in range(ROUNDS)]:
        version, replayed = ours._version, len(replays)
        close([got := compiled(x, ours), ours], [model(x, eagers), eagers])
        assert ours._version > version and got[2]._base is ours
        assert got[1].untyped_storage().data_ptr() == got[0].data_ptr()
    assert len(replays) == replayed + 1


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("make", [mlp, lambda: nn.Sequential(*(Block(8, 1) for _ in range(6))).cuda()])
def test_a_step_with_adam_and_a_schedule_is_one_graph(make, device, replays):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = (model(x.to("cuda", non_blocking=True)) * x.cuda()).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    models, found = [model := make(), copy.deepcopy(model)], []
    inputs = [randn(2, 4, 8).to(device) for _ in range(ROUNDS + 4)]
    for model, function in zip(models, (step, compiled := compile(step))):
        optimizer, losses = torch.optim.AdamW(model.parameters(), eps=1e-4), []
        for iteration, x in enumerate(inputs):
            replays.clear()
            optimizer.param_groups[0]["lr"] = 1e-2 / (1 + iteration)
            losses.append(function(model, optimizer, x))
        found.append([losses, [[p, p.grad, *optimizer.state[p].values()] for p in model.parameters()]])
    close(*found, 2e-3)
    assert len(replays) == 1 and is_fused(compiled)


def test_a_batch_is_uploaded_as_it_is_at_that_moment():
    def run(x):
        first = x.cuda()
        x += 1
        return first * 2, x.t().to("cuda", torch.float64) + 1, x.to("cuda").add_(1)

    compiled = compile(run)
    for length in (3, 5, 7):
        ours, eagers = (x := torch.randn(length, 4)).clone(), x
        close([compiled(ours), ours], [run(eagers), eagers])
    assert counts()[0] == 2


def test_a_rolled_loop_is_one_graph(replays):
    def run(xs, weight):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = (h @ weight + x).tanh()
        return h

    compiled, weight = compile(run), (0.3 * randn(8, 8)).requires_grad_()
    for xs in [randn(40, 2, 8) for _ in range(ROUNDS)]:
        same_training(compiled, run, xs, weight, tolerance=1e-3)
    assert replays and not obstacles(compiled)


@torch.no_grad()
def test_a_change_of_precision_is_followed():
    compiled, weight, x = compile(lambda x, weight: (x @ weight).sin()), randn(256, 256), randn(256, 256)
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        for _ in range(ROUNDS):
            close(compiled(x, weight), (x @ weight).sin())
    assert sum(variant.cuda_graphs for variant in aotmod.explain(compiled).variants) == 2


calls = []


@torch.library.custom_op("gpu_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.shape)
    return x * len(calls)


counted.register_fake(lambda x: torch.empty_like(x))


@pytest.mark.parametrize("function", [lambda x: counted(x.sin()), lambda x: (x.cpu() @ x.cpu()).cuda() + x])
def test_what_needs_the_host_is_not_captured(function, replays):
    compiled, inputs, found = compile(function), [randn(3, 3) for _ in range(ROUNDS)], []
    for each in (compiled, function):
        calls.clear()
        found.append(list(map(each, inputs)))
    close(*found)
    assert not replays and "needs the host" in obstacles(compiled)[0]


def test_a_capture_that_fails_leaves_cuda_usable(replays, monkeypatch):
    waits = lambda x: F.dropout((x.cpu() @ x.cpu()).cuda())
    inputs, (other, eager) = [randn(3, 8)[:, :3].clone() for _ in range(ROUNDS)], pair(mlp())
    with monkeypatch.context() as patch:
        patch.setattr(inspection.Inspection, "_only_launches", lambda *_: True)
        compiled, found = compile(waits), []
        for function in (compiled, waits):
            torch.manual_seed(1)
            found.append(list(map(function, inputs)))
    close(*found)
    assert not replays and "a capture failed" in obstacles(compiled)[0]
    for x in [randn(4, 8) for _ in range(ROUNDS)]:
        same_training(other, eager, x)
    assert replays


@torch.no_grad()
def test_a_program_can_capture_a_compiled_layer_itself(replays):
    compiled, eager = pair(nn.Sequential(mlp(), nn.Dropout(1e-9)))
    x, y, graph, side = randn(4, 8), randn(2, 8), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    for _ in range(ROUNDS):
        compiled(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        compiled(x), eager(y)
    replays.clear()
    with torch.cuda.graph(graph, stream=side):
        outputs = compiled(x), compiled(y)  # the second is a miss
    x.normal_()
    graph.replay()
    close(outputs, (eager(x), eager(y)))
    assert not replays and aotmod.stats().eager_calls == 1


def test_threads_replay_but_nothing_is_captured_beside_them(replays):
    (compiled, eager), failures = pair(mlp().requires_grad_(False)), []

    def serve(length):
        for x in [randn(length, 8) for _ in range(40)]:
            failures.extend([length] * (not torch.allclose(compiled(x), eager(x), atol=1e-4)))

    serve(4)
    replays.clear()
    threads = [threading.Thread(target=serve, args=[length]) for length in (4, 4, 4, 5)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert not failures and len(replays) >= 40
    assert sum(variant.cuda_graphs for variant in aotmod.explain(compiled).variants) == 1


@torch.no_grad()
def test_graphs_share_their_memory_and_give_it_back():
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    x, functions = randn(1 << 22), [compile(eval(f"lambda x: x.sin() + {n}")) for n in range(4)]
    sizes = [reserved()]
    for function in functions:
        for _ in range(ROUNDS):
            function(x)
        sizes.append(reserved())
        assert aotmod.explain(function).variants[0].cuda_graphs == 1
    aotmod.reset()
    gc.collect()
    assert sizes[1] == sizes[-1] > reserved()


@torch.no_grad()
def test_a_programs_own_memory_pool_is_left_alone():
    (compiled, eager), pool = pair(mlp()), torch.cuda.MemPool()
    compiled(x := randn(4, 8))
    with torch.cuda.use_mem_pool(pool):
        for _ in range(ROUNDS):
            held = [torch.zeros(64, device="cuda") for _ in range(20)]
            close(compiled(x), eager(x))
            assert not any(each.any() for each in held)


@torch.no_grad()
def test_graphs_can_be_turned_off(replays, monkeypatch):
    monkeypatch.setenv("AOTMOD_CUDA_GRAPHS", "0")
    compiled, eager = pair(mlp())
    for x in [randn(4, 8)] * ROUNDS:
        close(compiled(x), eager(x))
    assert not replays and obstacles(compiled) == ["AOTMOD_CUDA_GRAPHS is 0"]


def test_asking_for_a_pools_segments_frees_none_of_its_ids():
    pool = [torch.cuda.graph_pool_handle() for _ in range(300)][-1]  # Python never frees the ints up to 256
    held = [max(pool)] * 20
    before = sys.getrefcount(held[0])
    for _ in range(10):
        assert torch_api.pool_segments(pool) == []
    after = sys.getrefcount(held[0])
    assert after >= before
