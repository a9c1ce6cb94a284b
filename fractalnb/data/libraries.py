"""The libraries whose arrays are arguments and results beside NumPy's. None is imported until its arrays are met."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.data.driver import LEGACY_STREAM
from fractalnb.data.dtypes import complex_dtype, real_dtype
from fractalnb.data.forks import postponing_forks

if TYPE_CHECKING:
    from fractalnb.data.device_array import DeviceArray

# A library's module, its class of arrays, and the module that has its `library_of`.
_KNOWN = (("torch", "Tensor", "library_torch"), ("jax", "Array", "library_jax"), ("cupy", "ndarray", "library_cupy"))

_own: Callable[[int | None], Library]


class Library:
    """The arrays of one library on one device, here called *native*. There is one instance for each such pair.

    Whatever rearranges a native array uses the library's own operations, so it stays on its device and in its graph.
    """

    module = ""
    ordinal: int | None = None  # of the GPU; None on the host
    allocates = False  # whether `empty` works, and memory that is dropped is reused only behind the work on `stream()`
    reclaims = False  # whether it may take an array's memory back once a call returns, so that the call must wait
    has_autograd = False  # whether a call on its arrays can join its own differentiation

    def contiguous(self, native: Any) -> Any:
        return native

    def view(self, native: Any) -> np.ndarray | DeviceArray:
        """The memory of `native`, which is contiguous if it is on a GPU."""
        raise NotImplementedError

    def adopt(self, array: np.ndarray | DeviceArray) -> Any:
        """A result as a native array. It is copied only from the host to a GPU."""
        raise NotImplementedError

    def copy(self, native: Any) -> Any:
        """One that no later write to `native` changes."""
        return native.copy()

    def blank(self, native: Any) -> Any:
        """A contiguous array of the same type, with any content. It is `native` if making one would cost more."""
        return native

    def concatenate(self, natives: Sequence[Any]) -> Any:
        raise NotImplementedError

    def reshape(self, native: Any, shape: tuple[int, ...]) -> Any:
        return native if native.shape == shape else native.reshape(shape)

    def take(self, native: Any, rows: np.ndarray) -> Any:
        return native[rows]

    def to_pairs(self, native: Any) -> Any:
        """A complex array as a real one, with its parts along a last axis of size 2."""
        return native[..., None].view(real_dtype(native.dtype))

    def from_pairs(self, native: Any) -> Any:
        return native.view(complex_dtype(native.dtype)).reshape(native.shape[:-1])

    def stream(self) -> int:
        """The caller's current stream, numbered as in the CUDA array interface."""
        return LEGACY_STREAM

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        """GPU memory for use on `stream()`. It may be dropped as soon as the work on it is queued."""
        raise NotImplementedError

    def needs_gradient(self, native: Any) -> bool:
        return False

    def moved(self, native: Any, view: Any) -> bool:
        """Whether `view` is not the memory of `native`: that was given other memory, or is strided and was copied."""
        return False

    def is_ready(self, native: Any, view: Any) -> bool:
        """Whether `view`, which is on a GPU, is still the memory of `native`, and that needs no gradient."""
        return not (self.needs_gradient(native) or self.moved(native, view))

    def glance(self, native: Any) -> tuple[int, Any, Any] | None:
        """The address, dtype and shape of an array on a GPU, if a kernel can read it as it is and it needs no gradient.

        The last two are in the library's own terms, and serve only to recognize a call.
        """
        return None

    def pin(self, view: Any) -> object:
        """While the result lives, the library neither frees nor reuses the memory of `view`, which is to be shared."""
        return None

    def survives_capture(self) -> bool:
        """Whether memory that is dropped while a CUDA graph is captured stays reserved for the graph."""
        return False


def library_of(value: Any) -> Library | None:
    """The library of a PyTorch, JAX or CuPy array, and None for anything else."""
    find = _finder(type(value))  # type: ignore[arg-type]
    return find(value) if find else None


@functools.lru_cache(maxsize=256)
def _finder(kind: type) -> Callable[[Any], Library] | None:
    for module, name, adapter in _KNOWN:
        bases = getattr(sys.modules.get(module), name, ()), *_tracers(module)
        if issubclass(kind, bases):
            with postponing_forks:
                return importlib.import_module(f"fractalnb.data.{adapter}").library_of  # type: ignore[no-any-return]
    return None


def _tracers(module: str) -> list[type]:
    """JAX's traced values are no arrays, but its adapter has the words for them."""
    return [sys.modules["jax"].core.Tracer] if module == "jax" and "jax.core" in sys.modules else []


def own_library(ordinal: int | None) -> Library:
    """The library whose native arrays are DeviceArrays. It also serves those of libraries that are not known here."""
    return _own(ordinal)


def set_own_library(find: Callable[[int | None], Library]) -> None:
    """Its work takes kernels, which this layer cannot compile."""
    global _own
    _own = find
