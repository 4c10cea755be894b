"""Wraps the internals of fake tensors, dispatch modes and the autograd engine that a trace uses."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

from ...runtime.torch_api import QuietMode

FakeTensor = fake_tensor.FakeTensor
READS_VALUE = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
SIZED_BY_VALUE = fake_tensor.DynamicOutputShapeException
READERS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)
DEVICE = torch.ops.prim.device.default  # C++ asks this of a fake several times for each operator
NO_KERNEL = fake_tensor.UnsupportedOperatorException
PythonNode = torch.autograd.function.BackwardCFunction
without_modes = _disable_current_modes
without_transforms = temporarily_clear_interpreter_stack
without_function_modes = torch._C.DisableTorchFunction


@contextlib.contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Turn off autocast's weight cache, which would keep a tensor of the trace's."""
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """Run backwards in this thread, with no anomaly check for NaN, no saved-tensor hooks and no autocast cache."""
    with contextlib.ExitStack() as stack:
        if torch.is_anomaly_enabled():
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        with torch.autograd.set_multithreading_enabled(False), without_saving_hooks(), without_autocast_cache():
            yield


def present_dispatch_state() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a context that brings back the present grad mode and dispatch keys, which a dispatch mode runs without."""
    grad, keys = (
        torch.is_grad_enabled(),
        (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()),
    )

    @contextlib.contextmanager
    def again() -> Iterator[None]:
        with torch.inference_mode(False), torch._C._ForceDispatchKeyGuard(*keys), torch.set_grad_enabled(grad):
            yield

    return again


def release_frames(error: BaseException | None) -> None:
    """Free what a failed trace's frames hold.

    They may hold a C++ guard of torch's. Freeing it restores the dispatch keys of its time, with autograd off.
    """
    with torch._C._PreserveDispatchKeyGuard():
        while error:
            traceback.clear_frames(error.__traceback__)
            error.__traceback__, error = None, error.__context__  # its last frames lead on to the caller's
        gc.collect(0)  # the collector has been paused, so all of the trace's garbage is young


class Counting(QuietMode):
    """Calls ``before`` ahead of each operator, and then ``add`` with the number of nodes it would add to a graph."""

    def __init__(self, add: Callable[[int], None], before: Callable[..., None]) -> None:
        super().__init__()
        self._add, self._before = add, before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE:
            return device_of(args[0])
        self._before(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.detach.default:
            items = result if isinstance(result, (tuple, list)) else ()
            self._add(sum(isinstance(item, torch.Tensor) for item in (result, *items)))
        return result


def run_backward(outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor], edges: Sequence[object]) -> None:
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(tuple(outputs), tuple(gradients), True, False, tuple(edges), True, accumulate_grad=False)


def device_of(fake: FakeTensor) -> torch.device:
    return fake.fake_device


def gradient_for(output: torch.Tensor) -> torch.Tensor:
    """Return an empty gradient for the output: contiguous, or channels-last if the output is."""
    layout = suggest_memory_format(output)
    return torch.empty(output.shape, dtype=output.dtype, device=output.device, memory_format=layout)


def only_lacks_kernel(error: Exception) -> bool:
    """Tell whether the error is for an ATen operator that updates nothing, and has no fake kernel."""
    return isinstance(error, NO_KERNEL) and error.func.namespace == "aten" and not error.func._schema.is_mutable


def is_constant(fake: Any) -> bool:
    return fake.constant is not None


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def function_of(node: object) -> type[torch.autograd.Function] | None:
    """Return the ``autograd.Function`` that made an autograd node, or None."""
    return getattr(node, "_forward_cls", None)


def registered_rule(function: Any) -> tuple[Any, Any] | None:
    """Return the ``setup_context`` and ``backward`` of a Function that ``torch.library.register_autograd`` made."""
    pending = [function.backward]
    while pending:
        for cell in getattr(pending.pop(), "__closure__", None) or ():
            if hasattr(held := cell.cell_contents, "_backward_fn"):
                return held._setup_context_fn, held._backward_fn
            pending.append(held)
    return None


def bind_to_schema(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return an operator's positional and keyword-only arguments, with their defaults filled in."""
    op = getattr(op, "_opoverload", op)
    return torch._library.utils.fill_defaults(getattr(op, "default", op)._schema, args, kwargs)


def latest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def node_number(node: Any) -> int:
    return node._sequence_nr()


@contextlib.contextmanager
def without_saving_hooks() -> Iterator[None]:
    api: Any = torch._C._autograd
    stack = []
    while hooks := api._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        api._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            api._push_saved_tensors_default_hooks(*hooks)


def forget_value(fake: Any) -> None:
    fake.constant = None


def forget_values(fake: Any) -> None:
    """Drop the ``constant`` of a fake tensor, and of all that share its memory."""
    if fake.constant is not None:
        fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)


def swap(fake: torch.Tensor, other: torch.Tensor) -> None:
    """Swap the ``TensorImpl``s of two Python objects."""
    torch._C._swap_tensor_impl(fake, other)
    forget_value(fake)


def is_fake(value: object) -> bool:
    return type(value) is FakeTensor
