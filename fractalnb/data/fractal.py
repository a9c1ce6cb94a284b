"""FractalTensor: a nested list of tensors, held as one buffer of leaves and the offsets of each level."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from types import GenericAlias
from typing import Any

import numpy as np

from fractalnb.data import notebooks
from fractalnb.data.arrays import (
    Array,
    check_limits,
    contiguous,
    from_python,
    named_library,
    shape_of,
    take_rows,
    view_array,
    view_native,
)
from fractalnb.data.arrow_arrays import to_arrow
from fractalnb.data.eager import eager
from fractalnb.data.errors import DataError
from fractalnb.data.extras import require
from fractalnb.data.libraries import Library, library_of
from fractalnb.data.offsets import checked_offsets, frozen, ranges, running_total
from fractalnb.data.torch_layouts import to_nested, to_packed

_ROWS_SHOWN = 10  # in a notebook
_SHOWN = 6  # elements of each list that repr prints


class _OutOfRange(DataError, IndexError):
    """Also an IndexError, since outside a program a FractalTensor behaves as a Python list."""


class FractalTensor:
    """A list of tensors of one type (its leaves), or a list of such lists, up to eight levels deep.

    `values` has shape `[leaves, *leaf_shape]`, and is an array of the library that it came from. `offsets` has one
    int32 NumPy array for each level below the outermost, outermost first: list `i` of a level holds the elements
    `offsets[i]:offsets[i + 1]` of the next.

    `len`, indexing, slicing and iteration work as for a Python list.

    >>> xss = ft.from_lists([[1, 2], [], [3]], depth=2)
    >>> xss.values.tolist(), xss.offsets[0].tolist(), xss[0].to_lists()
    ([1, 2, 3], [0, 2, 2, 3], [1, 2])
    """

    __slots__ = ("__weakref__", "_key", "_layout", "_library", "_view", "offsets", "values")
    __array_ufunc__ = None  # `array * xs` must not treat a list as an array

    values: Any
    offsets: tuple[np.ndarray, ...]
    _key: Hashable
    _layout: Any  # of the PyTorch container that it came from, which `to_packed` and `to_nested` give back
    _library: Library | None  # of `values`, unless that is a NumPy array or a DeviceArray
    _view: Array  # the memory of `values`

    @eager
    def __init__(self, values: Any, offsets: Sequence[Any] = ()) -> None:
        leaves = checked_leaves(values, len(offsets) + 1)
        self.values, self._view, self._library, self._key = leaves.values, leaves._view, leaves._library, None
        self.offsets, self._layout = checked_offsets(offsets, len(leaves)), None

    @classmethod
    def _trusted(
        cls, view: Array, offsets: tuple[np.ndarray, ...], library: Library | None = None, native: Any = None
    ) -> FractalTensor:
        """Checks nothing: `view` is contiguous, and `offsets` are valid, read-only int32 arrays."""
        self = object.__new__(cls)
        self.values = native if library else view
        self._view, self.offsets, self._library, self._key, self._layout = view, offsets, library, None, None
        return self

    def _with_offsets(self, offsets: tuple[np.ndarray, ...]) -> FractalTensor:
        return FractalTensor._trusted(self._view, offsets, self._library, self.values)

    def _with_values(self, values: Any, offsets: Sequence[np.ndarray]) -> FractalTensor:
        return checked_leaves(values, self.depth)._with_offsets(tuple(offsets))

    @property
    def _array(self) -> Array:
        """The leaves as the back ends read them."""
        if self._library and self._library.moved(self.values, self._view):
            now = checked_leaves(self.values, self.depth)
            if len(now) != len(self._view):
                raise DataError(f"a FractalTensor was made of {len(self._view)} values, which are now {len(now)}")
            self._view, self._library = now._view, now._library
        return self._view

    def _plain(self) -> FractalTensor:
        """The same lists, with `_array` for their `values`."""
        if not self._library:
            return self
        plain = FractalTensor._trusted(self._array, self.offsets)
        plain._key = self._structure
        return plain

    def __class_getitem__(cls, element: Any) -> GenericAlias:
        return GenericAlias(cls, element)

    def __reduce__(self) -> tuple[Any, ...]:
        return FractalTensor, (self.values if self._library else np.asarray(self.values), self.offsets)

    @property
    def _structure(self) -> Hashable:
        """Equal for two FractalTensors exactly when all their lengths are."""
        if self._key is None:
            self._key = (len(self), *[level.tobytes() for level in self.offsets])
        return self._key

    @property
    def depth(self) -> int:
        """How many levels of lists enclose the leaves."""
        return len(self.offsets) + 1

    @property
    @eager
    def leaf_shape(self) -> tuple[int, ...]:
        """The shape of every leaf; `()` for numbers."""
        return self._array.shape[1:]

    @property
    @eager
    def dtype(self) -> np.dtype:
        """The dtype of every leaf."""
        return self._array.dtype

    @property
    @eager
    def lengths(self) -> tuple[np.ndarray, ...]:
        """The lengths of the lists on each level below the outermost."""
        return tuple(np.diff(level) for level in self.offsets)

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1 if self.offsets else self._view.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    @eager
    def __getitem__(self, index: Any) -> Any:
        parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
        if traced := self._traced_with(parts):
            return traced[0][index]
        if isinstance(index, slice):
            chosen = range(len(self))[index]
            if chosen.step == 1:
                return self._between(chosen.start, chosen.start + len(chosen))
            return self._select(np.array(chosen, dtype=np.int64))
        if isinstance(index, list | np.ndarray) and np.ndim(index) == 1:
            places = np.array([operator.index(each) for each in index], dtype=np.int64)
            if len(outside := places[(places < -len(self)) | (places >= len(self))]):
                raise _OutOfRange(f"index {outside[0]} is out of range for a list of length {len(self)}")
            return self._select(places % max(len(self), 1))
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise _OutOfRange(f"index {position} is out of range for a list of length {len(self)}")
        position %= len(self)
        if not self.offsets:
            return self.values[position]
        below = self._with_offsets(self.offsets[1:])
        return below._between(*self.offsets[0][position : position + 2].tolist())

    @eager
    def get(self, index: Any, default: Any = 0) -> Any:
        """Element `index`, or `default` unless `0 <= index < len(self)`."""
        if traced := self._traced_with((index,)):
            return traced[0].get(index, default)
        return self[index] if 0 <= operator.index(index) < len(self) else default

    @eager
    def to_lists(self) -> list[Any]:
        """Nested Python lists. Leaves of shape `()` become Python numbers, and other leaves NumPy arrays."""
        values = np.asarray(view_array(self.values, "values") if self._library else self._array)
        elements = list(values.copy()) if self.leaf_shape else values.tolist()
        for level in reversed(self.offsets):
            elements = [elements[start:stop] for start, stop in pairwise(level.tolist())]
        return elements

    @eager
    def to_dense(self) -> Any:
        """One array with an axis for each level, sharing `values`. The lists of a level must have one length."""
        sizes = [len(self)]
        for level, lengths in enumerate(self.lengths, start=1):
            if len(other := np.flatnonzero(lengths != lengths[:1])):
                raise DataError(
                    f"to_dense needs lists of one length, but on level {level} list 0 has length {lengths[0]} "
                    f"and list {other[0]} has length {lengths[other[0]]}; to_padded fills ragged lists"
                )
            sizes.append(int(lengths[0]) if len(lengths) else 0)
        return reshaped(self.values, (*sizes, *self.leaf_shape))

    @eager
    def to_padded(self, fill: Any = 0) -> Any:
        """An array with an axis for each level, as long as its longest list; `fill` stands past the ends.

        It is of the library and device of `values` if that is PyTorch, JAX or CuPy, and otherwise a NumPy array.
        """
        sizes, places = [len(self)], np.arange(len(self))
        for lengths in self.lengths:
            sizes.append(int(lengths.max(initial=0)))
            places = ranges(places * sizes[-1], lengths)
        filler, library = from_python(fill, "fill", self.dtype), self._library
        padded = np.empty((1 if library else math.prod(sizes), *self.leaf_shape), self.dtype)
        try:
            padded[...] = filler
        except ValueError:
            raise DataError(f"fill has shape {filler.shape}, but the leaves have shape {self.leaf_shape}") from None
        if library:
            rows = np.full(math.prod(sizes), len(places))
            rows[places] = np.arange(len(places))
            padded = library.take(library.concatenate([self.values, library.adopt(padded)]), rows)
        else:
            padded[places] = np.asarray(self.values)
        return reshaped(padded, (*sizes, *self.leaf_shape))

    @eager
    def to_packed(self) -> Any:
        """A `torch.nn.utils.rnn.PackedSequence` of the lists of a FractalTensor of depth 2, none of which is empty."""
        return to_packed(self._as_tensor("to_packed"), self.lengths[0], self._layout)

    @eager
    def to_nested(self) -> Any:
        """A jagged PyTorch nested tensor that shares the `values` of a FractalTensor of depth 2."""
        return to_nested(self._as_tensor("to_nested"), self.offsets[0], self._layout)

    def _as_tensor(self, method: str) -> Any:
        """The leaves of a list of sequences, as a PyTorch tensor on the device where they are."""
        torch = require("torch", method)
        if self.depth != 2:
            raise DataError(f"{method} needs a list of sequences, of depth 2, but the depth is {self.depth}")
        if isinstance(self.values, torch.Tensor):
            return self.values
        from fractalnb.data.library_torch import Torch

        return Torch(None).adopt(self._array) if isinstance(self._array, np.ndarray) else torch.from_dlpack(self._array)

    @eager
    def to_arrow(self) -> Any:
        """An Arrow array of lists that shares `values`. Leaf axes are fixed-size lists, and bfloat16 is float32."""
        if self._library and self._library.ordinal is None:
            self._library.pin(self._array)  # on the host, that lasts for good
        return to_arrow(np.asarray(self._array), self.offsets)

    def __repr__(self) -> str:
        facts = f"depth={self.depth}, leaf_shape={self.leaf_shape}, dtype={self.dtype.name}"
        return f"FractalTensor({self._plain()._sketch(_SHOWN if self.depth <= 2 else 3)}, {facts})"

    def _repr_html_(self) -> str:
        """A row for each of the first elements."""
        facts = f"depth {self.depth}, length {len(self):,}, leaves of {self.dtype.name}{list(self.leaf_shape) or ''}"
        plain, shown = self._plain(), range(min(len(self), _ROWS_SHOWN))
        header = ["", "length", "elements"] if self.offsets else ["", "leaf"]
        rows: list[list[object]] = []
        for index in shown if self.offsets or isinstance(plain.values, np.ndarray) else ():
            if self.offsets:
                rows.append(
                    [index, f"{len(plain[index]):,}", plain[index]._sketch(_ROWS_SHOWN // (self.depth - 1) or 1)]
                )
            else:
                rows.append(
                    [index, np.array2string(np.asarray(plain.values[index]), precision=4, threshold=8, edgeitems=2)]
                )
        rows += [["…", f"{len(self) - len(rows):,} more"]] * (0 < len(rows) < len(self))
        return notebooks.title(f"FractalTensor: {facts}") + notebooks.table(header, rows)

    def _sketch(self, shown: int) -> str:
        if self.offsets:
            parts = [self[index]._sketch(shown) for index in range(min(len(self), shown))]
        elif self.leaf_shape or not isinstance(self.values, np.ndarray):
            return f"[<{len(self)} {'leaf' if len(self) == 1 else 'leaves'}>]" if len(self) else "[]"
        else:
            parts = [str(value) for value in self.values[:shown]]
        if len(self) > shown:
            parts.append(f"... {len(self) - shown} more")
        return f"[{', '.join(parts)}]"

    def _traced_with(self, parts: Sequence[Any]) -> list[Any]:
        """This list as a constant of the program being traced, if any of `parts` is a value of that program."""
        return [part._lift(self) for part in parts if hasattr(type(part), "_lift")]

    def _between(self, start: int, stop: int) -> FractalTensor:
        offsets = []
        for level in self.offsets:
            part = level[start : stop + 1]
            start, stop = int(part[0]), int(part[-1])
            offsets.append(frozen(part - part[0]))
        return self._with_values(self.values[start:stop], offsets)

    def _select(self, chosen: np.ndarray) -> FractalTensor:
        offsets = []
        for level in self.offsets:
            lengths = level[chosen + 1] - level[chosen]
            offsets.append(frozen(running_total(lengths)))
            chosen = ranges(level[chosen], lengths)
        return self._with_values(take_rows(self.values, chosen), offsets)


def checked_leaves(values: Any, depth: int, dtype: Any = None) -> FractalTensor:
    """`values` as the flat list of the leaves of a FractalTensor of `depth`."""
    if isinstance(values, FractalTensor):
        raise DataError("values must be an array of leaves, not a FractalTensor; pass its .values and .offsets")
    if library := named_library(values, "values"):
        if (shape := shape_of(values, "values")) is not None:
            _check_shape(shape, depth)
        native, view = view_native(library, values, "values", dtype)
        # A strided array is held itself, so that its updates count. `_array` then copies it for each use.
        return FractalTensor._trusted(view, (), library, values if native.dtype == values.dtype else native)
    array = view_array(values, "values", dtype)
    _check_shape(array.shape, depth)
    return FractalTensor._trusted(contiguous(array), ())


def _check_shape(shape: tuple[int, ...], depth: int) -> None:
    if not shape:
        raise DataError("values must have shape [leaves, *leaf_shape], but is a single number")
    check_limits("values", shape[1:], depth, shape[0])


def reshaped(values: Any, shape: tuple[int, ...]) -> Any:
    library = library_of(values)
    return library.reshape(values, shape) if library else values.reshape(shape)
