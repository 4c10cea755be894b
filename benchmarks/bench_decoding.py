"""Greedy decoding with a pretrained model."""

import copy

import torch

import aotmod
from harness import race

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32


def load():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(MODEL)("The three laws of motion are", return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval(), prompt


def generate(model, prompt, tokens=TOKENS):
    return model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)


def run():
    torch.set_num_threads(2)
    eager, prompt = load()
    compiled = aotmod.compile(copy.deepcopy(eager), strict=True)
    assert torch.equal(generate(compiled, prompt), generate(eager, prompt))
    calls = {"eager": lambda: generate(eager, prompt), "aotmod": lambda: generate(compiled, prompt)}
    result = race("SmolLM2-135M, greedy decoding, 2 threads", calls, rounds=7)
    result.unit, result.values = "ms a token", {name: time / 1e3 / TOKENS for name, time in result.values.items()}
    yield result.faster("eager", 1.7)
