"""Keeps the version counters of tensor subclasses as eager would. Kernels and autograd see only their inner tensors."""

from collections.abc import Sequence

import torch

from .. import torch_api


def bump(wrappers: Sequence[torch.Tensor]) -> None:
    torch_api.bump_versions(wrappers)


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
