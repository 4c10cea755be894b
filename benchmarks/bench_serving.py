"""Four threads send mixed requests to a cold MiniLM, whose builds are made in the background."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import aotmod
from bench_models import pretrained
from harness import Result, progress

THREADS = 4


def request(batch, length, is_padded):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, length - 3 * is_padded :] = 0
    return {"input_ids": torch.randint(1000, 5000, (batch, length)), "attention_mask": mask}


def serve(model, requests, answers, until):
    """The seconds that each request took."""

    @torch.inference_mode()
    def client(seed):
        times, order = [], random.Random(seed).sample(range(len(requests)), len(requests))
        while not (times and until()):
            for index in order:
                start = time.perf_counter()
                answer = model(**requests[index]).last_hidden_state
                times.append(time.perf_counter() - start)
                torch.testing.assert_close(answer, answers[index], rtol=1e-3, atol=1e-3)
                time.sleep(0.25)
        return times

    with ThreadPoolExecutor(THREADS) as pool:
        return [seconds for times in pool.map(client, range(THREADS)) for seconds in times]


def run():
    progress("a cold MiniLM")
    eager = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    requests = [request(1, length, False) for length in (7, 16, 25)]
    requests += [request(*size, is_padded) for size in ((2, 12), (3, 9), (4, 16)) for is_padded in (False, True)]
    with torch.no_grad():
        answers = [eager(**each).last_hidden_state for each in requests]
    model, start = aotmod.compile(eager), time.perf_counter()
    with aotmod.on_miss("background"):
        cold = serve(model, requests, answers, until=lambda: aotmod.wait(0))
        assert aotmod.wait(600)
        seconds, before = time.perf_counter() - start, aotmod.stats().eager_calls
        warm = serve(model, requests, answers, until=lambda: True)
    values = {"slowest request": max(cold), "slowest after wait": max(warm), "until all is built": seconds}
    result = Result(f"MiniLM, {len(cold)} mixed requests from a cold start", "s", values)
    result.at_most("s for the slowest request", max(cold + warm), 0.5)
    yield result.at_most("eager calls after wait", aotmod.stats().eager_calls - before, 0)
