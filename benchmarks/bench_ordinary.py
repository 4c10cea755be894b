"""Ordinary models, each against the fastest of its peers: inference, and whole training steps with AdamW."""

import copy
import functools

import torch
from torch import nn

import aotmod
import networks
import peers
from harness import Result, progress, race, timed
from layers import Block


def ahead(result, bound):
    fastest = min((name for name in result.values if name != "aotmod"), key=result.values.get)
    return result.faster(fastest, bound)


@torch.no_grad()
def inference(title, model, shape, bound=1):
    aotmod.reset()
    calls = peers.calls(model.eval(), torch.randn(shape), ["eager", "aotmod", "ONNX Runtime", "OpenVINO"])
    return ahead(race(title, calls, "ordinary", rounds=11, seconds=0.05), bound)


def step_of(model, forward=lambda model: model, **options):
    model = copy.deepcopy(model).train()
    run, optimizer = forward(model), torch.optim.AdamW(model.parameters(), 1e-4, **options)

    def step(x):
        optimizer.zero_grad()
        (loss := run(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step


def training(title, model, x, bound=1):
    """The peers get torch's fused optimizer."""
    progress(title := f"{title}, a step")
    aotmod.reset()
    steps = {"eager": step_of(model, fused=True), "aotmod": aotmod.compile(step_of(model), strict=True)}
    steps["torch.compile"] = step_of(model, torch.compile, fused=True)
    losses = []
    for name in ("eager", "aotmod"):
        torch.manual_seed(0)
        losses.append([steps[name](x) for _ in range(4)])
    torch.testing.assert_close(*losses, rtol=1e-2, atol=1e-4)
    times = timed({name: functools.partial(step, x) for name, step in steps.items()}, rounds=11, seconds=0.05)
    return ahead(Result(title, "us", {name: 1e6 * time for name, time in times.items()}, group="ordinary"), bound)


def run():
    photo = 1, 3, 224, 224
    yield inference("LeNet", networks.lenet(), (1, 1, 28, 28), 2)
    yield inference("keyword spotter", networks.keyword_spotter(), (1, 40, 100), 1.5)
    yield inference("M5", networks.waveform_classifier(), (1, 1, 16000))
    yield inference("U-Net", networks.UNet(), (1, 3, 64, 64), 1.5)
    yield inference("DCGAN", networks.image_generator(), (8, 100, 1, 1))
    yield inference("MobileNetV2", networks.classifier("mobilenet_v2"), photo, 1.1)
    yield inference("MobileNetV2, batch 8", networks.classifier("mobilenet_v2"), (8, *photo[1:]))
    resnet = networks.classifier("resnet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    yield inference("ResNet-18", resnet, photo, 1.1)
    vit = networks.classifier("vit", hidden_size=192, num_attention_heads=3, intermediate_size=768)
    yield inference("ViT-tiny", vit, photo, 1.1)

    yield training("LeNet", networks.lenet(), torch.randn(64, 1, 28, 28), 2)
    yield training("M5", networks.waveform_classifier(), torch.randn(16, 1, 8000))
    yield training("U-Net", networks.UNet(), torch.randn(8, 3, 32, 32), 1.5)
    yield training("encoder with dropout", networks.encoder(), torch.randn(8, 16, 64), 3.5)
    yield training("float64 MLP", networks.mlp(2, 64, 64, 64, 1).double(), torch.randn(256, 2).double(), 3.5)
    yield training("four Blocks", nn.Sequential(*(Block(128) for _ in range(4))), torch.randn(8, 64, 128), 2)
