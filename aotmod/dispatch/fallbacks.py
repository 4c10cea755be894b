"""Words the reasons for an eager call, or for a refusal, that do not come from a trace."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator

import torch

from ..plan import paths, wording
from ..plan.constants import decode, is_constant
from ..plan.errors import Fallback, Place, is_own, summary, users_frame
from ..plan.paths import Call
from ..plan.plans import Plan
from ..runtime.call.describe import definition, describe
from ..runtime.call.read_walker import ReadWalker
from ..runtime.call.tensor_guards import mismatches
from ..runtime.call.thread_state import current_state
from ..runtime.call.variant import Variant
from ..runtime.source import evaluate

WARM_UP = 'Under aotmod.on_miss("build") it is traced in this process.'


def unsteady(call: Call, failed_at: Place | None = None) -> Fallback:
    if failed_at:
        cause = "depends on how a value is rounded"
        return Fallback(cause, "Keep it as a tensor, or compare it with a margin.", *failed_at)
    cause = "reads something that changes by itself, or in another thread"
    return Fallback(cause, "Read it outside, and pass it as an argument.", *definition(call.fn))


def backend_failed(what: str, error: Exception, call: Call) -> Fallback:
    """Quote the error, unless it is a slip of aotmod's own, which tells the user nothing."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_slip = isinstance(error, (AssertionError, AttributeError, KeyError, TypeError)) and any(map(is_own, files[-1:]))
    return Fallback(what if is_slip else f"{what} ({summary(error)})", 'Try backend="aten".', *definition(call.fn))


def worker_failed(error: Exception, call: Call) -> Fallback:
    cause = f"could not be built in the background ({str(error) or 'the worker died'})"
    return Fallback(cause, WARM_UP, *definition(call.fn))


def unsupported(problem: str) -> Fallback:
    cause = f"needs internals that torch {torch.__version__} does not have ({problem})"
    return Fallback(cause, "Install a torch from 2.11 to 2.16, or a newer aotmod.", "aotmod", 0)


def under_transform(transform: str) -> Fallback:
    frame = users_frame()[0]
    repair = "It must see each operator. Use the original module there."
    return Fallback(f"is called under {transform}", repair, frame.f_code.co_filename, frame.f_lineno)


def why_none_fits(title: str, variants: list[Variant], others: Iterable[Plan], call: Call) -> str:
    """Say how a call differs from the nearest plan, without tracing it."""
    plans = (*(variant.plan for variant in variants), *others)
    differences = (_differences(plan, call) for plan in plans)
    causes = min(differences, key=len, default=["none has been built or loaded"])[:6]
    if not causes:
        places = (variant.failed_at for variant in variants if variant.failed_at)
        failures = (f"{file}:{line} takes another branch" for file, line in places)
        causes = [next(failures, "the kernels of the nearest are missing, or do not fit its sizes or this machine")]
    repair = "Make this call while warming up, or use another mode of aotmod.on_miss."
    return "\n".join([f"no variant of {title} fits this call:", *(f"    {cause}" for cause in causes), repair])


def _differences(plan: Plan, call: Call) -> list[str]:
    """Return lines of the form ``path: wanted -> found``, or none if only the call's values or the builds differ."""
    state, values, failed = current_state(), ReadWalker(plan.reads, call, plan.objects), set[int]()
    found = [f"{name}: {old} -> {state[name]}" for name, old in plan.state.items() if state.get(name, old) != old]
    for index, read in enumerate(plan.reads):
        with contextlib.suppress(Exception):  # the read leads nowhere
            if index < len(paths.ROOTS) or read.parent not in failed:
                if values.first_failure([index], {}) is None:
                    continue
                found.append(_of_read(plan, index, values[index]))
        failed.add(index)
    found += _of_tensors(plan, values, failed)
    return wording.for_all_layers(map(wording.plainly, found or _of_symbols(plan, values)))


def _of_read(plan: Plan, index: int, value: object) -> str:
    read = plan.reads[index]
    shown = repr(decode(read.expect)) if read.guard == "const" else f"<{read.expect or read.guard}>"
    wanted = paths.label(plan.reads, read.expect) if read.guard == "same" else shown
    got = repr(value) if is_constant(value) else f"<{describe(value)}>"
    return wording.change(paths.label(plan.reads, index), wanted, got)


def _of_tensors(plan: Plan, values: ReadWalker, failed: set[int]) -> Iterator[str]:
    for tensor in (tensor for tensor in plan.tensors if tensor.read not in failed):
        for attribute, *sides in mismatches(tensor, value := values[tensor.read], type(value)):
            wanted, found = (wording.sizes(side) if isinstance(side, (list, tuple)) else side for side in sides)
            yield f"{paths.label(plan.reads, tensor.read)}.{attribute}: {wanted} -> {found}"


def _of_symbols(plan: Plan, values: ReadWalker) -> Iterator[str]:
    scope = {name: source.of(values[source.read]) for name, source in plan.symbols.items()}
    for index, scalar in enumerate(plan.scalars):
        scope[f"n{index}"] = values[scalar] if isinstance(scalar, int) else evaluate(scalar, scope)
    for tensor in plan.tensors:
        if (wanted := tuple(evaluate(n, scope) for n in tensor.spec.size)) != (got := tuple(values[tensor.read].shape)):
            yield f"{paths.label(plan.reads, tensor.read)}.shape: {wanted} -> {got}"
    for condition in plan.conditions:
        if not evaluate(condition, scope):
            yield f"{wording.by_path(plan, condition)}: True -> False"
