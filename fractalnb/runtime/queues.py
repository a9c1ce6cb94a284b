"""Where a call's work is queued: a stream of the GPU, or any other device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fractalnb.data.device_array import DeviceArray
from fractalnb.ir.expression import INDEX
from fractalnb.ir.launch import Device, Kernel, Memory, TensorMap, as_words


class Queue(Protocol):
    """A `Device` whose launches are encoded once, and submitted as often as they recur."""

    processors: int
    keeps_plans: bool  # whether it outlives the call

    @property
    def guarded(self) -> bool:
        """Whether each buffer needs an allocation of its own, so that a stray access is seen."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray: ...

    def upload(self, array: np.ndarray) -> Memory: ...

    def upload_words(self, tables: Sequence[np.ndarray]) -> Memory:
        """The tables end to end, as int32."""

    def download(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray: ...

    def load_all(self, kernels: Sequence[Kernel]) -> tuple[list[Any], int]:
        """Their handles, and how many had to be compiled."""

    def encode(self, handle: Any, blocks: int, arguments: Sequence[int], maps: Sequence[TensorMap]) -> Any: ...

    def amend(self, launch: Any, place: int, number: int) -> Any:
        """An encoded launch with another int32 as the argument at that place."""

    def submit(self, cleared: int, words: int, launches: Sequence[Any]) -> None:
        """Zero that many 32-bit words at the address `cleared`, and then launch."""

    def read_ahead_of(self, address: int, words: int, launches: Sequence[Any]) -> list[int]:
        """Those int32 as the work so far leaves them. The launches are made too, and need not be over."""


class PlainQueue:
    """The queue of one call on the emulator, or on a device that is being watched."""

    keeps_plans = False
    guarded = True

    def __init__(self, device: Device) -> None:
        self._device, self.processors = device, device.processors

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        memory = self._device.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(memory.address, shape, dtype, memory)

    def upload(self, array: np.ndarray) -> Memory:
        return self._device.upload(array)

    def upload_words(self, tables: Sequence[np.ndarray]) -> Memory:
        return self.upload(as_words(tables))

    def download(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self._device.download(address, shape, dtype)

    def load_all(self, kernels: Sequence[Kernel]) -> tuple[list[Any], int]:
        loaded = [self._device.load(kernel) for kernel in kernels]
        return [handle for handle, _ in loaded], sum(compiled for _, compiled in loaded)

    def encode(self, handle: Any, blocks: int, arguments: Sequence[int], maps: Sequence[TensorMap]) -> Any:
        return handle, blocks, list(arguments), maps

    def amend(self, launch: Any, place: int, number: int) -> Any:
        handle, blocks, arguments, maps = launch
        return handle, blocks, [*arguments[:place], number, *arguments[place + 1 :]], maps

    def submit(self, cleared: int, words: int, launches: Sequence[Any]) -> None:
        if words:
            self._device.clear(cleared, 4 * words)
        for launch in launches:
            self._device.launch(*launch)

    def read_ahead_of(self, address: int, words: int, launches: Sequence[Any]) -> list[int]:
        found: list[int] = self.download(address, (words,), INDEX).tolist()
        self.submit(0, 0, launches)
        return found
