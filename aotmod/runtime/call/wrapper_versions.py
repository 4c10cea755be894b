"""Keeps the version counters of tensor subclasses as eager would. Kernels and autograd see only their inner tensors."""

from collections.abc import Sequence

import torch

from .. import torch_api


def bump(wrappers: Sequence[torch.Tensor]) -> None:
    torch_api.bump_versions(wrappers)


class _Giving(torch_api.QuietMode):
    def __init__(self, result: torch.Tensor) -> None:
        super().__init__()
        self._result = result

    def __torch_dispatch__(self, *_: object, **__: object) -> torch.Tensor:
        return self._result


def mark_as_view(view: torch.Tensor, base: torch.Tensor) -> None:
    """Make a new wrapper share another's version counter. Autograd does that to whatever a view operator returns."""
    with torch_api.without_torch_function():
        if not view.is_inference():
            base = base.detach() if base.requires_grad else base  # the view may be a result of `detach`
            with _Giving(view):
                torch.ops.aten.alias.default(base)


def watch(results: Sequence[torch.Tensor], wrappers: Sequence[torch.Tensor]) -> None:
    """Make a backward from any of the results raise, if one of the wrappers that it reads has been updated since."""
    with torch_api.without_torch_function():
        counted, before = torch_api.versions_of(wrappers)

    def check(_: object) -> None:
        with torch_api.without_torch_function():
            now = torch_api.versions_of(counted)[1]
        for wrapper, version, expected in zip(counted, now, before):
            if version != expected:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a {type(wrapper).__name__} is at version {version}; expected version {expected} instead."
                )

    for node in {result.grad_fn for result in results}:
        if node:
            node.register_prehook(check)
