import pytest
import torch
from torch import nn

import aotmod
from helpers import close, compile, counts, pair, same_training
from layers import Block

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_block_trains_on_triton_kernels():
    compiled, eager = pair(Block().cuda())
    for length in (4, 6, 9):
        same_training(compiled, eager, torch.randn(2, length, 64, device="cuda"), tolerance=1e-3)
    assert "triton" in aotmod.explain(compiled, code=True).variants[0].code and counts() == (2, 2)


def test_inputs_at_any_offset():
    compiled, whole = compile(lambda x: x.add_(1) * 2), torch.zeros(80, device="cuda")
    for start in (0, 1, 3):
        wanted = (whole[start : start + 64] + 1) * 2
        close(compiled(whole[start : start + 64]), wanted)
    assert whole[3] == 3 and counts() == (1, 1)


def test_moving_to_the_gpu_makes_a_new_variant():
    compiled, eager = pair(nn.Linear(4, 4))
    for device in ("cpu", "cuda"):
        same_training(compiled.to(device), eager.to(device), torch.randn(3, 4, device=device))
    assert counts() == (2, 2)
