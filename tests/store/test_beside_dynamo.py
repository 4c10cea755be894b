"""The first ``torch.compile`` in a process wraps parts of ``nn.Module`` and the optimizers. No variant is lost."""

from helpers import run_python

PROGRAM = """
import copy, json, torch, aotmod
from torch import nn

net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
optimizers = [torch.optim.AdamW(net[0].parameters(), fused=True), torch.optim.SGD(net[2].parameters(), 0.1)]
use_dynamo = lambda: torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

@aotmod.compile(backend="aten", strict=True)
def step(x):
    net.zero_grad()
    net[2](net[:2](x)).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()

def traces():
    before = aotmod.stats().traces
    for _ in range(3):
        step(torch.ones(2, 4))
    return aotmod.stats().traces - before
"""


def test_a_step_hits_whether_or_not_torch_compile_has_run(tmp_path, cache):
    def run(code):
        return run_python(f"{PROGRAM}\nprint(json.dumps({code}))", tmp_path)

    assert run("[traces(), use_dynamo() is None or traces()]") == [2, 0]
    assert run("use_dynamo() is None or traces()") == 0
