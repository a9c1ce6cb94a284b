"""Keeping Python's garbage collector from going through a large program again and again while it is compiled."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_SELDOM = 1000  # the collections of young objects between two of all objects. Python's default is 10.


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Most of what the compiler makes either dies young or lasts, so a full collection finds little to free."""
    young, middle, old = gc.get_threshold()
    if old >= _SELDOM:  # perhaps by another thread, which will put the user's value back
        yield
        return
    gc.set_threshold(young, middle, _SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
