"""One GPU's primary context, which PyTorch, JAX and CuPy also use."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import numpy as np

from fractalnb.cuda.device.launching import encode_tensor_map
from fractalnb.cuda.device.memory import BYTE, Pool, Staging
from fractalnb.cuda.device.modules import Modules
from fractalnb.data.device_array import DeviceArray
from fractalnb.data.driver import Bound, checked, load_driver, new_event, outside_capture
from fractalnb.ir.launch import TensorMap
from fractalnb.isa.targets import target_for

_MOST_TENSOR_MAPS = 4096


class Context:
    """What all the streams of one GPU share: its properties, its memory pool and its loaded kernels.

    With `poison` set, fresh memory on any of its streams is filled with 0xFF bytes, which are NaN in every float type.
    """

    def __init__(self, ordinal: int) -> None:
        driver = load_driver()
        self.ordinal = ordinal
        self.poison = False
        self.bound = Bound(self.ordinal)
        self.lock = threading.RLock()
        device = checked(driver.cuDeviceGet(self.ordinal), f"find GPU {self.ordinal}")

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(driver.cuDeviceGetAttribute(which, device), "query the GPU"))

        self.name: str = checked(driver.cuDeviceGetName(256, device), "query the GPU").split(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.target = target_for(self.capability).name
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.staging = Staging(driver)
        self._held: deque[tuple[Any, object]] = deque()
        self._tensor_maps: dict[TensorMap, bytes] = {}
        self._zeros: DeviceArray | None = None
        with self.bound, outside_capture():
            self.pool = Pool(driver, self.ordinal, bool(attribute("MEMORY_POOLS_SUPPORTED")))
            apart = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._side = checked(driver.cuStreamCreate(apart), "create a stream")
        self.modules = Modules(self.bound, self.lock, self.pool, self.name, self.capability, self.shared_bytes)

    def hold(self, needed: object, stream: Any) -> None:
        """Keep `needed` alive until the work now on `stream` is done and a later call finds that."""
        event = new_event()
        checked(self.bound.driver.cuEventRecord(event, stream), "record an event")
        self._release_held()
        self._held.append((event, needed))

    def _release_held(self) -> None:
        while self._held and not self.bound.driver.cuEventQuery(self._held[0][0])[0]:
            self.bound.driver.cuEventDestroy(self._held.popleft()[0])

    def upload_now(self, array: np.ndarray) -> DeviceArray:
        """A copy that is complete when this returns, for any stream and any graph. It waits for no other work."""
        array, action = np.ascontiguousarray(array), "copy to the GPU"
        with self.lock, self.bound as driver, outside_capture():
            memory = self.pool.allocate_now(array.nbytes)
            if array.nbytes:
                checked(driver.cuMemcpyHtoDAsync(memory.address, array.ctypes.data, array.nbytes, self._side), action)
                checked(driver.cuStreamSynchronize(self._side), action)
        return DeviceArray(memory.address, (array.nbytes,), BYTE, memory)

    def tensor_map(self, tensor: TensorMap) -> bytes:
        if (encoded := self._tensor_maps.get(tensor)) is None:
            view = tensor
            if 0 in tensor.sizes:  # the driver refuses an empty tensor, but a single zero reads the same
                if self._zeros is None:
                    self._zeros = self.upload_now(np.zeros(16, np.uint8))
                view = tensor._replace(address=self._zeros.address, sizes=(1, 1, 1))
            with self.lock, self.bound:
                if len(self._tensor_maps) >= _MOST_TENSOR_MAPS:
                    self._tensor_maps.clear()
                encoded = self._tensor_maps[tensor] = encode_tensor_map(view)
        return encoded
