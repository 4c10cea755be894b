"""A whole model's plan is tens of thousands of small objects. Making them would set off a collection of the whole heap,
which takes as long as the rest of a warm start and frees none of them."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
