"""Creates Dynamo's ``TensorGuards`` and ``GlobalStateGuard`` from the first values that pass a slow, exact check."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plan.ir import Size
from ...plan.plans import TensorRead
from .. import torch_api
from .describe import describe
from .tensor_guards import mismatches
from .thread_state import CURRENT_GPU, current_state


class LazyGuards:
    """Each ``admit_`` method compares slowly, and on success binds the fast guard in the call's namespace."""

    def __init__(self, namespace: dict[str, Any], state: dict[str, Any], tensors: Sequence[TensorRead]) -> None:
        self._namespace, self._tensors = namespace, tensors
        self._state = {name: value for name, value in state.items() if name != CURRENT_GPU}
        self._accepted: deque[Callable[..., bool]] = deque(maxlen=8)

    def names(self) -> dict[str, Callable[..., bool]]:
        """Return the namespace's first entries. The fast guards fail until an ``admit_`` method replaces them."""
        slow = {method.__name__: method for method in (self.admit_state, self.admit_tensors, self.admit_pin)}
        return {**slow, "state_unchanged": lambda: False, "tensors_match": lambda *_: False}

    def _is_in_state(self) -> bool:
        return self._state.items() <= current_state().items()

    def admit_state(self) -> bool:
        if torch.is_grad_enabled() != self._state["grad mode"] or not self._is_in_state():
            return False
        self._namespace["state_unchanged"] = torch_api.GlobalStateGuard().check
        return True

    def admit_pin(self, name: str, value: object, description: str) -> bool:
        if describe(value) != description:
            return False
        self._namespace[name] = value
        return True

    def admit_tensors(self, *tensors: torch.Tensor) -> bool:
        """Check all but the symbolic sizes and strides, which the generated call checks itself."""
        for check in tuple(self._accepted):
            if check(*tensors):
                self._namespace["tensors_match"] = check
                return True
        with torch_api.without_torch_function():
            for read, tensor in zip(self._tensors, tensors):
                is_usable = torch_api.is_wrapper if read.wrapper else torch_api.is_plain_tensor
                if not is_usable(tensor) or any(mismatches(read, tensor, type(tensor))):
                    return False
        # The native guard covers the thread's dispatch keys, and through them transforms and tracers.
        is_watched = torch_api.transform() or torch_api.other_tracer_active()
        if is_watched or not self._is_in_state() or len(set(map(id, tensors))) < len(tensors):
            return False
        specs = [read.spec for read in self._tensors]
        sizes = [list(map(_static, spec.size)) for spec in specs]
        strides = [[None if n == 1 else _static(stride) for n, stride in zip(s.size, s.stride)] for s in specs]
        check = torch_api.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        self._accepted.append(check)
        self._namespace["tensors_match"] = check
        return True


def _static(size: Size) -> int | None:
    return size if isinstance(size, int) else None
