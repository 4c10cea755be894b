import io
import json
import logging
import os
import subprocess
import sys
import time
import traceback

import pytest
import torch
from torch import nn

import aotmod
from aotmod.plan import wording
from helpers import FOLDERS, compile, counts, lenient
from layers import Block, Scale


class Router(nn.Module):
    def forward(self, x):
        if not time.sleep(0):
            return x
        return -x


def test_explain_shows_sharing_variants_and_fallbacks():
    model = nn.Sequential(*(Block(16, 2) for _ in range(3)), Router())
    model[2].heads = 4
    aotmod.compile_layers(model, select=(Block, Router), backend="aten")
    with pytest.warns(aotmod.EagerFallbackWarning):
        model(torch.randn(1, 3, 16)), model(torch.randn(1, 3, 16))
    report = aotmod.explain(model)
    assert [(v.layers, v.build, v.changes) for v in report.variants] == [
        (["0", "1"], 1, []),
        (["2"], 2, ["self.heads: 2 -> 4"]),
    ]
    line = Router.forward.__code__.co_firstlineno + 1
    for words in ("heads: 2 -> 4", f"test_tools.py:{line} calls time.sleep", "Move it out", "2 calls in 3"):
        assert words in str(report)
    assert json.dumps(report.to_dict()) and "<pre>" in report._repr_html_() and "def gather" not in str(report)
    details = str(aotmod.explain(model[0], guards=True, graph=True, code=True))
    assert all(words in details for words in ("self.heads: 2", "is self.q.weight", "aten_mm", "def call_Block"))


def test_names_that_differ_in_a_number_are_joined_and_none_is_lost():
    assert wording.ranges(["norm", "norm1", "norm2", "norm4"]) == ["norm", "norm1-2,4"]


def test_explain_needs_something_compiled():
    with pytest.raises(TypeError, match="must come from aotmod.compile"):
        aotmod.explain(Scale())
    assert "not called yet: Scale" in str(aotmod.explain(compile(Scale())))


def test_verify_agrees_and_touches_nothing():
    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))
    x = torch.randn(5, 4, requires_grad=True) * 1
    state = torch.get_rng_state()
    report = aotmod.verify(compile(layer), x)
    assert (
        report
        and "agrees" in str(report)
        and {c.kind for c in report.comparisons} == {"output", "gradient", "side effect"}
    )
    assert (
        layer[1].num_batches_tracked == 0 and layer[0].weight.grad is None and torch.equal(state, torch.get_rng_state())
    )
    assert counts() == (1, 1) and aotmod.verify(Scale(), torch.randn(8))


@pytest.mark.parametrize("wrong_graph, kind", [(0, "output"), (1, "gradient")])
def test_verify_catches_a_wrong_backend(wrong_graph, kind):
    graphs = []

    def backend(graph_module, _):
        factor = 1.01 if len(graphs) == wrong_graph else 1
        graphs.append(graph_module)
        return lambda *inputs: [
            out if i or out is None else out * factor for i, out in enumerate(graph_module(*inputs))
        ]

    report = aotmod.verify(compile(Scale(), backend=backend), torch.randn(8, requires_grad=True))
    assert not report and report.worst.kind == kind and f"worst {kind}: " in str(report)


def test_verify_catches_a_lost_side_effect_of_a_decorated_forward():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        @aotmod.compile(backend=lambda graph_module, _: lambda *inputs: graph_module(*(t.clone() for t in inputs)))
        def forward(self, x):
            self.total += x
            return x * 2

    report = aotmod.verify(Counter(), torch.ones(2))
    assert not report and (report.worst.kind, report.worst.path) == ("side effect", "self.total")


def test_verify_says_when_it_compared_eager_with_itself():
    with pytest.warns(aotmod.EagerFallbackWarning):
        assert "1 call ran eagerly" in str(aotmod.verify(lenient(Router()), torch.ones(2)))


def scale_factory():
    return Scale(), (torch.randn(8),)


def bench(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, FOLDERS))}
    return subprocess.run(
        [sys.executable, "-m", "aotmod", "bench", *arguments], capture_output=True, text=True, env=environment
    )


def test_bench_reports_every_contestant_as_json():
    report = json.loads(bench("test_tools:scale_factory", "--json").stdout)
    assert [row["name"] for row in report["rows"]] == ["eager", "aotmod", "torch.compile", "aotmod's kernels alone"]
    assert all(row["per_call_us"] > 0 for row in report["rows"]) and report["overhead_us"] is not None


def test_benchmark_prints_a_table_and_leaves_the_module_alone(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module: module)  # the real one is timed in the test above
    layer = nn.BatchNorm1d(4)
    text = str(aotmod.benchmark(compile(layer), torch.randn(3, 4)))
    assert all(words in text for words in ("first call", "spread", "overhead")) and layer.num_batches_tracked == 0


@pytest.mark.parametrize("target", ["layers", "no_such_module:make", "layers:Scale"])
def test_a_bad_bench_target_is_one_line(target):
    result = bench(target)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and target in result.stderr


@pytest.mark.parametrize("terminal", [True, False])
def test_a_slow_build_counts_on_a_terminal_and_says_so_once_elsewhere(monkeypatch, caplog, terminal):
    monkeypatch.setattr("aotmod.dispatch.process.SLOW", 0.5)
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    with caplog.at_level(logging.INFO, "aotmod"):
        compile(Scale(), backend=lambda module, _: time.sleep(1.5) or module)(torch.randn(8))
    assert "aotmod: building Scale.forward" in stream.getvalue() and ("\r" in stream.getvalue()) == terminal
    assert terminal or stream.getvalue().count("aotmod:") == 1
    assert "building Scale.forward" in caplog.text


def test_tracebacks_show_generated_source():
    def failing(*_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        compile(Scale(), backend=lambda *_: failing)(torch.randn(8))
    text = "".join(traceback.format_exception(caught.value))
    assert "in call_Scale_forward" in text and "kernels)([" in text
