"""Time per call where there is no C++ compiler, so that generated Python calls the kernels."""

import os
from unittest import mock

import torch

import peers
from harness import race
from layers import Block


@torch.no_grad()
def run():
    calls = peers.calls(Block(), torch.randn(1, 4, 64), ["eager", "aotmod", "torch.compile"])
    with mock.patch.dict(os.environ, CXX="missing"):
        calls["aotmod"]()
    yield race("small Block, inference, with no C++ compiler", calls).faster("torch.compile", 5)
