"""A warning or an error names the user's own line and variables, and gives a repair that the user can make."""

import functools
import runpy
import sys

import pytest
import torch
from torch import nn

import aotmod
from helpers import compile, lenient

X = torch.ones(2)
LIBRARY = """
import os, torch

def checked(x):
    os.getcwd()
    return x

def listed(x, items=iter(range(99))):
    return x + next(items)

class Layer(torch.nn.Module):
    def forward(self, x):
        return checked(x)
"""


@pytest.fixture
def library(tmp_path):
    (path := tmp_path / "site-packages" / "library.py").parent.mkdir()
    path.write_text(LIBRARY)
    return runpy.run_path(str(path), run_name="library")


def warning_of(compiled):
    """The warning of one call, and the line of that call."""
    with pytest.warns(aotmod.EagerFallbackWarning) as caught:
        _, line = compiled(X), sys._getframe().f_lineno
    return str(caught.pop().message), line


def test_a_librarys_line_is_shown_beside_the_users(library):
    function = lambda x: library["checked"](x)
    message, _ = warning_of(compiled := lenient(function))
    first, _, second, source, repair = message.splitlines()
    assert f"{__file__}:{function.__code__.co_firstlineno} calls posix.getcwd" in first
    assert second.endswith("library.py:5") and source == "    os.getcwd()"
    assert "Move" not in repair and "need not edit" in repair and message in str(aotmod.explain(compiled))


def test_a_librarys_model_is_blamed_on_the_line_that_calls_it(library):
    message, line = warning_of(lenient(library["Layer"]()))
    assert f"{__file__}:{line} calls" in message and "library.py:5" in message and "Move" not in message


def test_a_repair_that_may_need_no_edit_is_kept(library):
    message, _ = warning_of(lenient(lambda x: library["listed"](x)))
    assert "advances items" in message and "Pass its items in a list.\nIf that means editing the library" in message


def test_an_error_that_only_the_trace_meets_is_not_the_cause():
    def function(x):
        return x.obscure if isinstance(x, torch._subclasses.FakeTensor) else x

    first, source, *_ = warning_of(lenient(function))[0].splitlines()
    assert first.endswith("does something that aotmod cannot trace") and "x.obscure" in source


def test_nor_is_a_slip_in_a_build(monkeypatch):
    monkeypatch.setattr("aotmod.dispatch.catalog._executable", None)
    assert warning_of(lenient(lambda x: x + 1))[0].splitlines()[0].endswith("could not be built by auto")


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


@pytest.mark.parametrize(
    "make, path",
    [
        (lambda net: lambda x: net(x), "net"),
        (lambda net: torch.no_grad()(lambda x: net(x)), "net"),
        (lambda net: lambda x, gain=2, model=net: model(x), "model"),
        (lambda net: lambda x, *, model=net: model(x), "model"),
        (lambda net: functools.partial(lambda y, x: net(x), 1), "net"),
        (Holder, "self.net"),
        (lambda net: Holder(net).__call__, "self.net"),
    ],
)
def test_a_path_reads_as_the_user_wrote_it(make, path):
    net = nn.Sequential(nn.Linear(2, 2))
    (compiled := compile(make(net), backend="aten"))(X)
    net.double()
    with aotmod.on_miss("raise"), pytest.raises(aotmod.CompileError, match=rf"  {path}\.0\.weight\.dtype: "):
        compiled(X)


@pytest.mark.parametrize("place", [0, 10, 20])
def test_a_miss_shows_the_part_of_a_long_value_that_differs(place):
    names = [f"feature_number_{number}" for number in range(20)]
    (compiled := compile(lambda given: sum(given.values()), backend="aten"))(dict.fromkeys(names, X))
    names.insert(place, "prompt_length")
    with aotmod.on_miss("raise"), pytest.raises(aotmod.CompileError, match="-> .*'prompt_length'") as caught:
        compiled(dict.fromkeys(names, X))
    assert len(str(caught.value).splitlines()[1]) < 170
