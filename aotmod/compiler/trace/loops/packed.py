"""Lays the rows of a ``PackedSequence`` out by step and by sequence, so that one graph serves any lengths."""

from collections.abc import Callable

import torch

from ..state.tape import Tensors


def running(batch_sizes: torch.Tensor, batch: int, device: torch.device) -> torch.Tensor:
    """Return a mask of the sequences that have not ended, for each step."""
    return (torch.arange(batch, device="cpu") < batch_sizes[:, None]).to(device)


def padded(rows: torch.Tensor, mask: torch.Tensor, value: float = 0.0) -> torch.Tensor:
    counts = mask.sum(1, keepdim=True)
    places = (counts.cumsum(0) - counts + torch.arange(mask.shape[1], device=mask.device)) * mask
    found = rows.index_select(0, places.flatten()).unflatten(0, mask.shape)
    return found.masked_fill(~mask[(..., *[None] * (rows.dim() - 1))], value)


def packed(steps: torch.Tensor, mask: torch.Tensor, count: int) -> torch.Tensor:
    return steps.flatten(0, 1).index_select(0, mask.flatten().nonzero_static(size=count)[:, 0])


def masked_step(step: Callable[..., Tensors], states: int, *inputs: torch.Tensor) -> Tensors:
    """Run a step whose first input after the states is a row of the mask. The other sequences keep their states."""
    *news, output = step(*inputs[:states], *inputs[states + 1 :])
    return [*(torch.where(inputs[states][:, None], new, old) for new, old in zip(news, inputs)), output]


def pad(
    rows: torch.Tensor, batch_sizes: torch.Tensor, batch: int, batch_first: bool, value: float, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do the work of ``pad_packed_sequence``, whose own operator reads the sizes from memory."""
    batch_sizes = torch.cat([batch_sizes, batch_sizes.new_zeros(length - batch_sizes.shape[0])])
    steps = padded(rows, running(batch_sizes, batch, rows.device), value)
    return steps.transpose(0, 1) if batch_first else steps, running(batch_sizes, batch, batch_sizes.device).sum(0)
