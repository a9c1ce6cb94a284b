"""One stream of a GPU as a device, with memory from the library that the stream belongs to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fractalnb.cuda.device.context import Context
from fractalnb.cuda.device.launching import LoadedKernel, amended
from fractalnb.cuda.device.memory import BYTE, PIECE_BYTES
from fractalnb.data.device_array import DeviceArray
from fractalnb.data.driver import checked, failure, load_driver, order_streams
from fractalnb.data.libraries import Library
from fractalnb.ir.launch import Kernel, TensorMap, as_words

Encoded = tuple[LoadedKernel, bytes]


class CudaStream:
    """Threads may share it. `stream` is numbered as in the CUDA array interface."""

    keeps_plans = True
    capturing = False

    def __init__(self, gpu: Context, stream: int, library: Library) -> None:
        self.gpu, self.stream, self.library = gpu, stream, library
        self.target: str = gpu.target
        self.processors: int = gpu.processors
        self._handle = load_driver().CUstream(stream)

    @property
    def guarded(self) -> bool:
        """Whether each buffer gets an allocation of its own, so that a sanitizer sees where it ends."""
        return self.gpu.poison

    # Order

    def wait_for(self, stream: int | None) -> None:
        """Hold later work back until what is now queued on `stream` is done. The host does not wait."""
        if stream not in (None, self.stream):
            with self.gpu.bound:
                order_streams(stream, self.stream)

    def give_back(self, arrays: Sequence[DeviceArray]) -> None:
        """Keep the owners of `arrays` from changing or reusing them before the work queued here has read them."""
        if any(array.library and array.library.reclaims for array in arrays):
            self.synchronize()
            return
        with self.gpu.lock, self.gpu.bound:
            for stream in {array.stream for array in arrays} - {None, self.stream}:
                order_streams(self.stream, stream or 0)
            self.gpu.hold(arrays, self._handle)

    def keep(self, *needed: object) -> None:
        """Says that queued work needs these. That matters only to a graph, which may run it again."""

    def synchronize(self) -> None:
        with self.gpu.bound as driver:
            checked(driver.cuStreamSynchronize(self._handle), "finish the work on the GPU")

    def elapsed(self, call: Callable[[], object]) -> float:
        """The milliseconds that the GPU takes over the work that `call` queues on this stream."""
        action = "time work on the GPU"
        with self.gpu.bound as driver, contextlib.ExitStack() as events:
            start, stop = (checked(driver.cuEventCreate(0), action) for _ in range(2))
            for event in start, stop:
                events.callback(driver.cuEventDestroy, event)
            checked(driver.cuEventRecord(start, self._handle), action)
            call()
            checked(driver.cuEventRecord(stop, self._handle), action)
            checked(driver.cuEventSynchronize(stop), action)
            return float(checked(driver.cuEventElapsedTime(start, stop), action))

    # Memory

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        array = self.library.empty(shape, dtype)
        if self.gpu.poison:
            self._fill(array.address, array.nbytes, 0xFF)
        return array

    def allocate(self, size: int) -> DeviceArray:
        return self.empty((int(size),), BYTE)

    def upload(self, array: np.ndarray) -> DeviceArray:
        memory, gpu = self.library.empty((array.nbytes,), BYTE), self.gpu
        with gpu.lock, gpu.bound:
            gpu.staging.copy(memory.address, np.ascontiguousarray(array), self._handle)
        return memory

    def upload_words(self, tables: Sequence[np.ndarray]) -> DeviceArray:
        size, gpu = 4 * sum(map(len, tables)), self.gpu
        if self.capturing or not 0 < size <= PIECE_BYTES:
            return self.upload(as_words(tables))
        memory = self.library.empty((size,), BYTE)
        with gpu.lock, gpu.bound:
            gpu.staging.gather(memory.address, tables, size, self._handle)
        return memory

    def duplicate(self, array: DeviceArray) -> DeviceArray:
        copy = self.empty(array.shape, array.dtype)
        with self.gpu.bound as driver:
            checked(driver.cuMemcpyDtoDAsync(copy.address, array.address, array.nbytes, self._handle), "copy an array")
        return copy

    def download(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        result = np.empty(shape, dtype)
        with self.gpu.bound as driver:
            stream, action = self._handle, "finish the work on the GPU and copy its result"
            if result.size:
                checked(driver.cuMemcpyDtoHAsync(result.ctypes.data, int(address), result.nbytes, stream), action)
            checked(driver.cuStreamSynchronize(stream), action)
        return result

    def clear(self, address: int, size: int) -> None:
        self._fill(address, size, 0)

    def _fill(self, address: int, size: int, byte: int) -> None:
        if size:
            with self.gpu.bound as driver:
                checked(driver.cuMemsetD8Async(int(address), byte, int(size), self._handle), "fill GPU memory")

    # Kernels

    def load(self, kernel: Kernel) -> tuple[LoadedKernel, bool]:
        (handle,), compiled = self.load_all([kernel])
        return handle, bool(compiled)

    def load_all(self, kernels: Sequence[Kernel]) -> tuple[list[LoadedKernel], int]:
        """Their handles, and how many had to be compiled."""
        return self.gpu.modules.load(kernels)

    def launch(self, handle: Any, blocks: int, arguments: Sequence[int], maps: Sequence[TensorMap] = ()) -> None:
        if blocks:
            self.submit(0, 0, [self.encode(handle, blocks, arguments, maps)])

    def encode(self, handle: LoadedKernel, blocks: int, arguments: Sequence[int], maps: Sequence[TensorMap]) -> Encoded:
        """A launch as the driver takes it, which may be submitted any number of times."""
        return handle, handle.pack(blocks, self.stream, arguments, [self.gpu.tensor_map(each) for each in maps])

    def amend(self, launch: Encoded, place: int, number: int) -> Encoded:
        return launch[0], amended(launch[1], place, number)

    def submit(self, cleared: int, words: int, launches: Sequence[Encoded]) -> None:
        """Zero that many 32-bit words at the address `cleared`, and then launch."""
        gpu = self.gpu
        with gpu.lock, gpu.bound as driver:
            if words and (status := driver.cuMemsetD32Async(cleared, 0, words, self._handle)[0]):
                raise failure(status, "clear GPU memory")
            for handle, packed in launches:
                if status := handle.launch(packed):
                    raise failure(driver.CUresult(status), f"launch the kernel {handle.kernel.name}")

    def read_ahead_of(self, address: int, words: int, launches: Sequence[Encoded]) -> list[int]:
        """Those int32 as the work so far leaves them. The launches are queued first, so the GPU never stands idle."""
        gpu = self.gpu
        with gpu.lock, gpu.bound:
            piece = gpu.staging.borrow()
        try:
            with gpu.bound as driver:
                action = "finish the work on the GPU and copy its result"
                checked(driver.cuMemcpyDtoHAsync(piece.address, address, 4 * words, self._handle), action)
                checked(driver.cuEventRecord(piece.drained, self._handle), action)
                self.submit(0, 0, launches)
                checked(driver.cuEventSynchronize(piece.drained), action)
            found: list[int] = piece.words[:words].tolist()
            return found
        finally:
            with gpu.lock:
                gpu.staging.give_back(piece)
