"""Greedy decoding through `generate`, beside eager, llama.cpp and the time that it takes to read the weights."""

import copy
import functools

import torch

import aotmod
from harness import Result, progress, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READING, PEER = "reading the weights", "llama.cpp"


def load(dtype=torch.float32):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(MODEL)("The three laws of motion are", return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval(), prompt


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
    ids = torch.randint(10, 500, (1, 6))
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, **sizes)).eval()
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def generate(model, prompt, tokens, **options):
    return model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **options)


def decoding(title, eager, prompt, batch=1, tokens=24, with_peer=False):
    """In 16 bits a near tie may go the other way, so only the first token's logits are compared."""
    progress(title)
    aotmod.reset()
    prompt = {name: tensor.repeat(batch, 1) for name, tensor in prompt.items()}
    models = {"eager": eager, "aotmod": aotmod.compile(copy.deepcopy(eager), strict=True)}
    calls = {name: functools.partial(generate, model, prompt, tokens) for name, model in models.items()}
    wanted, got = (call(output_logits=True, return_dict_in_generate=True) for call in calls.values())
    torch.testing.assert_close(got.logits[0], wanted.logits[0], rtol=0, atol=1e-2 if eager.dtype.itemsize == 4 else 1)
    assert eager.dtype.itemsize == 2 or torch.equal(got.sequences, wanted.sequences)
    if with_peer:
        import llama

        calls[PEER] = llama.decoder(eager, wanted.sequences[0, :-1].tolist(), prompt["input_ids"].shape[1])
        torch.testing.assert_close(
            calls[PEER](), wanted.logits[-1][0], rtol=0, atol=0.1 if eager.dtype.itemsize == 4 else 1
        )
    weights = torch.nn.utils.parameters_to_vector(eager.parameters()).detach().view(torch.float32)
    calls[READING] = lambda: [weights.sum() for _ in range(tokens)]
    times = {name: seconds * 1e3 / tokens for name, seconds in timed(calls, rounds=7).items()}
    return Result(title, "ms a token", times, group="models")


def long_prompt(title, eager, tokens=1024):
    import llama

    progress(title)
    aotmod.reset()
    ids = torch.randint(10, 5000, (1, tokens))
    calls = {"aotmod": functools.partial(generate, aotmod.compile(eager, strict=True), {"input_ids": ids}, 1)}
    calls[PEER] = llama.decoder(eager, ids[0].tolist(), tokens)
    got = calls["aotmod"](output_logits=True, return_dict_in_generate=True).logits[0][0]
    torch.testing.assert_close(got, calls[PEER](), rtol=0, atol=0.1 if eager.dtype.itemsize == 4 else 1)
    return Result(title, "ms a token", {name: 1e3 * time / tokens for name, time in timed(calls, rounds=3).items()})


def run():
    yield decoding("a tiny Llama, decoding", *tiny_llama(), tokens=64).faster("eager", 6)
    torch.set_num_threads(2)
    single = decoding("SmolLM2, float32", *load(), with_peer=True)
    yield single.faster(READING, 0.8).faster("eager", 1.7).faster(PEER, 1)
    yield decoding("SmolLM2, bfloat16", *load(torch.bfloat16), with_peer=True).faster(READING, 0.65).faster(PEER, 1)
    yield decoding("SmolLM2, bfloat16, batch of 8", *load(torch.bfloat16), batch=8).faster("eager", 2)
    for name in ("float32", "bfloat16"):
        yield long_prompt(f"SmolLM2, {name}, a prompt of 1,024 tokens", load(getattr(torch, name))[0]).faster(PEER, 2)
