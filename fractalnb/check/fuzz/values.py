"""Random arguments, described briefly enough to stand in a program's file."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from fractalnb.data.constructors import from_lengths
from fractalnb.data.dtypes import FLOATS, as_dtype


@dataclass(frozen=True)
class Random:
    """Describes a tensor of `dtype` and `shape`, or with `lengths` a list of them. Its numbers lie within `scale` of 0.

    `lengths` is a number for a flat list, and has a level of Python lists for each level more: `[2, 0, 1]` is three
    rows. Floats are multiples of `grid`, if one is given, which makes ties. With `nan`, one number is a NaN.
    """

    dtype: str
    shape: tuple[int, ...] = ()
    lengths: Any = None
    scale: float = 2
    grid: float | None = None
    nan: bool = False
    depth: int = 0  # needed only where the lists that would show it are empty

    def draw(self, rng: np.random.Generator) -> Any:
        """One array or FractalTensor that fits this description."""
        if self.lengths is None:
            return self._numbers(rng, self.shape)
        levels: list[list[int]] = []
        lists = [self.lengths]
        while any(isinstance(each, list) for each in lists) or len(levels) + 1 < self.depth:
            levels.append([len(each) for each in lists])
            lists = [inner for each in lists for inner in each]
        values = self._numbers(rng, (sum(lists), *self.shape))
        return from_lengths(values, *(np.array(level, np.int32) for level in [*levels, lists][1:]))

    def _numbers(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        dtype = as_dtype(self.dtype)
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.6)
        if dtype not in FLOATS:
            limits = np.iinfo(dtype)
            low, high = max(-int(self.scale), limits.min), min(int(self.scale), limits.max)
            return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
        numbers = np.asarray(rng.uniform(-self.scale, self.scale, shape))
        if self.grid:
            numbers[...] = np.round(numbers / self.grid) * self.grid
        if self.nan and numbers.size:
            numbers.flat[rng.integers(numbers.size)] = np.nan
        return numbers.astype(dtype)


def draw(rng: np.random.Generator, /, **arguments: Random) -> dict[str, Any]:
    """A dict with a random value for each `Random` description, as the files that `fractalnb fuzz` saves need.

    Each value has a generator of its own, so removing one argument leaves the others as they were.
    """
    base = int(rng.integers(2**63))
    return {
        name: each.draw(np.random.default_rng([base, zlib.crc32(f"{name} {each.dtype} {each.shape}".encode())]))
        for name, each in arguments.items()
    }
