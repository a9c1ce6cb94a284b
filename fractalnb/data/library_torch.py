"""PyTorch's tensors, on the host or on a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from fractalnb.data.device_array import DeviceArray
from fractalnb.data.driver import LEGACY_STREAM, out_of_memory
from fractalnb.data.dtypes import as_dtype, bfloat16
from fractalnb.data.errors import DataError, DeviceError
from fractalnb.data.libraries import Library

_NO_MEMORY = (
    "a PyTorch tensor has no memory to read ({}). Pass a plain tensor, such as the .to_local() of a DTensor. "
    "In place of torch.func.vmap, use ft.map inside the program."
)
_LOW_ADDRESS = 2**40  # no offset into a storage is as large
_LEAST_VERSION = "2.4"
_IS_SUPPORTED = torch.__version__ >= _LEAST_VERSION

is_transforming = torch._C._are_functorch_transforms_active  # whether this thread is under one of `torch.func`
_is_tracked = torch._C._functorch.is_gradtrackingtensor  # whether a transform has wrapped a tensor, to follow it


def _require_version() -> None:
    if not _IS_SUPPORTED:
        raise DeviceError(f"PyTorch {torch.__version__} is too old for fractalnb. Install {_LEAST_VERSION} or later.")


def library_of(tensor: Any) -> Library:
    if tensor.is_cuda:
        return _on(tensor.get_device())
    if not tensor.is_cpu:
        raise DataError(f"a PyTorch tensor on the device {tensor.device} cannot be read. Move it to 'cuda' or 'cpu'.")
    return _on(None)


@functools.cache
def _ours(dtype: Any) -> np.dtype:
    try:
        return as_dtype(dtype)
    except ValueError as error:
        raise DataError(str(error)) from None


@functools.cache
def _theirs(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


def autocast_dtypes() -> tuple[np.dtype | None, np.dtype | None]:
    """What autocast asks for on the host and on a GPU."""
    _require_version()
    host, gpu = (torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cpu", "cuda"))
    return _ours(host) if host else None, _ours(gpu) if gpu else None


def _has_tangent(native: Any) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(native).tangent is not None


def _lacks_memory(native: Any, address: int) -> bool:
    """A tensor with no storage, or with one that was freed, lies at its offset from address 0."""
    return address == native.storage_offset() * native.itemsize and native.numel() > 0  # type: ignore[no-any-return]


def _unwrapped(native: Any) -> Any:
    while _is_tracked(native):
        native = torch._C._functorch.get_unwrapped(native)
    return native


class _HostMemory:
    """That of a contiguous tensor. `.numpy()` would forbid resizing its storage for good, and FSDP does resize it."""

    def __init__(self, tensor: Any, address: int, dtype: np.dtype) -> None:
        self.tensor = tensor
        self.__array_interface__ = {"shape": tensor.shape, "typestr": _typestr(dtype), "data": (address, False)}


@functools.cache
def _typestr(dtype: np.dtype) -> str:
    return dtype.str


class Torch(Library):
    module = "torch"
    has_autograd = True

    def __init__(self, ordinal: int | None) -> None:
        _require_version()
        self.ordinal, self.allocates = ordinal, ordinal is not None
        self.device = torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)

    def contiguous(self, native: Any) -> Any:
        if native.is_nested or native.layout is not torch.strided:
            advice = "Use ft.from_torch." if native.is_nested else "Make it dense first."
            raise DataError(f"a sparse or nested PyTorch tensor is not a regular array. {advice}")
        if _has_tangent(native):
            raise DataError("a dual tensor's tangent cannot pass through a program. Use reverse mode, as with ft.vjp.")
        if type(native).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise DataError(_NO_MEMORY.format(f"it is a {type(native).__name__}, which wraps others"))
        lazy_zeros = native._is_zerotensor()  # as the gradient of a step function is
        if native.is_contiguous() and not native.is_neg() and not native.is_conj() and not lazy_zeros:
            return native
        if not lazy_zeros:
            self._address(_unwrapped(native))
        try:
            if lazy_zeros:
                return torch.zeros(native.shape, dtype=native.dtype, device=self.device)
            return native.resolve_conj().resolve_neg().contiguous()
        except torch.cuda.OutOfMemoryError:
            raise out_of_memory(native.nbytes) from None

    def view(self, native: Any) -> np.ndarray | DeviceArray:
        if is_transforming() or _is_tracked(native):
            with torch._C._DisableFuncTorch():  # or even `detach` would give a wrapper
                return self._view(_unwrapped(native))
        return self._view(native)

    def _view(self, native: Any) -> np.ndarray | DeviceArray:
        dtype, address = _ours(native.dtype), self._address(native)
        if self.ordinal is not None:
            return DeviceArray(address, native.shape, dtype, native, None, self)
        if not address:
            return np.empty(native.shape, dtype)
        array = np.asarray(_HostMemory(native.detach(), address, dtype))
        return array if array.dtype is dtype else array.view(dtype)

    def pin(self, view: Any) -> object:
        """PyTorch refuses to resize a storage that it has lent to NumPy."""
        holder = view
        while isinstance(holder, np.ndarray):
            holder = holder.base
        return holder.tensor.view(-1).view(torch.uint8).numpy() if isinstance(holder, _HostMemory) else None

    def _address(self, native: Any) -> int:
        try:
            address: int = native.data_ptr()
        except RuntimeError as error:
            raise DataError(_NO_MEMORY.format(error)) from None
        if _lacks_memory(native, address):
            raise DataError(_NO_MEMORY.format("its storage is empty, or was freed"))
        return address

    def copy(self, native: Any) -> Any:
        return native.clone()

    def blank(self, native: Any) -> Any:
        if native.is_nested or native.layout is not torch.strided or native.is_contiguous():
            return native
        return torch.empty(native.shape, dtype=native.dtype, device=self.device)

    def adopt(self, array: np.ndarray | DeviceArray) -> Any:
        if isinstance(array, DeviceArray):
            whole = array.owner  # from `empty`; `array` is all of it, or its start
            return whole if whole.shape == array.shape else whole.view(-1)[: array.size].view(array.shape)
        array = np.require(array, requirements=("C", "W"))
        if array.dtype.kind == "V" and array.dtype == bfloat16():
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array.view(array.dtype.name))  # NumPy has two names for some integers
        try:
            return tensor.to(self.device)
        except torch.cuda.OutOfMemoryError:
            raise out_of_memory(array.nbytes) from None

    def concatenate(self, natives: Sequence[Any]) -> Any:
        return torch.cat(list(natives))

    def take(self, native: Any, rows: np.ndarray) -> Any:
        index = torch.from_numpy(rows.astype(np.int64))
        if self.ordinal is not None:
            index = index.pin_memory().to(self.device, non_blocking=True)  # a plain copy would wait for the stream
        with contextlib.suppress(NotImplementedError):
            return native.index_select(0, index)
        signed = getattr(torch, f"int{8 * native.itemsize}")  # the wide unsigned integers lack most operations
        return native.view(signed).index_select(0, index).view(native.dtype)

    def to_pairs(self, native: Any) -> Any:
        return torch.view_as_real(native.resolve_conj())

    def from_pairs(self, native: Any) -> Any:
        return torch.view_as_complex(native)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.ordinal) or LEGACY_STREAM

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        try:
            tensor = torch.empty(shape, dtype=_theirs(dtype), device=self.device)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.cuda.OutOfMemoryError) or "overflow" in str(error).lower():
                raise out_of_memory(DeviceArray(0, shape, dtype, None).nbytes) from None
            raise
        try:
            return DeviceArray(tensor.data_ptr(), shape, dtype, tensor, None, self)
        except RuntimeError:  # a transform wraps every new tensor
            return DeviceArray(_unwrapped(tensor).data_ptr(), shape, dtype, _unwrapped(tensor), None, self)

    def needs_gradient(self, native: Any) -> bool:
        """A wrapper may need one for an outer transform, and not say so."""
        return (native.requires_grad and torch.is_grad_enabled()) or _is_tracked(native)  # type: ignore[no-any-return]

    def moved(self, native: Any, view: Any) -> bool:
        """`module.to(...)` and `parameter.data = ...` do that."""
        try:
            address: int = native.data_ptr()
        except RuntimeError:
            return True  # `view` sees through a wrapper, or has the words for it
        if self.ordinal is not None:
            return address != view.address or _ours(native.dtype) is not view.dtype
        return address != view.ctypes.data  # type: ignore[no-any-return]

    def is_ready(self, native: Any, view: Any) -> bool:
        """Every warm call asks this of every argument, so it makes the fewest calls of PyTorch."""
        try:
            if native.data_ptr() != view.address or native.dtype is not _theirs(view.dtype):
                return False
        except RuntimeError:  # as for a transform's wrapper
            return False
        return not (native.requires_grad and torch.is_grad_enabled())

    def glance(self, native: Any) -> tuple[int, Any, Any] | None:
        try:
            trains = native.requires_grad and torch.is_grad_enabled()
            if native.is_contiguous() and not (trains or native.is_neg() or _has_tangent(native)):
                address = native.data_ptr()
                if address > _LOW_ADDRESS or not _lacks_memory(native, address):
                    return address, native.dtype, native.shape
        except RuntimeError:
            pass  # `contiguous` and `view` have the words for it
        return None

    def survives_capture(self) -> bool:
        return True


_on = functools.cache(Torch)
