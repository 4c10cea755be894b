"""Whole encoders and image models, and attention over many tokens."""

import torch
import transformers

import aotmod
import peers
from harness import race, training_step
from layers import Block
from networks import FirstOutput


@torch.no_grad()
def inference(title, model, x, *others):
    aotmod.reset()
    return race(title, peers.calls(model.eval(), x, ["eager", "aotmod", *others]), "models", rounds=11, seconds=0.05)


def pretrained(name):
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32)


def run():
    minilm, onnx = FirstOutput(pretrained("sentence-transformers/all-MiniLM-L6-v2")), "ONNX Runtime"
    for batch, length, bound in ((1, 16, 1.15), (16, 64, 1.1)):
        ids = torch.randint(1000, 5000, (batch, length))
        yield inference(f"MiniLM, {batch}x{length} tokens", minilm, ids, onnx).faster(onnx, bound)

    image = torch.randn(1, 3, 224, 224)
    yield inference("ResNet-50", FirstOutput(pretrained("microsoft/resnet-50")), image, onnx).faster(onnx, 1)
    encoder = FirstOutput(pretrained("openai/whisper-tiny").encoder)
    yield inference("whisper-tiny, encoder", encoder, torch.randn(1, 80, 3000)).faster("eager", 1)

    block, x = Block(256), torch.randn(1, 2048, 256)
    yield inference("2,048 tokens, inference", block, x).faster("eager", 1)
    steps = {name: training_step(peers.ALL[name](block, x), block.parameters(), x) for name in ("eager", "aotmod")}
    yield race("2,048 tokens, training", steps, "models", rounds=11).faster("eager", 1)
