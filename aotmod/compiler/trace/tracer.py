"""Makes a plan from one call, in as many attempts as it takes."""

from __future__ import annotations

import contextlib
import copy
import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ...plan.errors import Fallback
from ...plan.model import Computation, Plan
from ...plan.paths import Call
from ...runtime import interrupts
from ...runtime.call.checks import current_state
from ...runtime.run.randomness import same_random_state
from ..python.course import Refusal
from .attempt import Attempt
from .choices import Choices, Restart
from .host import start_recording
from .shapes import History

log = logging.getLogger("aotmod")


@dataclass
class Traced:
    """The plan for one call. A fallback plan has the guards under which tracing would fail again."""

    plan: Plan
    computation: Computation | None = None
    inputs: list[torch.Tensor] = field(default_factory=list)
    error: Exception | None = None  # what ended the trace, if that may be the user's own mistake


def trace(call: Call, history: History, promote: bool) -> Traced:
    state = current_state()
    choices = Choices(promote, changing=any(".size(" in path for path in history.varying))
    with interrupts.held(), _tracing_state():
        while True:
            attempt = Attempt(start_recording(call, history, choices, state))
            try:
                plan, computation = attempt.run()
                return Traced(plan, computation, [attempt.reads.values[read] for read in plan.inputs])
            except Restart:
                continue
            except (Refusal, Exception) as failure:
                log.debug("an attempt at a trace failed", exc_info=True)
                if (fallback := _fallback(attempt, failure)) in history.failures or not _ask_for_less(attempt, failure):
                    plan = attempt.guards()
                    plan.fallback = fallback
                    return Traced(plan, error=failure if isinstance(failure, Exception) else None)
            finally:
                attempt.r.release()


def raise_eagers_error(call: Call, error: Exception) -> None:
    """Where ``forward`` must not run for real, run it on copies, to learn whether the mistake is the user's."""
    try:
        copies = Call(call.fn, *copy.deepcopy((call.owner, call.args, call.kwargs)))
    except Exception:
        raise error from None
    with same_random_state():
        copies.run_eagerly()


@contextlib.contextmanager
def _tracing_state() -> Iterator[None]:
    """Inference mode is traced as no_grad, which keeps track of views."""
    grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


def _ask_for_less(attempt: Attempt, failure: BaseException) -> bool:
    """Give up one thing that may have caused the failure. False if there is nothing left to give up."""
    choices, sources = attempt.r.choices, attempt.r.shapes.sources.values()
    is_error = isinstance(failure, Exception)
    if (is_error or attempt.ran) and any(entry.promoted for entry in attempt.inputs.values()):
        choices.promote = False
    elif is_error and any(source[1] == "value" for source in sources):
        choices.symbolic_ints = False
    elif is_error and sources:
        choices.symbolic_sizes = False
    else:
        return False
    return True


def _fallback(attempt: Attempt, failure: BaseException) -> Fallback:
    if isinstance(failure, Refusal):
        return failure.fallback
    summary = traceback.format_exception_only(failure)[-1].splitlines()[0][:200]
    places = attempt.r.replay_places or [attempt.r.m.course.place(failure)]
    return Fallback(f"cannot be traced ({summary})", "Compile the layers inside.", *places[-1])
