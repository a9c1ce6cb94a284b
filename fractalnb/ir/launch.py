"""What the runtime asks of a device, be it the GPU or the emulator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter: a pointer to elements of `dtype` in global memory, or one integer."""

    name: str
    dtype: np.dtype
    pointer: bool = True


@dataclass(frozen=True)
class Kernel:
    """A module of `numba.cuda` source that defines the function `name`, and how to launch it."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    threads: int
    target: str
    shared_bytes: int = 0  # dynamic shared memory
    tensor_maps: int = 0
    blocks_per_processor: int = 1  # the compiler leaves registers for this many
    cluster: int = 1  # blocks in a cluster, along x; the grid is a multiple of it
    starts_early: bool = False  # it may start before the kernel ahead of it ends, and so calls `ptx.await_earlier`


class TensorMap(NamedTuple):
    """A three-dimensional view of 16-bit elements for TMA, innermost axis first.

    A box has rows of 16, 32 or 64 elements, and lands in shared memory with the swizzle as wide as its rows: 32, 64 or
    128 bytes. Elements outside `sizes` read as zero.
    """

    address: int
    sizes: tuple[int, int, int]
    strides: tuple[int, int]  # in bytes, of the two outer axes
    box: tuple[int, int, int]


class Memory(Protocol):
    """Device memory, aligned to 256 bytes. Dropping the last reference frees it, after the work already queued."""

    @property
    def address(self) -> int: ...


class Device(Protocol):
    """Work runs in the order in which it is queued. Only `download` and `synchronize` wait for it."""

    @property
    def target(self) -> str: ...

    @property
    def processors(self) -> int: ...

    def allocate(self, size: int) -> Memory:
        """`size` bytes, which may be 0, with no defined content."""

    def upload(self, array: np.ndarray) -> Memory:
        """A copy of a contiguous array, which the caller may change as soon as this returns."""

    def download(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray: ...

    def clear(self, address: int, size: int) -> None: ...

    def load(self, kernel: Kernel) -> tuple[Any, bool]:
        """A handle for `launch`, and whether the kernel had to be compiled."""

    def launch(self, handle: Any, blocks: int, arguments: Sequence[int], maps: Sequence[TensorMap] = ()) -> None:
        """Queue a one-dimensional grid. `arguments` holds an address or an integer for each parameter."""

    def synchronize(self) -> None: ...


def as_words(tables: Sequence[np.ndarray]) -> np.ndarray:
    """The tables end to end, as int32."""
    return np.concatenate(tables, dtype=np.int32, casting="unsafe") if tables else np.empty(0, np.int32)
