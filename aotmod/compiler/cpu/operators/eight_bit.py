"""Translates the products of quantised tensors. Any other dequantisation is plain loops, which prologues.py fuses."""

import functools
import itertools
from typing import Any

import torch

from ..algebra import Size, divide, floor_divide, hint
from ..expressions import BYTES, HALVES, apply, where
from ..primitives import Product, View
from .translator import Translator, require, require_same_dtype, rule

_ACTIVATIONS = torch.float32, *HALVES


def _in_fours(t: Translator, lines: View, shift: bool = False) -> View:
    """Return the matrix with dense rows, padded with zeros to a multiple of four. To ``shift`` is to add 128."""
    (rows, length), dtype = lines.size, torch.uint8 if shift else lines.dtype
    is_whole = divide(length, 4)[1] == 0
    if is_whole and not shift and lines.stride[1] == 1 and divide(lines.stride[0], 4)[1] == 0:
        return lines
    padded = t.temporary((rows, length if is_whole else floor_divide(length + 3, 4) * 4), dtype)
    if not is_whole:
        t.write(padded, 0)
    value = t.read(lines, lines.size)
    t.write(padded.narrow(1, 0, length), apply("xor", value, -128) if shift else value)
    return padded


@rule("_int_mm", BYTES, probed=True)
def _multiply_bytes(t: Translator, out: View, a: View, b: View) -> None:
    """Multiply unsigned bytes by signed ones, as the CPUs' dot instructions do."""
    require(b.dtype is torch.int8 and out.stride[1] == 1)
    t.assume_equal(a.size[1], b.size[0])
    is_signed = a.dtype is torch.int8
    sums = t.temporary(out.size, out.dtype) if is_signed else out
    t.primitives.append(Product([sums], _in_fours(t, a, is_signed), _in_fours(t, b.transposed()).transposed()))
    if is_signed:
        excess = t.reduce("sum", t.read(b, b.size).to(out.dtype), b.size, [0])
        t.write(out, t.read(sums, out.size) - t.read(excess, out.size) * 128)


@functools.cache
def _int4_packing() -> tuple[int, bool]:
    """Return how many columns ATen packs in a block here, and whether a byte's two lie half a block apart.

    Otherwise they are neighbours, as they are in a last block that is not whole. A block of 0 is an unknown layout.
    """
    codes = torch.randint(16, (64, 2), generator=torch.Generator().manual_seed(0), dtype=torch.int32, device="cpu")
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().int()
    for block, is_apart in itertools.product((16, 32, 64), (False, True)):
        halves = (
            codes.view(-1, 2, block // 2, 2).movedim(1, 0)
            if is_apart
            else codes.view(-1, block // 2, 2, 2).movedim(2, 0)
        )
        if torch.equal((halves[0] + 16 * halves[1]).mT.flatten(), packed):
            return block, is_apart
    return 0, False


@rule("_weight_int4pack_mm_for_cpu", _ACTIVATIONS)
def _multiply_by_int4(t: Translator, out: View, a: View, codes: View, group: Any, affine: View) -> None:
    """Multiply by weights of four bits. ``affine`` has a scale and a zero for each group of rows and each column."""
    require_same_dtype(a, affine)
    require(codes.dtype is torch.uint8 and group in (32, 64, 128, 256))
    require(all(view.is_contiguous for view in (a, codes, affine)))
    (block, is_apart), columns, depth = _int4_packing(), hint(codes.size[0]), 2 * hint(codes.size[1])
    require(block and all(isinstance(n, int) for n in codes.size))
    require(affine.size == (depth // group, columns, 2) and depth % group == columns % 16 == 0)
    t.assume_equal(a.size[1], depth)
    # The layout goes with ATen's vector width, which may be greater where these kernels are loaded.
    t.guards.append(f"torch.backends.cpu.get_cpu_capability() == {torch.backends.cpu.get_cpu_capability()!r}")
    for first, count, width in ((0, columns // block, block), (columns - columns % block, 1, columns % block)):
        if not count * width:
            continue
        half = width // 2
        size, steps = (depth // group, group, count, 2, half), (half, 1) if is_apart and width == block else (1, 2)
        pairs = View(codes.buffer, size, (group * half, half, depth * half, 0, 1), codes.offset + first * depth // 2)
        stride: tuple[Size, ...] = (2 * columns, 0, 2 * width, 2 * steps[0], 2 * steps[1])
        scale, zero = (t.read(View(affine.buffer, size, stride, affine.offset + 2 * first + i), size) for i in (0, 1))
        is_high = t.position(size, {3: 1}).eq(1)  # such a code stays where it is, as 16 times itself
        unit = where(is_high, is_high.to(torch.int32) * 16, 1)
        code = (t.read(pairs, size).to(torch.int32) & unit * 15).to(torch.float32)
        weights = t.computed(size, apply("fma", code, scale * (1 / unit.to(torch.float32)), zero - scale * 8))
        sums = t.temporary((a.size[0], count * width), torch.float32)
        t.primitives.append(Product([sums], a, View(weights.buffer, (depth, count * width), (count * width, 1), 0)))
        part = out.narrow(1, first, count * width).replaced(1, size[2:], (width, *steps))
        t.write(part, t.read(sums.unflatten(1, *size[2:]), part.size))
