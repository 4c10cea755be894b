"""Each of torchao's forms on SmolLM2, beside llama.cpp's own, and MiniLM in int8 beside ONNX Runtime's."""

import copy
import functools
import tempfile

import torch
from torchao import quantization
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.granularity import PerGroup

import aotmod
import bench_decoding
import llama
from aotmod.runtime.contents import walk
from bench_decoding import PEER, generate
from bench_models import pretrained
from harness import Result, progress, timed
from networks import FirstOutput

TOKENS, PROMPT = 48, 1024
# Each form's configuration and, if llama.cpp has its like, that format and the targets for decoding and for a prompt.
FORMS = {
    "float32": (None, None),
    "int8": (quantization.Int8WeightOnlyConfig(), ("Q8_0", 0.9, 1.5)),
    "int8 in groups": (quantization.Int8WeightOnlyConfig(granularity=PerGroup(32)), None),
    "int8 by int8": (quantization.Int8DynamicActivationInt8WeightConfig(), None),
    "unpacked int4": (quantization.IntxWeightOnlyConfig(torch.int4, PerGroup(32)), None),
    "packed int4": (PrototypeInt4WeightOnlyConfig(group_size=32), ("Q4_0", 0.8, 1)),
}


def quantised(plain, config):
    model = copy.deepcopy(plain)
    if config:
        quantization.quantize_(model, config)
    return model


@torch.no_grad()
def errors(exact, eager, compiled, x):
    """The percentages by which eager's and aotmod's results differ from the float32 model's, which must be alike."""
    wanted = exact(x)
    found = [float(100 * (model(x) - wanted).norm() / wanted.norm()) for model in (eager, compiled)]
    assert found[1] < 1.2 * found[0] + 0.01, found
    return dict(zip(("eager", "aotmod"), found))


def linear_megabytes(model):
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    return sum(leaf.nbytes for _, leaf in walk(layers, "", {}) if torch.is_tensor(leaf)) / 1e6


def language_model(form, plain, text):
    progress(f"SmolLM2, {form}")
    aotmod.reset()
    config, peer = FORMS[form]
    eager = quantised(plain, config)
    model = aotmod.compile(eager, strict=True)
    logits = (lambda x, each=each: each(x, use_cache=False).logits for each in (plain, eager, model))
    yield Result(f"SmolLM2, {form}, error", "% of the logits", errors(*logits, text))
    yield Result(f"SmolLM2, {form}, linear layers", "MB", {"aotmod": linear_megabytes(eager)})
    for index, (job, length, tokens) in enumerate((("decoding", 2, TOKENS), ("a prompt", PROMPT, 1)), 1):
        ids = torch.arange(504, 504 + length + tokens - 1)
        calls = {"aotmod": functools.partial(generate, model, {"input_ids": ids[None, :length]}, tokens)}
        if peer:
            calls[PEER] = llama.decoder(plain, ids.tolist(), length, peer[0])
        calls["aotmod"]()
        times = {name: seconds * 1e3 / max(length, tokens) for name, seconds in timed(calls, rounds=5).items()}
        result = Result(f"SmolLM2, {form}, {job}", "ms a token", times)
        yield result.faster(PEER, peer[index]) if peer else result


def onnx_runtime(plain, x):
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(copy.deepcopy(plain), (x,), f"{folder}/plain.onnx", dynamo=False, input_names=["x"])
        quantize_dynamic(f"{folder}/plain.onnx", f"{folder}/int8.onnx", weight_type=QuantType.QInt8)
        session = onnxruntime.InferenceSession(f"{folder}/int8.onnx", options)
    return functools.partial(session.run, None, {"x": x.numpy()})


@torch.no_grad()
def encoder(plain, *shape):
    progress(title := f"MiniLM, int8 by int8, {shape[0]}x{shape[1]} tokens")
    aotmod.reset()
    eager, x = quantised(plain, FORMS["int8 by int8"][0]), torch.randint(1000, 5000, shape)
    model = aotmod.compile(eager, strict=True)
    errors(plain, eager, model, x)
    calls = {"eager": lambda: eager(x), "aotmod": lambda: model(x), "ONNX Runtime": onnx_runtime(plain, x)}
    times = {name: seconds * 1e3 for name, seconds in timed(calls, rounds=11, seconds=0.05).items()}
    return Result(title, "ms", times).faster("ONNX Runtime", 1)


def run():
    minilm = FirstOutput(pretrained("sentence-transformers/all-MiniLM-L6-v2")).eval()
    yield from (encoder(minilm, 1, 16), encoder(minilm, 16, 64))
    torch.set_num_threads(2)
    plain, prompt = bench_decoding.load()
    text = generate(plain, prompt, 24)
    for form in FORMS:
        yield from language_model(form, plain, text)
