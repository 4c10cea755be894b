"""From a built model to its first result, in a new process: cold with every cache empty, then warm."""

import logging.handlers
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import aotmod
import bench_decoding
from harness import Result, progress
from layers import Block

COMPILERS = {
    "aotmod": lambda model: aotmod.compile(model, strict=True),
    "compile_layers": lambda model: aotmod.compile_layers(model, strict=True),
    "torch.compile": lambda model: torch.nn.Sequential(*map(torch.compile, model)),
}


@torch.no_grad()
def first_result(model_name, compiler):
    torch.set_num_threads(2 if model_name == "SmolLM2" else 1)
    if model_name == "blocks":
        model, x = torch.nn.Sequential(*(Block() for _ in range(24))), torch.randn(1, 4, 64)
        call = lambda model: model(x)
    elif model_name.startswith("GRU"):
        model, x = torch.nn.GRU(8, 32), torch.randn(int(model_name[3:]), 4, 8)
        call = torch.enable_grad()(lambda model: torch.autograd.grad(sum(map(torch.sum, model(x))), model.bias_hh_l0))
    else:
        model, prompt = bench_decoding.load()
        call = lambda model: bench_decoding.generate(model, prompt, 4)
    logged = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("aotmod").addHandler(logged)
    logging.getLogger("aotmod").setLevel(logging.INFO)
    wanted, start = call(model), time.perf_counter()
    got = call(COMPILERS[compiler](model))
    seconds = time.perf_counter() - start
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)
    aotmod.wait(600 if model_name in ("blocks", "SmolLM2") else 0)  # their warm starts load the C++ extensions
    return seconds, sum(record.args[0] for record in logged.buffer if record.msg.startswith("checking took"))


def starts(model, compilers):
    """Seconds for the cold start, and the median of three warm ones, by compiler. Then those in aotmod's checks."""
    times, checking = {compiler: [] for compiler in compilers}, []
    with tempfile.TemporaryDirectory() as folder:
        for attempt in range(4):
            for compiler in compilers:
                progress(f"{model}, {compiler}, {'warm' if attempt else 'cold'}")
                own = os.path.join(folder, compiler)
                os.makedirs(own, exist_ok=True)
                env = {**os.environ, "AOTMOD_NO_CACHE": "0", "AOTMOD_CACHE_DIR": f"{own}/aotmod", "TMPDIR": own}
                env["TORCHINDUCTOR_CACHE_DIR"] = f"{own}/inductor"
                process = subprocess.run(
                    [sys.executable, __file__, model, compiler], env=env, capture_output=True, text=True
                )
                assert process.returncode == 0, process.stderr
                seconds, checks = map(float, process.stdout.split()[-2:])
                times[compiler].append(seconds)
                checking += [checks] * (compiler == "aotmod")
    cold = {name: found[0] for name, found in times.items()}
    return cold, {name: statistics.median(found[1:]) for name, found in times.items()}, checking


def checking_cost(title, cold, checking):
    result = Result(f"{title}, checking builds", "s", {"aotmod": checking[0]})
    result.at_most("share added to a cold start", checking[0] / (cold["aotmod"] - checking[0]), 0.15)
    return result.at_most("s in warm starts", sum(checking[1:]), 0)


def run():
    cold, warm, checking = starts("blocks", ["aotmod", "torch.compile"])
    yield Result("24 small Blocks, cold start", "s", cold).faster("torch.compile", 7)
    yield Result("24 small Blocks, warm start", "s", warm).faster("torch.compile", 30)
    yield checking_cost("24 small Blocks", cold, checking)
    cold, warm, checking = starts("SmolLM2", ["aotmod", "compile_layers"])
    for kind, times, bound in (("cold", cold, 1.5), ("warm", warm, 2)):
        result = Result(f"SmolLM2-135M, 4 tokens, {kind} start", "s", times)
        yield result.at_most("times as long as with compile_layers", times["aotmod"] / times["compile_layers"], bound)
    yield checking_cost("SmolLM2-135M", cold, checking)
    cold = {f"length {length}": starts(f"GRU{length}", ["aotmod"])[0]["aotmod"] for length in (5, 200)}
    result = Result("nn.GRU, training, cold start", "s", cold)
    yield result.at_most("length 200 over length 5", cold["length 200"] / cold["length 5"], 2)


if __name__ == "__main__":
    print(*first_result(*sys.argv[1:]))
