"""Makes a plan from one call, in as many attempts as it takes."""

import dis
import re
import traceback
from collections.abc import Callable

import torch

from ...plan.errors import Fallback, is_own, log
from ...plan.paths import Call
from ...runtime import interrupts
from ...runtime.call.thread_state import current_state
from ..python.frames import Unsupported
from ..python.reads import Reads
from ..torch_api import fakes
from .attempt import Attempt
from .loops import for_loops
from .state.choices import Choices, Restart, Traced
from .state.shapes import History
from .tensor_host import TensorHost

_BUGS = AssertionError, AttributeError, LookupError, NameError, StopIteration, TypeError
_REPAIR = "Move it out of the compiled code. To see what stopped the trace, set the aotmod logger to DEBUG."
_NO_DERIVATIVE = re.compile(r"derivative for aten::(\w+) is not implemented")
_OWN_CODE = "aotmod.compiler.trace", "aotmod.compiler.graph"  # compiler/python raises the user's errors


def trace(call: Call, history: History, promote: bool, flat: bool = False) -> Traced:
    """Trace a call. Repeated children are traced regionally, unless ``flat`` is set."""
    state = current_state()
    choices = Choices(promote, flat, changing=any(".size(" in path for path in history.varying))
    # Inference mode is traced as `torch.no_grad`, which keeps track of views.
    grad = state["grad mode"] and not state["inference mode"]
    with interrupts.deferred(), torch.inference_mode(False), torch.set_grad_enabled(grad):
        traced = _attempts(lambda: Reads(call), history, choices, state)
    traced.plan.own_errors = list(dict.fromkeys(history.own_errors))
    return traced


def _attempts(
    reads: Callable[[], Reads], history: History, choices: Choices, state: dict[str, object], checkpointed: bool = False
) -> Traced:
    while True:
        attempt = Attempt(TensorHost(reads(), history, choices, state, _attempts).r)
        attempt.r.autograd.checkpoints += checkpointed
        try:
            return attempt.run()
        except Restart:
            continue
        except (Unsupported, Exception) as failure:
            log.debug("an attempt at a trace failed", exc_info=True)
            fallback = _fallback(attempt, failure)
            if own := _own_error(attempt, failure):
                history.own_errors.append(own)
            is_final = fallback in history.failures or not _ask_for_less(attempt, failure)
            attempt.r.frames.close()  # so that the generators in those frames close silently
            fakes.release_frames(failure)
            if is_final:
                history.failures.add(fallback)
                error = failure if isinstance(failure, Exception) else None
                return Traced(attempt.fallback_plan(fallback), error=error)
        finally:
            attempt.r.release()


def _own_error(attempt: Attempt, failure: BaseException) -> str:
    """Describe a bug of aotmod's own by its type and line. Its message may hold the user's text, and is left out."""
    *_, (frame, line) = traceback.walk_tb(failure.__traceback__)
    module = frame.f_globals.get("__name__", "")
    if isinstance(failure, _BUGS) and module.startswith(_OWN_CODE) and not for_loops.stale_loop(attempt.r, failure):
        return f"{type(failure).__name__} at {module}:{line}"
    return ""


def _ask_for_less(attempt: Attempt, failure: BaseException) -> bool:
    """Give up one thing that may have caused the failure. Return False if nothing is left to give up."""
    choices, sources = attempt.r.choices, attempt.r.shapes.sources.values()
    is_error, scalars = isinstance(failure, Exception), attempt.r.shapes.scalars.sources
    if for_loops.blame(attempt.r, failure):
        return True
    if attempt.linking and not choices.flat and any(attempt.r.segments.layers.values()):
        choices.flat = True
    elif attempt.r.recomputing:
        choices.remembered.update(attempt.r.recomputing)
    elif (is_error or attempt.ran) and any(entry.promoted for entry in attempt.inputs.values()):
        choices.promote = False
    elif is_error and choices.given_texts and any(read.expect == "str" for read in attempt.reads.list):
        choices.given_texts = False
    elif is_error and attempt.r.aliases.has_unsafe_split and not choices.hidden_views:
        choices.hidden_views = choices.flat = True
    elif is_error and attempt.r.symbols.unbacked and not choices.exact_unbacked:
        choices.exact_unbacked = True
    elif is_error and choices.symbolic_ints and (scalars or any(source.attribute == "value" for source in sources)):
        choices.symbolic_ints = False
    elif is_error and sources:
        choices.symbolic_sizes = False
    else:
        return False
    return True


def _cause(error: BaseException) -> str:
    """Word an error that eager has not raised. Only aotmod's own refusals mean anything to the user."""
    code, trail = None, error.__traceback__
    while trail:
        code, position, trail = trail.tb_frame.f_code, trail.tb_lasti, trail.tb_next
    is_ours = code and is_own(code.co_filename) and dis.opname[code.co_code[position]] == "RAISE_VARARGS"
    is_refusal = is_ours and type(error) is NotImplementedError
    return f"cannot be traced: {error}" if is_refusal else "does something that aotmod cannot trace"


def _fallback(attempt: Attempt, failure: BaseException) -> Fallback:
    if isinstance(failure, Unsupported):
        fallback = failure.fallback
    else:
        place = attempt.r.replay_places[-1] if attempt.r.replay_places else None
        cause, repair = _cause(failure), _REPAIR
        text = next((arg for arg in failure.args if type(arg) is str), "")  # the user's may be a deferred `Text`
        if underived := _NO_DERIVATIVE.match(text):  # eager would raise only in a backward
            cause, repair = f"calls {underived[1]}, which has no derivative", "Call it under torch.no_grad()."
        elif (real := attempt.r.values.real) and real.error is failure:
            cause = f"failed for the values that it was traced with ({type(failure).__name__})"
            repair = "Make the first call of each branch with values that raise nothing."
        fallback = attempt.r.frames.fallback(cause, repair, place, failure)
    if (blame := attempt.r.subclasses.blame) and blame.failure is failure:
        cause = f"uses {blame.wrapper}, whose code {fallback.cause}"
        return attempt.r.frames.fallback(cause, blame.repair, blame.place, failure)
    return fallback
