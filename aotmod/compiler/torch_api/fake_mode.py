"""Makes a ``FakeTensorMode`` with a fast cache for repeated calls on tensors of static sizes.

torch's own cache serves every kind of call, and takes several times as long for each.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...runtime.torch_api import storage_id

aten = torch.ops.aten
MAX_ANSWERS = 10_000

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_UNUSUAL_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_SCATTERS = ("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter")
_KEEP_OFFSET = {getattr(aten, name).default for name in ("copy", *_SCATTERS)}
_NORMS = {
    aten._native_batch_norm_legit.no_stats,
    *(getattr(aten, f"_native_batch_norm_legit{form}").default for form in ("", "_functional", "_no_training")),
    *(getattr(aten, f"native_{kind}_norm").default for kind in ("batch", "group", "layer")),
    *(getattr(aten, f"native_{kind}_norm_backward").default for kind in ("batch", "group", "layer")),
}


class _Unusual(Exception):
    """The call cannot be cached here, and is left to torch."""


class _Layout(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int | torch.SymInt
    dtype: torch.dtype
    device: torch.device


class _Answer(NamedTuple):
    layout: _Layout | None  # None if the result is the first argument itself
    is_view: bool  # of the first argument


_answers: dict[Hashable, _Answer] = {}


def fake_mode(shape_env: ShapeEnv) -> FakeTensorMode:
    """Patch an instance, not a subclass: higher-order operators look up their rules by a mode's exact type."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(shape_env=shape_env, allow_fallback_kernels=False)
    mode.dispatch = _CachedDispatch(mode).dispatch  # type: ignore[method-assign]
    return mode


class _CachedDispatch:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode, self._original = mode, mode.dispatch

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KEEP_OFFSET and not (type(offset := args[0].storage_offset()) is int and offset == 0):
            return self._mode._dispatch_impl(func, types, args, kwargs or {})  # torch's cache would lose the offset
        try:
            if not _depends_on_layouts_alone(func):
                raise _Unusual
            key = func, torch.get_default_dtype(), self._key(args), kwargs and self._key(tuple(kwargs.items())) or ()
        except _Unusual:
            key = None
        if answer := _answers.get(key):
            return self._result(answer, args)
        result: Any = self._original(func, types, args, kwargs)
        result = _with_real_dtypes(args, result) if func in _NORMS else result
        if func is aten._pack_padded_sequence.default:  # torch takes the unknown number of rows for the length
            result = args[0].new_empty((result[1].shape[0], *args[0].shape[2:])), result[1]
        if key and type(result) is FakeTensor:
            self._remember(key, result, args)
        return result

    def _key(self, value: object) -> Hashable:
        if type(value) is FakeTensor:
            return self._layout(value)
        if type(value) in _PLAIN:
            return type(value), value
        if isinstance(value, (tuple, list)):
            return tuple([self._key(item) for item in value])
        raise _Unusual

    def _layout(self, fake: FakeTensor) -> _Layout:
        if fake._has_symbolic_sizes_strides or fake.constant is not None or fake.fake_mode is not self._mode:
            raise _Unusual
        if fake.layout is not torch.strided or fake.is_conj() or fake.is_neg() or fake._is_zerotensor():
            raise _Unusual
        return _Layout(fake.shape, fake.stride(), fake.storage_offset(), fake.dtype, fake.fake_device)

    def _remember(self, key: Hashable, result: FakeTensor, args: Sequence[object]) -> None:
        try:
            layout = self._layout(result)
        except _Unusual:
            return
        shared = [i for i, arg in enumerate(args) if type(arg) is FakeTensor and storage_id(arg) == storage_id(result)]
        if len(_answers) >= MAX_ANSWERS:
            _answers.clear()
        if shared[:1] == [0] or not (shared or layout.offset):
            _answers[key] = _Answer(None if shared and result is args[0] else layout, bool(shared))

    def _result(self, answer: _Answer, args: Sequence[FakeTensor]) -> FakeTensor:
        if not (layout := answer.layout):
            return args[0]
        with torch._C._DisableTorchDispatch():
            empty = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="meta")
            if answer.is_view:
                empty.set_(args[0].untyped_storage(), layout.offset, layout.size, layout.stride)
        return FakeTensor(self._mode, empty, layout.device)


def _with_real_dtypes(args: Sequence[torch.Tensor], results: Any) -> object:
    """Match the CPU kernels, where a 16-bit norm has float32 statistics exactly if its parameters are float32."""
    if not args[0].is_cpu or args[0].dtype not in (torch.bfloat16, torch.float16):
        return results
    is_mixed = any(getattr(arg, "dtype", None) is torch.float32 for arg in args)
    dtypes = [args[0].dtype, *[torch.float32 if is_mixed else args[0].dtype] * len(results)]
    return tuple(each if each is None else each.to(dtype) for each, dtype in zip(results, dtypes))


@functools.cache
def _depends_on_layouts_alone(op: object) -> bool:
    """Tell whether it can be cached. A convolution's strides depend on the backend, and ``out=`` may be resized."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or _UNUSUAL_TAGS.intersection(op.tags):
        return False
    is_resized = any(parameter.is_out for parameter in op._schema.arguments)
    return not (is_resized or "conv" in op.name() or "lift" in op.name() or op.name().startswith("aten::set_"))
