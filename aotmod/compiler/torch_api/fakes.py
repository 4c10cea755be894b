"""Fake tensors, modes and the autograd engine, as a trace uses them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx
import torch.utils.checkpoint
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

FakeTensor = fake_tensor.FakeTensor
TRACED_TENSORS: tuple[Any, ...] = (FakeTensor, FunctionalTensor)
READS_VALUE = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
SIZED_BY_VALUE = fake_tensor.DynamicOutputShapeException
PythonNode = torch.autograd.function.BackwardCFunction
without_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast

# Settings of the attention operator, which torch reads in C++.
ATTENTION_SWITCHES = ("_get_flash_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_math_sdp_enabled")
# What torch itself keeps in a fake tensor's __dict__.
FAKE_FIELDS = "elem fake_mode fake_device _fake_device constant real_tensor _is_param pytype dispatch_keys".split()
FAKE_FIELD_ENDINGS = ("_memo", "_memo_vc", "_epoch", "_debug_trace")
SWITCHES_MODULE = "torch._C"
TRACING_MODULES = ("torch.fx.experimental.sym", "torch._logging", "torch.utils._traceback")
FAKE_TENSOR_LOG = logging.getLogger(fake_tensor.__name__)
PYTREE_MODULE = "torch.utils._pytree"


def run_backward(outputs: Sequence[Any], gradients: Sequence[Any], edges: Sequence[Any]) -> None:
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(tuple(outputs), tuple(gradients), False, False, tuple(edges), True, accumulate_grad=False)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def pose_as_parameter(tensor: Any) -> None:
    tensor._is_param = True
