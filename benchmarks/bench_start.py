"""From a built model to its first result, in a new process: cold with every cache empty, then warm."""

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


@torch.no_grad()
def first_result(model_name, compiler):
    torch.set_num_threads(1 if model_name == "blocks" else 2)
    if model_name == "blocks":
        model, x = torch.nn.Sequential(*(Block() for _ in range(24))), torch.randn(1, 4, 64)
        call = lambda model: model(x)
    else:
        model, prompt = bench_decoding.load()
        call = lambda model: bench_decoding.generate(model, prompt, 4)
    wanted, start = call(model), time.perf_counter()
    got = call(
        aotmod.compile_layers(model, strict=True)
        if compiler == "aotmod"
        else torch.nn.Sequential(*map(torch.compile, model))
    )
    seconds = time.perf_counter() - start
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)
    return seconds


def starts(model, compilers):
    """Seconds for the cold start, and the median of three warm ones, by compiler."""
    times = {compiler: [] for compiler in compilers}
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
                times[compiler].append(float(process.stdout.split()[-1]))
    return {name: found[0] for name, found in times.items()}, {
        name: statistics.median(found[1:]) for name, found in times.items()
    }


def run():
    cold, warm = starts("blocks", ["aotmod", "torch.compile"])
    yield Result("24 small Blocks, cold start", "s", cold).faster("torch.compile", 1)
    yield Result("24 small Blocks, warm start", "s", warm).faster("torch.compile", 30)
    cold, warm = starts("SmolLM2", ["aotmod"])
    yield Result("SmolLM2-135M, 4 tokens, cold start", "s", cold)
    yield Result("SmolLM2-135M, 4 tokens, warm start", "s", warm)


if __name__ == "__main__":
    print(first_result(*sys.argv[1:]))
